package initiator_test

import (
	"testing"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

func TestZeroingUnmapsOnlyIfAllowedAndTheLUNReadsZeroes(t *testing.T) {
	for name, c := range map[string]struct {
		lun             sim.LUNConfig
		allowed, unmaps bool
	}{
		"allowed":         {sim.LUNConfig{Thin: true}, true, true},
		"not allowed":     {sim.LUNConfig{Thin: true}, false, false},
		"no such promise": {sim.LUNConfig{Thin: true, KeepsUnmapped: true}, true, false},
		"thick":           {sim.LUNConfig{}, true, false},
	} {
		t.Run(name, func(t *testing.T) {
			b := loggedIn(t, setup{lun: c.lun})
			b.ok(b.write(0, mib, 1))
			r := &io{op: initiator.OpZero}
			r.request = b.disk.NewRequest(r)
			if ready, err := r.request.Begin(initiator.OpZero, 0, mib, false); !ready || err != nil {
				t.Fatal(ready, err)
			}
			if c.allowed {
				r.request.AllowHole()
			}
			r.Ready()
			b.ok(r)
			b.wantRead(0, mib, 0)
			equal(t, "the UNMAP bit", b.sent(is(sim.OpWriteSame16))[0].CDB[1]&0x08 != 0, c.unmaps)
		})
	}
}

func TestLongTrimIsCutBetweenGranules(t *testing.T) {
	b := loggedIn(t, setup{lun: sim.LUNConfig{Thin: true, NoUnmap: true, MaxWriteSame: 100, UnmapGranule: 16}})
	equal(t, "granule", b.disk.Info().Geometry.TrimGranuleBytes, 16*512)
	b.ok(b.do(initiator.OpTrim, 3*512, 400*512))
	end := uint64(3)
	for i, c := range b.sent(is(sim.OpWriteSame16)) {
		equal(t, "start", c.LBA, end)
		equal(t, "on a granule", i == 0 || c.LBA%16 == 0, true)
		end += c.Blocks
	}
	equal(t, "end", end, 403)
}
