package initiator_test

import (
	"fmt"
	"testing"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

var reportsHoles = sim.LUNConfig{WriteCache: true, Thin: true, BlockStatus: true}

// extents gives a function that waits for the answer.
func (b *bed) extents(offset, length int64) func() string {
	var answer string
	equal(b.t, "asking", b.disk.Extents(offset, length, func(e []initiator.Extent) { answer = fmt.Sprint(e) }), nil)
	return func() string {
		b.t.Helper()
		b.within(3*time.Second, "the answer comes", func() bool { return answer != "" })
		return answer
	}
}

const allData = "[{16384 false false}]"

func TestHolesAreThoseThatTheLUNReports(t *testing.T) {
	keeps, thick, lio := reportsHoles, reportsHoles, reportsHoles
	keeps.KeepsUnmapped, thick.Thin, lio.BlockStatus = true, false, false
	for _, c := range []struct {
		lun       sim.LUNConfig
		want      string
		questions int
	}{
		{reportsHoles, "[{4096 true true} {4096 false false} {8192 true true}]", 2},
		{keeps, "[{4096 true false} {4096 false false} {8192 true false}]", 2},
		{thick, allData, 0},
		{lio, allData, 1},
	} {
		b := loggedIn(t, setup{lun: c.lun})
		b.ok(b.writeFUA(8*kib, 4*kib, 1))
		before := b.count(sim.OpReadCapacity16)
		for range 2 {
			equal(t, "the extents", b.extents(4*kib, 16*kib)(), c.want)
		}
		equal(t, "the questions", b.count(sim.OpReadCapacity16)-before, c.questions)
		equal(t, "asking past the end", b.disk.Extents(b.disk.Info().SizeBytes, 512, nil), initiator.ErrInvalid)
	}
}

func TestWhatIsInDoubtIsNoHole(t *testing.T) {
	slowly := sim.Fault{Reply: 100 * ms}
	for name, ask := range map[string]func(*bed) func() string{
		"a write that is only in the target's cache": func(b *bed) func() string {
			b.ok(b.write(0, 4*kib, 1))
			return b.extents(0, 16*kib)
		},
		"a write that overtakes the answer": func(b *bed) func() string {
			b.failNext(1, is(sim.OpReadCapacity16), slowly)
			answer := b.extents(0, 16*kib)
			b.Run(10 * ms)
			b.ok(b.writeFUA(0, 4*kib, 1))
			return answer
		},
		"a write that only this host has": func(b *bed) func() string {
			b.ok(b.write(0, 4*kib, 1))
			b.failNext(1, sim.Op.IsWrite, slowly)
			b.target.Restart()
			b.Run(ms)
			return b.extents(0, 16*kib)
		},
		"a connection that is lost": func(b *bed) func() string {
			b.failNext(1, is(sim.OpReadCapacity16), slowly)
			defer func() { b.Run(10 * ms); b.target.Stop() }()
			return b.extents(0, 16*kib)
		},
		"a disk that is closed": func(b *bed) func() string {
			defer b.disk.Close()
			return b.extents(0, 16*kib)
		},
	} {
		t.Run(name, func(t *testing.T) {
			equal(t, "the extents", ask(loggedIn(t, setup{lun: reportsHoles, settings: exclusive}))(), allData)
		})
	}
}

func TestASlowTargetGetsOneQuestionAtATime(t *testing.T) {
	b := loggedIn(t, setup{lun: reportsHoles})
	asked := 0
	b.fault = func(c sim.Command) (f sim.Fault) {
		if c.Op == sim.OpReadCapacity16 && c.CDB[1] == 0x12 {
			asked++
			f.Reply = 10 * time.Second
		}
		return f
	}
	for range 4 {
		equal(t, "the extents", b.extents(0, 16*kib)(), allData)
	}
	equal(t, "the questions", asked, 1)
}
