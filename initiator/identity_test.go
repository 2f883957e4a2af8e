package initiator_test

import (
	"bytes"
	"testing"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

func untouched(t *testing.T, lun *sim.LUN) {
	t.Helper()
	equal(t, "commands that the stranger carried out", lun.Reads+lun.Writes+lun.Flushes+lun.Resets, 0)
}

func TestSwappedLUNIsNeverTouched(t *testing.T) {
	for name, config := range map[string]sim.LUNConfig{
		"other serial":     {SizeBytes: 4 * mib, Serial: "beef"},
		"same NAA":         {SizeBytes: 4 * mib, Serial: "lun-10"},
		"other block size": {SizeBytes: 4 * mib, Serial: "lun-1", BlockBytes: 4096},
		"smaller":          {SizeBytes: 2 * mib, Serial: "lun-1"},
		"no identity":      {SizeBytes: 4 * mib, NoIdentity: true},
	} {
		t.Run(name, func(t *testing.T) {
			b := loggedIn(t, setup{lun: sim.LUNConfig{Serial: "lun-1", WriteCache: true}})
			b.ok(b.write(0, 4*kib, 1))
			b.failNext(1, sim.Op.IsWrite, sim.Fault{Drop: true})
			w := b.write(4*kib, 4*kib, 2)
			b.Run(10 * ms)
			b.target.Restart()
			stranger := b.target.AddLUN(0, config)
			b.held(time.Minute, w)
			untouched(t, stranger)
			if p := b.path(0); p.State != initiator.PathRefused || p.Reason == "" || len(b.in.Disks()) != 1 {
				t.Fatalf("%+v", p)
			}
			b.target.Restart()
			b.target.Map(0, b.lun)
			b.succeed(2*time.Second, w)
			b.wantRead(0, 4*kib, 1)
		})
	}
}

func TestLiveSwapIsNoticed(t *testing.T) {
	for name, inTheGap := range map[string]func(*bed){"idle": func(*bed) {}, "busy": func(b *bed) { b.write(0, 512, 2) }} {
		t.Run(name, func(t *testing.T) {
			b := loggedIn(t, setup{})
			b.ok(b.write(0, 512, 1))
			b.target.Map(0, nil)
			inTheGap(b)
			b.Run(300 * ms)
			stranger := b.target.AddLUN(0, sim.LUNConfig{SizeBytes: 4 * mib})
			b.held(time.Minute, b.write(0, 512, 3))
			untouched(t, stranger)
		})
	}
}

func TestAdoptedDiskRefusesAStranger(t *testing.T) {
	b := loggedIn(t, setup{})
	var stranger *sim.LUN
	left := initiator.Leftovers{Writes: []initiator.KeptWrite{{Length: 512}}}
	b.takeOver(left, func() { stranger = b.target.AddLUN(0, sim.LUNConfig{SizeBytes: 4 * mib}) })
	b.held(time.Minute, b.read(0, 512))
	untouched(t, stranger)
}

func TestRescanAcceptsASwappedLUNAsANewDisk(t *testing.T) {
	b := loggedIn(t, setup{})
	b.target.Restart()
	stranger := b.target.AddLUN(0, sim.LUNConfig{SizeBytes: 4 * mib})
	b.awaitPath(0, initiator.PathRefused, time.Second)
	w := b.write(0, 512, 1)
	b.sessions[0].Rescan(true)
	b.awaitPath(0, initiator.PathUp, time.Second)
	equal(t, "a new disk", b.path(0).Disk.Info().ID != b.disk.Info().ID, true)
	b.held(time.Minute, w)
	equal(t, "writes", stranger.Writes, 0)
}

func TestTwinsOnOneSessionAreNeverMerged(t *testing.T) {
	b := loggedIn(t, setup{lun: sim.LUNConfig{Serial: "clone"}})
	twin := b.target.AddLUN(1, sim.LUNConfig{SizeBytes: 4 * mib, Serial: "clone"})
	b.Run(10 * time.Second)
	b.target.Restart()
	b.Run(time.Second)
	paths := b.sessions[0].Status().Paths
	equal(t, "paths", len(paths), 2)
	equal(t, "merged", paths[1].Disk != nil && paths[1].Disk.Info().ID == b.disk.Info().ID, false)
	b.ok(b.write(0, 512, 1), b.write(512, 512, 1), b.write(1024, 512, 1))
	equal(t, "the twin's writes", twin.Writes, 0)
}

func TestLUNWithNoIdentity(t *testing.T) {
	nameless := sim.LUNConfig{NoIdentity: true}
	t.Run("is never merged", func(t *testing.T) {
		b := loggedIn(t, setup{target: sim.TargetConfig{Ports: 2}, lun: nameless})
		equal(t, "fingerprint", b.disk.Info().Fingerprint, "")
		equal(t, "paths", len(b.disk.Status().Paths), 1)
	})
	t.Run("resumes", func(t *testing.T) {
		b := loggedIn(t, setup{lun: nameless})
		b.Run(time.Minute)
		b.ok(b.write(0, 512, 1))
		b.port(0).Cut()
		b.ok(b.write(0, 512, 2))
	})
}

func TestIdentityIsTheSameOnEveryPortAndInEveryRun(t *testing.T) {
	s := setup{lun: sim.LUNConfig{Serial: "../\x1b[2J1"}}
	first := loggedIn(t, s).disk.Info().Identity
	b := newBed(t, setup{target: sim.TargetConfig{Ports: 2, ALUA: true}, lun: s.lun})
	equal(t, "identity", b.scan(b.connect(1))[0].Disk.Info().Identity, first)
	equal(t, "serial", first.Serial, "../?[2J1")
	for _, c := range first.ID {
		equal(t, "the ID is safe in a file name", c > ' ' && c < 0x7f && c != '/', true)
	}
}

func TestLUNChangesAreNoticedUnaided(t *testing.T) {
	b := loggedIn(t, setup{})
	b.lun.Change(func(c *sim.LUNConfig) { c.SizeBytes = 8 * mib })
	b.within(6*time.Second, "the disk grows", func() bool { return b.disk.Info().SizeBytes == 8*mib })
	b.ok(b.write(8*mib-512, 512, 1))

	for _, readOnly := range []bool{true, false} {
		b.lun.Change(func(c *sim.LUNConfig) { c.ReadOnly = readOnly })
		b.within(6*time.Second, "write protection is noticed", func() bool { return b.disk.Info().ReadOnly == readOnly })
	}

	b.lun.Change(func(c *sim.LUNConfig) { c.SizeBytes = 2 * mib })
	b.awaitPath(0, initiator.PathRefused, 6*time.Second)
	equal(t, "size", b.disk.Info().SizeBytes, 8*mib)
	b.lun.Change(func(c *sim.LUNConfig) { c.SizeBytes = 8 * mib })

	_, added := b.addDisk(0x4100, sim.LUNConfig{SizeBytes: mib})
	b.target.Map(0x4100, nil)
	b.within(6*time.Second, "the removal is noticed", func() bool { return added.Status().State == initiator.DiskHolding })
	equal(t, "state", added.Status().Paths[0].State, initiator.PathMissing)
	b.wantRead(8*mib-512, 512, 1)
}

func TestRescanIsImmediate(t *testing.T) {
	b := loggedIn(t, setup{})
	b.lun.Change(func(c *sim.LUNConfig) { c.SizeBytes = 8 * mib })
	b.target.AddLUN(7, sim.LUNConfig{SizeBytes: mib})
	b.sessions[0].Rescan(true)
	began := b.Now()
	equal(t, "paths", len(b.scan(b.sessions[0])), 2)
	equal(t, "size", b.disk.Info().SizeBytes, 8*mib)
	equal(t, "at once", b.Now()-began < 200*ms, true)
}

func TestOnlyWantedDisksAreServed(t *testing.T) {
	b := newBed(t, setup{settings: initiator.Settings{LUNs: []initiator.LUN{0, 2, 3, 4}}})
	b.target.AddLUN(1, sim.LUNConfig{SizeBytes: mib})
	b.target.AddLUN(2, sim.LUNConfig{SizeBytes: mib, DeviceType: 0x05})
	b.target.AddLUN(3, sim.LUNConfig{SizeBytes: 520 * 100, BlockBytes: 520})
	b.target.AddLUN(4, sim.LUNConfig{SizeBytes: mib, Stopped: true, Rotational: true, Unsupported: []sim.Op{sim.OpReadCapacity16}})
	b.login()
	b.Run(3 * time.Second)
	equal(t, "disks", len(b.in.Disks()), 2)
	for _, p := range b.sessions[0].Status().Paths {
		switch p.LUN {
		case 3:
			mentions(t, p.Reason, "block size is 520")
		case 4:
			equal(t, "rotational", p.Disk.Info().Rotational, true)
			b.ok(start(p.Disk, initiator.OpRead, mib-512, 512, 0, false))
		}
	}
}

func Test256LUNsStayWithinABudget(t *testing.T) {
	b := newBed(t, setup{})
	for number := range initiator.LUN(256) {
		b.target.AddLUN(number, sim.LUNConfig{SizeBytes: 4 * kib})
	}
	b.login()
	var all []*io
	for _, d := range b.in.Disks() {
		all = append(all, start(d, initiator.OpWrite, 0, 4*kib, 1, false))
	}
	b.ok(all...)
	equal(t, "disks", len(all), 256)
	if pinned := b.fabric.PinnedBytes(); pinned > 300*mib {
		t.Errorf("%d MiB are pinned", pinned/mib)
	}
}

// swapLive replaces LUN 0 after the shortest gap that srpd promises to notice.
func (b *bed) swapLive() *sim.LUN {
	b.target.Map(0, nil)
	b.Run(300 * ms)
	return b.target.AddLUN(0, sim.LUNConfig{SizeBytes: 4 * mib})
}

func TestLostResponseDoesNotKeepAPathFresh(t *testing.T) {
	b := loggedIn(t, setup{})
	b.failNext(1, sim.Op.IsRead, sim.Fault{Drop: true})
	b.read(0, 512)
	b.Run(ms)
	stranger := b.swapLive()
	b.held(time.Minute, b.write(0, 512, 1))
	untouched(t, stranger)
}

func TestAnInspectionThatPausesProvesNothingAboutItsEnd(t *testing.T) {
	b := loggedIn(t, setup{})
	b.failNext(1, is(sim.OpModeSense6), sim.Fault{Reply: time.Second})
	b.port(0).Cut()
	w := b.write(0, 512, 1)
	b.Run(100 * ms)
	stranger := b.swapLive()
	b.held(time.Minute, w)
	untouched(t, stranger)
}

func TestLadderDoesNotResetAStranger(t *testing.T) {
	b := loggedIn(t, setup{settings: initiator.Settings{CommandTimeout: 2 * time.Second}})
	b.failNext(1, sim.Op.IsRead, sim.Fault{Drop: true})
	r := b.read(0, 512)
	b.Run(ms)
	stranger := b.swapLive()
	b.held(time.Minute, r)
	untouched(t, stranger)
}

func TestSlowAnswersStillProveIdentity(t *testing.T) {
	b := loggedIn(t, setup{})
	b.fault = func(sim.Command) sim.Fault { return sim.Fault{Reply: 400 * ms} }
	b.port(0).Cut()
	for range 10 {
		b.succeed(15*time.Second, b.write(0, 512, 1))
	}
}

func TestRotatingIdentitiesCannotMakeDisksWithoutEnd(t *testing.T) {
	b := loggedIn(t, setup{})
	asAnArray(b.target, 0)
	next, _ := b.addDisk(1, sim.LUNConfig{SizeBytes: 512})
	for range initiator.MaxLUNs + 10 {
		// The newest disk moves to LUN 0, which frees LUN 1 for another.
		b.target.Map(0, next)
		next = b.target.AddLUN(1, sim.LUNConfig{SizeBytes: 512})
		b.port(0).Notify(0, sim.SenseLUNsChanged)
		b.Run(10 * time.Microsecond)
		b.seen, b.log = nil, nil
	}
	equal(t, "disks", len(b.in.Disks()), initiator.MaxLUNs)
}

func TestMovedLUNIsNotTakenForATwin(t *testing.T) {
	b := loggedIn(t, setup{})
	b.ok(b.write(0, 512, 1))
	b.target.Restart()
	b.target.AddLUN(0, sim.LUNConfig{SizeBytes: mib})
	b.target.Map(1, b.lun)
	until := b.Now() + time.Second
	b.fault = func(c sim.Command) (f sim.Fault) {
		if c.LUN == 0 && c.Op == sim.OpInquiry && b.Now() < until {
			f.Status = sim.StatusBusy
		}
		return f
	}
	b.inUse = false
	b.wantRead(0, 512, 1)
	equal(t, "LUN", b.disk.Status().Paths[0].LUN, 1)
}

func TestAnInspectionTakesNoFactsFromAnotherLUN(t *testing.T) {
	for name, test := range map[string]struct {
		after    sim.Op
		stranger sim.LUNConfig
	}{
		"larger": {sim.OpReportGroups, sim.LUNConfig{SizeBytes: 8 * mib}},
		"absent": {after: sim.OpModeSense6},
	} {
		t.Run(name, func(t *testing.T) {
			b := loggedIn(t, setup{target: sim.TargetConfig{ALUA: true}, lun: sim.LUNConfig{MaxTransfer: 8}})
			b.failNext(1, is(test.after), sim.Fault{Reply: time.Second})
			b.sessions[0].Rescan(true)
			b.Run(100 * ms)
			b.target.Map(0, nil)
			if b.Run(300 * ms); test.stranger.SizeBytes > 0 {
				b.target.AddLUN(0, test.stranger)
			}
			b.Run(time.Second)
			b.target.Map(0, b.lun)
			b.succeed(6*time.Second, b.read(0, mib))
			equal(t, "size", b.disk.Info().SizeBytes, 4*mib)
		})
	}
}

func TestTheDummyAtLUN0IsNeverRead(t *testing.T) {
	for _, block := range []int{512, 4096} {
		b := loggedIn(t, setup{lun: sim.LUNConfig{BlockBytes: block}})
		b.ok(b.write(0, 8*kib, 7))
		b.target.Map(0, nil)
		r := b.read(4*kib, 4*kib)
		b.held(3*time.Second, r)
		b.target.Map(0, b.lun)
		b.succeed(10*time.Second, r)
		if !bytes.Equal(r.data, fill(4*kib, 7)) {
			t.Errorf("blocks of %d: read % x", block, r.data[:8])
		}
	}
}

func TestTheDummysAnswerIsNotBelievedOnceTheDiskIsBack(t *testing.T) {
	b := loggedIn(t, setup{})
	b.ok(b.write(0, 8*kib, 7))
	b.target.Map(0, nil)
	b.failNext(1, is(sim.OpRead10), sim.Fault{Reply: 500 * ms})
	r := b.read(4*kib, 4*kib)
	b.Run(400 * ms)
	b.target.Map(0, b.lun)
	b.succeed(10*time.Second, r)
	if !bytes.Equal(r.data, fill(4*kib, 7)) {
		t.Errorf("read % x", r.data[:8])
	}
}

func TestAReadAfterAShortPauseWaitsForNoName(t *testing.T) {
	b := loggedIn(t, setup{})
	b.ok(b.read(mib, 4*kib))
	b.failNext(always, is(sim.OpInquiry), sim.Fault{Reply: 5 * ms})
	for range 10 {
		b.Run(300 * ms)
		b.succeed(ms, b.read(mib, 4*kib))
	}
}

func TestTheDummyAtLUN0IsNeverSampled(t *testing.T) {
	b := loggedIn(t, setup{lun: sim.LUNConfig{SizeBytes: 32 * kib}})
	b.Run(2*time.Second - 2*tick)
	b.ok(b.write(0, 32*kib, 7))
	b.target.Map(0, nil)
	b.awaitPath(0, initiator.PathMissing, 10*time.Second)
	b.target.Map(0, b.lun)
	b.succeed(5*time.Second, b.read(0, 512))
}
