package initiator_test

import (
	"errors"
	"testing"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

func TestWritesOfAFailedFlushAreWrittenAgain(t *testing.T) {
	for name, flush := range map[string]func(*bed){
		"a user's flush": func(b *bed) { b.ok(b.flush()) },
		"the idle flush": func(b *bed) { b.Run(2 * time.Second) },
		"a FUA write":    func(b *bed) { b.writeFUA(mib, 512, 2); b.Run(100 * ms) },
		"a later FUA write that is answered last": func(b *bed) {
			b.failNext(1, is(sim.OpSyncCache), sim.Fault{Fetch: 10 * ms})
			b.failNext(1, sim.Op.IsWrite, sim.Fault{Reply: 50 * ms})
			flush := b.flush()
			b.Run(ms)
			b.writeFUA(mib, 512, 2)
			b.ok(flush)
		},
	} {
		for kindName, kind := range kinds {
			t.Run(name+"/"+kindName, func(t *testing.T) {
				b := loggedIn(t, setup{target: sim.TargetConfig{Kind: kind}, lun: cached})
				b.ok(b.write(0, 4*kib, 1))
				b.lun.FailWriteBack()
				flush(b)
				b.wantMedium(0, 4*kib, 1)
				b.ok(b.flush())
			})
		}
	}
}

func TestNoSenseLetsASecondFlushStandForTheFirst(t *testing.T) {
	for _, sense := range []sim.Sense{
		sim.SenseBackendFailed, sim.SenseWriteError, sim.SenseHardwareError, sim.SenseAborted, sim.SenseBecomingReady, sim.SenseThinThreshold,
	} {
		b := loggedIn(t, setup{lun: cached})
		b.ok(b.write(0, 4*kib, 1))
		b.failNext(1, is(sim.OpSyncCache), sim.Fault{Sense: sense})
		b.Run(3 * time.Second)
		equal(t, "writes after "+sense.String(), b.lun.Writes, 2)
		b.ok(b.flush())
	}
}

func TestFlushWhoseAnswerIsLostIsNotStoodInFor(t *testing.T) {
	b := loggedIn(t, setup{lun: cached})
	b.ok(b.write(0, 4*kib, 1))
	b.lun.FailWriteBack()
	b.failNext(1, is(sim.OpSyncCache), sim.Fault{Drop: true})
	flush := b.flush()
	b.Run(10 * ms)
	b.port(0).Cut()
	b.ok(flush)
	b.wantMedium(0, 4*kib, 1)
}

func TestNextProcessRewritesWhatAnUnansweredFlushCovered(t *testing.T) {
	for name, beforeTheStop := range map[string]func(*bed){
		"in flight":    func(*bed) {},
		"in an outage": func(b *bed) { b.target.Stop(); b.Run(time.Second) },
	} {
		t.Run(name, func(t *testing.T) {
			b := loggedIn(t, setup{lun: cached})
			b.ok(b.write(0, 4*kib, 1))
			b.lun.FailWriteBack()
			b.failNext(1, is(sim.OpSyncCache), sim.Fault{Reply: time.Minute})
			b.flush()
			b.Run(10 * ms)
			beforeTheStop(b)
			b.takeOver(b.disk.Leftovers(), b.target.Start)
			b.Run(5 * time.Second) // The kernel resends its flush once it has the new socket.
			equal(t, "writes before that", b.lun.Writes, 1)
			b.ok(b.flush())
			b.wantMedium(0, 4*kib, 1)
		})
	}
}

func TestFailedFlushAfterACrashIsALossOnlyIfWritesMayHaveBeenCached(t *testing.T) {
	for name, test := range map[string]struct {
		setup
		lost bool
	}{
		"cache":    {setup{lun: cached}, true},
		"no cache": {setup{}, false},
		"FUA":      {setup{lun: cached, settings: initiator.Settings{Unflushed: initiator.UnflushedFUA}}, false},
	} {
		b := loggedIn(t, test.setup)
		b.failNext(1, is(sim.OpSyncCache), sim.Fault{Sense: sim.SenseAborted})
		b.takeOver(initiator.Leftovers{}, func() {})
		b.Run(time.Second)
		equal(t, name, b.disk.Status().Lost, test.lost)
	}
}

func TestWriteThatCannotBeStoredIsALoss(t *testing.T) {
	for _, ports := range []int{1, 2} {
		b := loggedIn(t, setup{target: sim.TargetConfig{Ports: ports}, lun: cached})
		b.prove()
		b.lun.Damage(0, 512, sim.Unwritable)
		b.ok(b.write(0, 4*kib, 1))
		b.Run(time.Minute) // The idle flush meets the error, and must not use it up.
		mentions(t, b.disk.Status().Loss.Reason, "flush", "2/08/00")
		b.fail(time.Second, b.flush(), initiator.ErrLost)

		b.ok(b.write(0, 4*kib, 2))
		b.fail(3*time.Second, b.flush(), nil)
	}
}

func TestFailedFlushOfWritesThatAreNotKeptIsALoss(t *testing.T) {
	b := loggedIn(t, setup{lun: cached, settings: initiator.Settings{Unflushed: initiator.UnflushedTrust}, options: keepLoss})
	b.ok(b.write(0, 4*kib, 1))
	b.lun.FailWriteBack()
	b.fail(time.Second, b.flush(), nil)
	b.fail(time.Second, b.flush(), initiator.ErrLost)
}

var keepLoss = initiator.Options{KeepLoss: true}

func TestLossStandsUntilItIsAcknowledged(t *testing.T) {
	b := loggedIn(t, setup{lun: cached, options: keepLoss})
	b.disk.RecordLoss("the test says so")
	own := errors.New("it has not ended")
	b.disk.Flush(func(err error) { own = err })
	b.Run(100 * ms)
	equal(t, "the disk's own flush", own, nil)
	equal(t, "loss", b.disk.Status().Loss, initiator.LossStatus{Reason: "the test says so", Serial: 1})
	for range 3 {
		b.fail(time.Second, b.flush(), initiator.ErrLost)
		equal(t, "reported", b.disk.Status().Loss.Reported, true)
		b.takeOver(b.disk.Leftovers(), func() {})
	}
	b.ok(b.writeFUA(0, 512, 1), b.read(0, 512))
	b.disk.AcknowledgeLoss()
	b.ok(b.flush())
}

func TestStopBetweenAFailedFlushAndItsRewriteIsALoss(t *testing.T) {
	b := loggedIn(t, setup{lun: cached})
	b.ok(b.write(0, 4*kib, 1))
	b.lun.FailWriteBack()
	b.failNext(1, sim.Op.IsRead, sim.Fault{Backend: time.Second})
	b.within(2*time.Second, "the idle flush fails", func() bool { return b.disk.Status().AtRisk })
	b.takeOver(b.disk.Leftovers(), func() {})
	b.fail(2*time.Second, b.flush(), initiator.ErrLost)
}

func TestFlushCannotOvertakeThePowerOnAttention(t *testing.T) {
	b := loggedIn(t, setup{lun: cached})
	b.ok(b.write(0, 4*kib, 1))
	b.fault = func(c sim.Command) (f sim.Fault) {
		if c.Refusal == sim.SensePowerOn {
			f.Reply = 20 * ms
		}
		return f
	}
	b.lun.PowerCycle()
	b.read(mib, 512)
	b.Run(ms)
	b.ok(b.flush())
	b.wantMedium(0, 4*kib, 1)
}

func TestFlappingSparePathCostsTheWorkingOneNothing(t *testing.T) {
	b := loggedIn(t, setup{target: twoPorts, lun: cached, settings: failover})
	b.prove()
	b.failNext(always, is(sim.OpSyncCache), sim.Fault{Backend: 3 * time.Second})
	b.ok(b.write(0, 4*kib, 1))
	flush := b.flush()
	for range 3 {
		b.Run(900 * ms)
		b.port(1).Disconnect()
	}
	b.ok(flush)
	equal(t, "flushes", b.lun.Flushes, 1)
	equal(t, "replays", b.disk.Status().Replays, 0)
}

func TestOwnFlushMayTakeMinutesAndStallsNoRead(t *testing.T) {
	for name, size := range map[string]int64{"one write": 0, "a writer that fills the disk's memory": mib} {
		t.Run(name, func(t *testing.T) {
			b := loggedIn(t, setup{lun: cached, options: initiator.Options{DiskBytes: 8 * mib}})
			b.failNext(always, is(sim.OpSyncCache), sim.Fault{Backend: 3 * time.Minute})
			w := b.write(0, 4*kib, 1)
			for range 400 {
				if b.Run(500 * ms); w.done && size > 0 {
					equal(t, "error", w.err, nil)
					w = b.write(0, size, 2)
				}
				b.succeed(ms, b.read(2*mib, 4*kib))
			}
			equal(t, "aborts and resets", len(b.sent(sim.Op.IsManagement)), 0)
			equal(t, "logins", b.port(0).Logins, 1)
			b.fault = nil
		})
	}
}

func TestLostAnswerToTheOwnFlushBlocksNothingForLong(t *testing.T) {
	b := loggedIn(t, setup{lun: cached, spec: func(t *initiator.Target) { t.MaxPerLUN = 1 }})
	b.failNext(1, is(sim.OpSyncCache), sim.Fault{Drop: true})
	b.ok(b.write(0, 512, 1))
	b.Run(2 * time.Second)
	b.succeed(time.Minute, b.read(0, 512))
	equal(t, "resets", b.lun.Resets, 0)
}
