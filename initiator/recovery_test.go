package initiator_test

import (
	"slices"
	"testing"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

func TestIOResumesWithin2SecondsOfTheTargetsReturn(t *testing.T) {
	for _, outage := range []time.Duration{0, 2 * time.Second, 5 * time.Minute} {
		b := loggedIn(t, setup{})
		b.target.Stop()
		w := b.write(0, 4*kib, 1)
		b.held(outage, w)
		equal(t, "state", b.disk.Status().State, initiator.DiskHolding)
		b.target.Start()
		b.succeed(2*time.Second, w)
		b.wantMedium(0, 4*kib, 1)
		if len(b.log) > 20 || b.fabric.Dials() > 20+int(2*outage/time.Second) {
			t.Errorf("%d log lines and %d dials in %v", len(b.log), b.fabric.Dials(), outage)
		}
	}
}

func TestHoldTimePassesAndTheDiskComesBack(t *testing.T) {
	b := loggedIn(t, setup{lun: cached, settings: initiator.Settings{Sharing: initiator.SharingExclusive, Hold: time.Minute}})
	b.ok(b.write(0, 4*kib, 1))
	b.target.Stop()
	b.target.PowerOff()
	r := b.read(0, 512)
	b.held(59*time.Second, r)
	b.fail(2*time.Second, r, initiator.ErrHoldOver)
	equal(t, "state", b.disk.Status().State, initiator.DiskFailing)
	b.fail(100*ms, b.write(0, 512, 2), initiator.ErrHoldOver)

	b.target.Start()
	b.within(5*time.Second, "the disk serves", func() bool { return b.disk.Status().State == initiator.DiskServing })
	b.ok(b.write(mib, 512, 3))
	b.Run(time.Minute) // srpd's own flushes must not use up the error.
	b.fail(time.Second, b.flush(), initiator.ErrLost)
	b.disk.AcknowledgeLoss()
	b.ok(b.flush())
}

func TestHoldForever(t *testing.T) {
	b := loggedIn(t, setup{settings: initiator.Settings{Hold: initiator.Forever}})
	b.target.Stop()
	r := b.read(0, 512)
	b.held(time.Hour, r)
	b.target.Start()
	b.succeed(2*time.Second, r)
}

func TestSilentWireIsNoticedBusyOrIdle(t *testing.T) {
	for _, wire := range []sim.Wire{sim.Silent, sim.OneWay} {
		for _, load := range []int{0, 300} { // More than there are credits.
			b := loggedIn(t, setup{})
			b.port(0).SetWire(wire)
			var all []*io
			for range load {
				all = append(all, b.write(0, 512, 1))
			}
			b.awaitPath(0, initiator.PathDown, 2500*ms)
			b.Run(time.Minute)
			b.port(0).SetWire(sim.Open)
			b.succeed(5*time.Second, append(all, b.read(0, 512))...)
		}
	}
}

func TestSlowDiskIsNotADeadPath(t *testing.T) {
	for _, credits := range []int{3, 4, 128} {
		b := loggedIn(t, setup{target: sim.TargetConfig{Credits: credits}})
		b.lun.Stall()
		var all []*io
		for range 200 {
			all = append(all, b.write(0, 512, 1))
		}
		b.held(25*time.Second, all[0])
		b.target.Unstick()
		b.ok(all...)
		equal(t, "logins", b.port(0).Logins, 1)
		equal(t, "aborts and resets", len(b.sent(sim.Op.IsManagement)), 0)
	}
}

// A target with one worker answers nothing while its disk is slow, but its adapter still does.
func TestTargetThatAnswersNothingForAWhileIsNotADeadPath(t *testing.T) {
	b := loggedIn(t, setup{})
	until := b.Now() + 20*time.Second
	b.fault = func(sim.Command) sim.Fault { return sim.Fault{Reply: max(0, until-b.Now())} }
	b.succeed(21*time.Second, b.read(0, 512))
	equal(t, "logins", b.port(0).Logins, 1)
}

func TestOneStalledLUNDoesNotStopAnother(t *testing.T) {
	b := loggedIn(t, setup{target: sim.TargetConfig{Credits: 32}})
	_, other := b.addDisk(1, sim.LUNConfig{SizeBytes: mib})
	b.lun.Stall()
	var all []*io
	for range 200 {
		all = append(all, b.write(0, 4*kib, 1))
	}
	for range 300 { // Long enough for every rung of the ladder.
		b.Run(time.Second)
		b.ok(start(other, initiator.OpWrite, 0, 512, 1, false))
	}
	b.target.Unstick()
	b.succeed(5*time.Second, all...)
}

func TestTimeoutLadder(t *testing.T) {
	const abort, reset = sim.OpAbortTask, sim.OpLUNReset
	refused, lost := sim.Fault{Status: sim.StatusBusy}, sim.Fault{Drop: true}
	for name, test := range map[string]struct {
		op           initiator.Op
		abort, reset sim.Fault
		rungs        []sim.Op
		logins       int
	}{
		"read":                 {op: initiator.OpRead, rungs: []sim.Op{abort}, logins: 1},
		"read, abort refused":  {op: initiator.OpRead, abort: refused, rungs: []sim.Op{abort}, logins: 1},
		"read, abort lost":     {op: initiator.OpRead, abort: lost, rungs: []sim.Op{abort}, logins: 2},
		"write":                {op: initiator.OpWrite, rungs: []sim.Op{abort, reset}, logins: 1},
		"write, abort refused": {op: initiator.OpWrite, abort: refused, rungs: []sim.Op{abort, reset}, logins: 1},
		"write, reset lost":    {op: initiator.OpWrite, abort: refused, reset: lost, rungs: []sim.Op{abort, reset, reset}, logins: 2},
	} {
		t.Run(name, func(t *testing.T) {
			b := loggedIn(t, setup{})
			b.failNext(1, sim.Op.IsMedia, sim.Fault{Fetch: time.Hour})
			b.failNext(1, is(abort), test.abort)
			b.failNext(1, is(reset), test.reset)
			r := b.do(test.op, 0, 512)
			b.held(29*time.Second, r)
			b.succeed(time.Minute, r)
			var rungs []sim.Op
			for _, c := range b.sent(sim.Op.IsManagement) {
				rungs = append(rungs, c.Op)
			}
			if !slices.Equal(rungs, test.rungs) || b.port(0).Logins != test.logins {
				t.Errorf("got %x and %d logins", rungs, b.port(0).Logins)
			}
		})
	}
}

func TestLateRDMAFindsItsBufferInQuarantine(t *testing.T) {
	b := loggedIn(t, setup{target: sim.TargetConfig{Kind: sim.Illumos}})
	b.ok(b.write(0, 4*kib, 1))
	b.failNext(1, sim.Op.IsRead, sim.Fault{Fetch: 40 * time.Second})
	b.succeed(35*time.Second, b.read(0, 4*kib))

	// These writes fill every buffer that is free, and are fetched after the aborted read has landed.
	b.fault = func(sim.Command) sim.Fault { return sim.Fault{} }
	b.failNext(64, sim.Op.IsWrite, sim.Fault{Fetch: 15 * time.Second})
	var all []*io
	for i := range int64(64) {
		all = append(all, b.write(mib+i*4*kib, 4*kib, 2))
	}
	b.succeed(time.Minute, all...)
	b.wantMedium(mib, 256*kib, 2)
}

// A slowReader keeps its buffers after Done.
type slowReader struct{ done bool }

func (*slowReader) Ready()       {}
func (r *slowReader) Done(error) { r.done = true }

func TestAbortedReadCannotChangeTheDataOfItsRetry(t *testing.T) {
	b := loggedIn(t, setup{target: sim.TargetConfig{Kind: sim.Illumos}})
	b.ok(b.write(mib+8*kib, 4*kib, 1))
	b.failNext(1, sim.Op.IsRead, sim.Fault{Fetch: 40 * time.Second})
	reader := &slowReader{}
	r := b.disk.NewRequest(reader)
	_, _ = r.Begin(initiator.OpRead, mib+8*kib, 4*kib, false)
	r.Start()
	b.within(35*time.Second, "the retry ends", func() bool { return reader.done })
	b.ok(b.write(mib+8*kib, 4*kib, 2))
	equal(t, "commands that the target still runs", b.lun.Commands(), 1)
	b.Run(time.Minute)
	b.wantFill("the read's buffer", r.Buffers()[0], 1)
	r.Release()
}

func TestAbortedWriteThatRunsOnIsFenced(t *testing.T) {
	b := loggedIn(t, setup{target: sim.TargetConfig{Kind: sim.Illumos}})
	b.failNext(1, sim.Op.IsWrite, sim.Fault{Backend: 50 * time.Second})
	b.succeed(2*time.Minute, b.write(0, 4*kib, 1))
	b.ok(b.write(0, 4*kib, 2))
	b.Run(time.Minute)
	b.wantMedium(0, 4*kib, 2)
}

func TestFullQuarantineForcesAReconnect(t *testing.T) {
	b := loggedIn(t, setup{target: sim.TargetConfig{Kind: sim.Illumos}, settings: initiator.Settings{CommandTimeout: time.Second}})
	for range 200 {
		b.failNext(1, sim.Op.IsRead, sim.Fault{Fetch: time.Hour})
		b.succeed(time.Minute, b.read(0, mib))
		if pages, _ := b.in.Outstanding(); pages*4*kib > 64*mib {
			t.Fatalf("%d pages are in quarantine", pages)
		}
	}
	equal(t, "it reconnected", b.port(0).Logins > 1, true)
}

func TestStuckWriteNeverLandsOnANewerOne(t *testing.T) {
	for name, op := range map[string]initiator.Op{"write": initiator.OpWrite, "trim": initiator.OpTrim, "zero": initiator.OpZero} {
		t.Run(name, func(t *testing.T) {
			b := loggedIn(t, setup{lun: sim.LUNConfig{Thin: true}})
			b.failNext(1, sim.Op.Modifies, sim.Fault{Stuck: true})
			old := b.do(op, 0, 4*kib)
			b.Run(100 * ms)
			b.port(0).Cut()
			b.held(5*time.Minute, old) // An unanswered reset is no fence.
			equal(t, "writes", b.lun.Writes, 0)
			b.target.Unstick()
			b.succeed(2*time.Second, old)
			b.ok(b.write(0, 4*kib, 2))
			b.Run(time.Minute)
			b.wantMedium(0, 4*kib, 2)
			equal(t, "fences", b.path(0).Fences > 0, true)
		})
	}
}

func TestFailingAWriteDoesNotEndTheNeedForAFence(t *testing.T) {
	b := loggedIn(t, setup{settings: initiator.Settings{Hold: 5 * time.Second}})
	b.failNext(1, sim.Op.IsWrite, sim.Fault{Stuck: true})
	old := b.write(0, 512, 1)
	b.Run(100 * ms)
	b.port(0).Cut()
	b.fail(6*time.Second, old, initiator.ErrHoldOver)
	b.Run(time.Minute)
	b.fail(time.Second, b.write(0, 512, 2), initiator.ErrHoldOver)
	equal(t, "writes", b.lun.Writes, 0)
}

func TestRefusedResetIsNoFence(t *testing.T) {
	b := loggedIn(t, setup{})
	b.failNext(1, sim.Op.IsWrite, sim.Fault{Drop: true})
	b.failNext(always, is(sim.OpLUNReset), sim.Fault{Status: sim.StatusBusy})
	w := b.write(0, 512, 1)
	b.Run(100 * ms)
	b.port(0).Cut()
	b.held(time.Minute, w)
	mentions(t, b.disk.Status().Reason, "refuses LUN RESET")
	equal(t, "it backs off", b.count(sim.OpLUNReset) < 300, true)
	b.fault = nil
	b.succeed(5*time.Second, w)
}

func TestNoResetWithoutNeedOrLeave(t *testing.T) {
	for name, test := range map[string]struct {
		fence initiator.Fence
		op    initiator.Op
	}{"only a read was lost": {initiator.FenceLUNReset, initiator.OpRead}, "fence none": {initiator.FenceNone, initiator.OpWrite}} {
		t.Run(name, func(t *testing.T) {
			b := loggedIn(t, setup{settings: initiator.Settings{Fence: test.fence}})
			b.failNext(1, sim.Op.IsMedia, sim.Fault{Drop: true})
			r := b.do(test.op, 0, 512)
			b.Run(100 * ms)
			b.port(0).Cut()
			b.ok(r)
			equal(t, "resets", b.lun.Resets, 0)
		})
	}
}

func TestFenceNoneSkipsTheLaddersReset(t *testing.T) {
	b := loggedIn(t, setup{settings: initiator.Settings{Fence: initiator.FenceNone}})
	b.failNext(1, sim.Op.IsWrite, sim.Fault{Drop: true})
	b.succeed(time.Minute, b.write(0, 512, 1))
	equal(t, "resets", b.count(sim.OpLUNReset), 0)
}

func TestFenceWaitsForTheOldQueuePairToDie(t *testing.T) {
	b := loggedIn(t, setup{target: sim.TargetConfig{Ports: 2}, settings: initiator.Settings{PathPolicy: initiator.Failover}})
	b.fabric.CloseDelay = 3 * time.Second
	b.port(0).SetWire(sim.Silent)
	old := b.write(0, 512, 1)
	b.awaitPath(0, initiator.PathDown, 3*time.Second)
	b.Run(2 * time.Second)
	equal(t, "resets", b.lun.Resets, 0)
	b.port(0).SetWire(sim.Open) // The dying queue pair gets the old write through.
	b.succeed(2*time.Second, old)
	equal(t, "resets", b.lun.Resets, 1)
}

func TestTakeoverFencesTheDeadProcessesWrites(t *testing.T) {
	b := loggedIn(t, setup{lun: cached})
	b.ok(b.write(mib, 512, 9))
	b.failNext(1, sim.Op.IsWrite, sim.Fault{Stuck: true})
	b.write(0, 512, 1)
	b.Run(10 * ms)
	b.takeOver(initiator.Leftovers{}, func() {})
	w := b.write(0, 512, 2)
	b.held(10*time.Second, w)
	b.target.Unstick()
	b.ok(w)
	b.wantMedium(mib, 512, 9) // Takeover flushes at once.
	b.wantRead(0, 512, 2)
}

func TestTimeoutsFailNothingBeforeTheHoldTime(t *testing.T) {
	// A flush gets longer after each timeout.
	for op, timeouts := range map[initiator.Op]int{initiator.OpRead: 20, initiator.OpWrite: 20, initiator.OpFlush: 6} {
		b := loggedIn(t, setup{settings: initiator.Settings{CommandTimeout: 5 * time.Second}})
		b.failNext(timeouts, sim.Op.IsMedia, sim.Fault{Fetch: time.Hour})
		b.succeed(5*time.Minute, b.do(op, 0, 512))
	}
}

func TestAnOutageDoesNotCountAsBeingBusy(t *testing.T) {
	b := loggedIn(t, setup{})
	b.failNext(always, sim.Op.IsRead, sim.Fault{Status: sim.StatusBusy})
	r := b.read(0, 512)
	b.Run(time.Second)
	b.target.Stop()
	b.Run(5 * time.Minute)
	b.target.Start()
	b.held(5*time.Second, r)
	b.fault = nil
	b.succeed(2*time.Second, r)
}

func TestResetLeavesLaterCommandsAlone(t *testing.T) {
	b := loggedIn(t, setup{})
	b.failNext(1, sim.Op.IsWrite, sim.Fault{Backend: 6 * time.Second})
	b.failNext(always, is(sim.OpReportLUNs), sim.Fault{Reply: 4 * time.Second})
	w := b.write(0, 512, 1)
	b.Run(ms)
	b.port(0).Cut()
	b.succeed(10*time.Second, w) // The reset is answered while the second REPORT LUNS is under way.
	equal(t, "logins", b.port(0).Logins, 2)
}

func TestQuarantineCannotStarveALargeRequest(t *testing.T) {
	b := loggedIn(t, setup{options: initiator.Options{PoolBytes: 2 * mib}})
	_, other := b.addDisk(1, sim.LUNConfig{SizeBytes: 2 * mib})
	for _, d := range []*initiator.Disk{b.disk, other} {
		b.failNext(1, sim.Op.IsRead, sim.Fault{Fetch: time.Hour})
		b.succeed(time.Minute, b.read(0, 512))
		b.succeed(10*time.Second, start(d, initiator.OpRead, 0, 2*mib, 0, false))
	}
}

func TestQuarantineEndsBeforeAShortHoldTime(t *testing.T) {
	settings := initiator.Settings{Hold: time.Second, CommandTimeout: 300 * ms}
	b := loggedIn(t, setup{options: initiator.Options{PoolBytes: 2 * mib}, settings: settings})
	b.failNext(1, sim.Op.IsRead, sim.Fault{Fetch: time.Hour})
	b.ok(b.read(0, 512))
	b.ok(b.read(0, 2*mib))
}

func TestRefusedResetDoesNotFloodTheLog(t *testing.T) {
	b := loggedIn(t, setup{})
	b.failNext(always, is(sim.OpLUNReset), sim.Fault{Status: sim.StatusBusy})
	b.takeOver(initiator.Leftovers{}, func() {})
	b.Run(5 * time.Minute)
	equal(t, "a short log", len(b.log) < 20, true)
}

// The simulated adapter reads an IU only when the wire lets it through, and reports one that it sends twice.
func TestDescriptorOfACommandThatWasGivenUpIsNotReusedEarly(t *testing.T) {
	b := loggedIn(t, setup{settings: initiator.Settings{CommandTimeout: 300 * ms, PathTimeout: time.Minute}})
	b.port(0).SetWire(sim.Silent)
	w := b.write(0, 512, 1)
	b.held(5*time.Second, w)
	b.port(0).SetWire(sim.Open)
	b.ok(w)
	equal(t, "violations", b.fabric.Err(), nil)
}

func TestConnectionWhoseCreditsAreAllStuckIsEndedInTime(t *testing.T) {
	b := loggedIn(t, setup{target: sim.TargetConfig{Credits: 2}})
	b.failNext(1, sim.Op.IsWrite, sim.Fault{Stuck: true})
	w := b.write(0, 512, 1)
	b.held(time.Minute, w)
	b.target.PowerOff() // With no credit for a probe, nothing shows that.
	b.target.Start()
	b.succeed(8*time.Minute, w)
}

// The daemon looks at a disk only when told, and makes a device only of one that serves.
func TestTheEndOfAShortHoldIsReported(t *testing.T) {
	var seen initiator.DiskState
	var b *bed
	b = newBed(t, setup{options: initiator.Options{DiskChanged: func(initiator.DiskID) {
		if b.disk != nil {
			seen, _ = b.disk.State()
		}
	}}})
	b.login()
	_, other := b.addDisk(1, sim.LUNConfig{SizeBytes: mib})
	b.lun.Stall()
	stuck := b.read(0, 512)
	for state := initiator.DiskServing; state == initiator.DiskServing; state, _ = b.disk.State() {
		b.Run(tick)
		b.ok(start(other, initiator.OpRead, 0, 512, 0, false)) // So that the connection is kept.
	}
	b.Run(2 * tick)
	seen, _ = b.disk.State() // As after a change of something else.
	b.target.Unstick()
	b.ok(stuck)
	b.Run(2 * tick)
	equal(t, "the state last seen", seen, initiator.DiskServing)
}
