package initiator_test

// Writes that are answered early: kept under "exclusive", or taken on trust.

import (
	"errors"
	"testing"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

var (
	trusting    = setup{lun: cached, settings: initiator.Settings{Unflushed: initiator.UnflushedTrust}}
	cacheLosses = map[string]func(*bed){
		"restart":                              func(b *bed) { b.target.Restart() },
		"power cut":                            func(b *bed) { b.target.PowerOff(); b.After(5*time.Second, b.target.Start) },
		"unit attention":                       func(b *bed) { b.lun.PowerCycle(); b.ok(b.read(mib, 512)) },
		"unit attention behind other commands": func(b *bed) { b.lun.PowerCycle(); b.read(mib, 512) },
	}
)

func TestKeptWritesSurviveCacheLoss(t *testing.T) {
	for name, lose := range cacheLosses {
		for _, settings := range []initiator.Settings{exclusive, {Unflushed: initiator.UnflushedReplay}} {
			t.Run(name, func(t *testing.T) {
				b := loggedIn(t, setup{lun: cached, settings: settings})
				b.ok(b.write(0, 640*kib, 1))
				equal(t, "flushes", b.lun.Flushes, 0)
				lose(b)
				r := b.read(0, 640*kib)
				b.succeed(10*time.Second, r, b.flush())
				b.wantFill("read", r.data, 1)
				b.wantMedium(0, 640*kib, 1)
				equal(t, "replayed", b.disk.Status().Replays > 0, true)
			})
		}
	}
}

func TestKeptWritesSurviveAKillAndALostCache(t *testing.T) {
	b := loggedIn(t, keeping)
	b.ok(b.writeFUA(0, 8*kib, 1))
	b.ok(b.write(0, 4*kib, 2), b.do(initiator.OpZero, 4*kib, 4*kib))
	b.restart(b.target.PowerOff)
	b.Run(10 * time.Second)
	b.restart(b.target.Start) // They outlast a process that never saw the target.
	b.wantRead(0, 4*kib, 2)
	b.ok(b.flush())
	b.wantMedium(0, 4*kib, 2)
	b.wantMedium(4*kib, 4*kib, 0)
	equal(t, "resets", b.lun.Resets, 0)

	b.restart(b.peerWrites)
	b.ok(b.flush())
	b.wantRead(0, 4*kib, 9) // What was flushed is forgotten.
}

func TestKeptWritesThatGoWithTheirRecordAreALoss(t *testing.T) {
	b := loggedIn(t, keeping)
	b.ok(b.write(0, 512, 1))
	equal(t, "at risk", b.disk.Status().AtRisk, true)
	b.takeOver(b.disk.Leftovers(), nothing)
	b.fail(time.Second, b.flush(), initiator.ErrLost)
}

func TestWithNoRecordNoWriteIsAnsweredEarly(t *testing.T) {
	b := newBed(t, keeping)
	b.options.Record = func(initiator.DiskID) initiator.RecordFile { return nil }
	b.in = initiator.New(b.Clock, b.fabric, b.options)
	b.login()
	b.ok(b.write(0, 512, 1))
	b.wantMedium(0, 512, 1)
}

func TestReplayWritesOnlyTheNewestBytes(t *testing.T) {
	b := loggedIn(t, setup{lun: thin, settings: exclusive})
	b.ok(b.write(0, 16*kib, 1))
	b.ok(b.write(512, 1024, 2))
	b.ok(b.do(initiator.OpZero, 6*kib, 1024))
	b.ok(b.do(initiator.OpTrim, 8*kib, 4*kib))
	b.ok(b.write(9*kib, 512, 4))
	b.seen = nil
	b.target.Restart()
	b.ok(b.flush())
	for _, want := range [][3]int64{{0, 512, 1}, {512, 1024, 2}, {1536, 4608, 1}, {6 * kib, 1024, 0}, {8 * kib, kib, 0}, {9 * kib, 512, 4}, {12 * kib, 4 * kib, 1}} {
		b.wantMedium(want[0], want[1], byte(want[2]))
	}
	equal(t, "trims replayed", b.count(sim.OpUnmap), 0)
}

func TestFUAWriteIsStoredInEveryMode(t *testing.T) {
	for _, s := range []setup{keeping, trusting} {
		b := loggedIn(t, s)
		b.ok(b.write(0, 512, 2))
		b.failNext(1, is(sim.OpSyncCache), sim.Fault{Fetch: time.Second})
		w := b.writeFUA(0, 512, 1)
		b.Run(100 * ms)
		b.target.Restart()
		b.ok(w)
		b.wantMedium(0, 512, 1)
		b.target.Restart()
		b.wantRead(0, 512, 1)
	}
}

func TestFlushCoversOnlyWhatWasAnsweredBeforeIt(t *testing.T) {
	b := loggedIn(t, keeping)
	b.ok(b.write(0, 512, 1))
	b.failNext(1, is(sim.OpSyncCache), sim.Fault{Backend: 100 * ms})
	flush := b.flush()
	b.Run(10 * ms)
	b.ok(b.write(0, 1024, 2))
	b.ok(flush)
	b.target.Restart()
	b.ok(b.flush())
	b.wantMedium(0, 1024, 2)
}

func TestHeartbeatKeepsNoWriteUnflushed(t *testing.T) {
	b := loggedIn(t, keeping)
	b.ok(b.write(0, 4*kib, 1))
	equal(t, "kept", b.disk.Status().UnflushedBytes, 4*kib)
	for range 3 {
		b.Run(400 * ms)
		b.ok(b.write(mib, 512, 2))
	}
	b.wantMedium(0, 4*kib, 1)
	b.Run(time.Minute)
	equal(t, "memory of an idle log", b.disk.Status().AtRisk, false)
}

func TestKeptWritesAreBounded(t *testing.T) {
	b := loggedIn(t, setup{lun: sim.LUNConfig{SizeBytes: 64 * mib, WriteCache: true}, settings: exclusive, options: initiator.Options{DiskBytes: 8 * mib}})
	b.failNext(always, is(sim.OpSyncCache), sim.Fault{Backend: 100 * ms})
	for i := range int64(512) {
		b.ok(b.write(i*128*kib, 128*kib, 1))
		equal(t, "within the disk's share", b.disk.Status().UnflushedBytes <= 6*mib, true)
	}
	b.target.Restart()
	b.ok(b.flush())
	b.wantMedium(0, 64*mib, 1)
}

func TestNoSenseLetsASecondFlushStandForTheFirst(t *testing.T) {
	for _, sense := range []sim.Sense{sim.SenseBackendFailed, sim.SenseWriteError, sim.SenseHardwareError, sim.SenseAborted, sim.SenseBecomingReady} {
		for _, s := range []setup{keeping, {lun: cached}} {
			b := loggedIn(t, s)
			b.failNext(1, is(sim.OpSyncCache), sim.Fault{Sense: sense})
			b.ok(b.write(0, 4*kib, 1))
			b.Run(3 * time.Second)
			equal(t, "writes after "+sense.String(), b.lun.Writes, 2)
			b.ok(b.flush())
		}
	}
}

func TestKeptWritesAreRewrittenAfterAFlushThatMayHaveFailed(t *testing.T) {
	for name, fault := range map[string]func(*bed){
		"a user's flush": func(b *bed) { b.ok(b.flush()) },
		"a FUA write":    func(b *bed) { b.ok(b.writeFUA(mib, 512, 2)) },
		"a lost answer": func(b *bed) {
			b.failNext(1, is(sim.OpSyncCache), sim.Fault{Drop: true})
			b.flush()
			b.Run(10 * ms)
			b.port(0).Cut()
		},
		"a kill": func(b *bed) {
			b.failNext(1, is(sim.OpSyncCache), sim.Fault{Drop: true})
			b.flush()
			b.Run(10 * ms)
			b.restart(nothing)
		},
	} {
		t.Run(name, func(t *testing.T) {
			b := loggedIn(t, keeping)
			b.ok(b.write(0, 4*kib, 1))
			b.lun.FailWriteBack()
			fault(b)
			b.ok(b.flush())
			b.wantMedium(0, 4*kib, 1)
		})
	}
}

func TestWhatCannotBeMadeGoodIsALoss(t *testing.T) {
	for name, test := range map[string]struct {
		setup
		fault  func(*bed)
		reason string
	}{
		"a bad block":              {keeping, func(b *bed) { b.lun.Damage(0, 512, sim.Unwritable) }, "2/08/00"},
		"a failed flush, on trust": {trusting, func(b *bed) { b.lun.FailWriteBack(); b.flush() }, "failed a flush"},
		"the same after a kill":    {trusting, func(b *bed) { b.restart(b.lun.FailWriteBack) }, "failed a flush"},
		"a failed replay": {keeping, func(b *bed) {
			b.failNext(always, sim.Op.IsWrite, sim.Fault{Sense: sim.SenseHardwareError})
			b.target.Restart()
		}, "cannot be replayed"},
		"a deferred error": {keeping, func(b *bed) { b.port(0).Notify(0, sim.Sense{Key: 3, ASC: 0x0c, Deferred: true}) }, "earlier write failed"},
		"a long outage":    {keeping, func(b *bed) { b.target.Stop(); b.Run(11 * time.Minute); b.target.Start() }, "hold time"},
		"a late successor": {keeping, func(b *bed) { b.restart(func() { b.Run(11 * time.Minute) }) }, "hold time"},
		"read-only":        {keeping, func(b *bed) { b.restart(func() { b.settings.ReadOnly = true }) }, "read-only"},
		"no longer alone":  {keeping, func(b *bed) { b.restart(func() { b.settings.Sharing = "" }) }, "allow no replay"},
	} {
		t.Run(name, func(t *testing.T) {
			b := loggedIn(t, test.setup)
			b.ok(b.write(0, 4*kib, 1))
			test.fault(b)
			b.Run(time.Minute)
			mentions(t, b.disk.Status().Loss.Reason, test.reason)
			equal(t, "its own flushes are few", b.count(sim.OpSyncCache) < 20, true)
			b.fail(time.Second, b.flush(), initiator.ErrLost)
		})
	}
}

func TestLossStandsUntilItIsAcknowledged(t *testing.T) {
	b := loggedIn(t, setup{lun: cached})
	b.disk.RecordLoss("the test says so")
	own := errors.New("it has not ended")
	b.disk.Flush(func(err error) { own = err })
	b.Run(100 * ms)
	equal(t, "the disk's own flush", own, nil)
	b.inUse = false
	for range 3 {
		b.fail(time.Second, b.flush(), initiator.ErrLost)
		b.Run(time.Minute)
		b.restart(nothing)
		equal(t, "reason", b.disk.Status().Loss.Reason, "the test says so")
	}
	b.ok(b.writeFUA(0, 512, 1), b.read(0, 512))
	b.disk.AcknowledgeLoss()
	b.restart(nothing)
	b.ok(b.flush())
}

func TestWriteThatStraddlesALossDoesNotSucceed(t *testing.T) {
	b := loggedIn(t, keeping)
	b.failNext(always, sim.Op.IsWrite, sim.Fault{Backend: 200 * ms})
	b.failNext(1, sim.Op.IsWrite, sim.Fault{})
	w := b.write(0, 2*mib, 1) // Its second command takes 200 ms.
	b.Run(10 * ms)
	b.port(0).Notify(0, sim.Sense{Key: 3, ASC: 0x0c, Deferred: true})
	b.fail(2*time.Second, w, initiator.ErrLost)
}

func TestTrustNeverReplays(t *testing.T) {
	b := loggedIn(t, trusting)
	b.ok(b.write(0, 4*kib, 1))
	b.port(0).Disconnect()
	b.ok(b.flush())
	equal(t, "writes", b.lun.Writes, 1)
	b.wantMedium(0, 4*kib, 1)
}

func TestWritesThatAReleasedDaemonSavedAreReplayedOnceIfNoPeerCanBeHurt(t *testing.T) {
	for reason, prepare := range map[string]func(*bed, *initiator.KeptWrite){
		"":                                 func(*bed, *initiator.KeptWrite) {},
		"nothing here has the device open": func(b *bed, _ *initiator.KeptWrite) { b.inUse = false },
		"another host is registered":       func(b *bed, _ *initiator.KeptWrite) { b.lun.Keys = []uint64{7} },
		"read-only":                        func(b *bed, _ *initiator.KeptWrite) { b.settings.ReadOnly = true },
		"the hold time has passed":         func(_ *bed, w *initiator.KeptWrite) { w.Age = time.Hour },
	} {
		t.Run(reason, func(t *testing.T) {
			b := loggedIn(t, setup{lun: cached})
			w := initiator.KeptWrite{Length: mib, Data: fill(mib, 1)}
			prepare(b, &w)
			b.takeOver(initiator.Leftovers{Tracked: true, Writes: []initiator.KeptWrite{w}}, b.peerWrites)
			if reason != "" {
				b.wantRead(0, 4*kib, 9)
				mentions(t, b.disk.Status().Loss.Reason, reason)
				return
			}
			b.failNext(1, is(sim.OpSyncCache), sim.Fault{Fetch: time.Second})
			b.wantRead(0, mib, 1)
			b.target.Restart()
			b.peerWrites()
			b.wantRead(0, 4*kib, 9)
			b.fail(time.Second, b.flush(), initiator.ErrLost)
		})
	}
}

func TestFlappingSparePathCostsTheWorkingOneNothing(t *testing.T) {
	b := loggedIn(t, setup{target: twoPorts, lun: cached, settings: initiator.Settings{Sharing: initiator.SharingExclusive, PathPolicy: initiator.Failover}})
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

func TestNewPathIsNotBelievedBesideAConnectionThatOnlyLooksAlive(t *testing.T) {
	b := loggedIn(t, setup{target: twoPorts, lun: cached, settings: exclusive})
	b.sessions[1].SetEnabled(false)
	b.Run(time.Second)
	b.ok(b.write(0, 4*kib, 1))
	b.target.PowerOff()
	b.target.Start()
	b.sessions[1].SetEnabled(true)
	b.Run(100 * ms)
	for _, r := range []*io{b.read(0, 4*kib), b.read(0, 4*kib)} {
		b.succeed(5*time.Second, r)
		b.wantFill("read", r.data, 1)
	}
}

func TestOwnFlushMayTakeMinutesAndStallsNoRead(t *testing.T) {
	for name, size := range map[string]int64{"one write": 0, "a writer that fills the log": mib} {
		t.Run(name, func(t *testing.T) {
			b := loggedIn(t, setup{lun: cached, settings: exclusive, options: initiator.Options{DiskBytes: 8 * mib}})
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
			equal(t, "reconnects", b.sessions[0].Status().Reconnects, 0)
			b.fault = nil
		})
	}
}

func TestLostAnswerToTheOwnFlushBlocksNothingForLong(t *testing.T) {
	b := loggedIn(t, setup{lun: cached, settings: exclusive, spec: func(t *initiator.Target) { t.MaxPerLUN = 1 }})
	b.failNext(1, is(sim.OpSyncCache), sim.Fault{Drop: true})
	b.ok(b.write(0, 512, 1))
	b.Run(2 * time.Second)
	b.succeed(time.Minute, b.read(0, 512))
}

func TestKeptWritesNeedNotFitTheNextPool(t *testing.T) {
	b := loggedIn(t, keeping)
	b.ok(b.write(0, 3*mib, 1))
	b.target.PowerOff()
	b.options.PoolBytes = mib
	b.restart(b.target.Start)
	b.ok(b.flush())
	b.wantMedium(0, 3*mib, 1)
}

func TestDiskAdoptedWithNoPathStillFollowsTheSettings(t *testing.T) {
	b := loggedIn(t, setup{settings: initiator.Settings{Hold: time.Minute}})
	info := b.disk.Info()
	b.shutDown()
	b.in = initiator.New(b.Clock, b.fabric, b.options)
	taken := []initiator.Location{{Session: b.connect(0), LUN: 7}}
	adopt := func(id initiator.DiskID) *initiator.Disk {
		info.ID, info.Fingerprint, info.WWID = id, string(id), ""
		d, err := b.in.Adopt(info, nil, taken, initiator.Leftovers{})
		equal(t, "error", err, nil)
		return d
	}
	adopt("first")
	b.fail(61*time.Second, start(adopt("second"), initiator.OpRead, 0, 512, 0, false), initiator.ErrHoldOver)
}

// Paths keep no order between them, so a read that is older than a write can reach the LUN after it.
func TestKeptWriteOutlivesANoticeThatAnOlderReadTookOnAnotherPath(t *testing.T) {
	b := loggedIn(t, setup{target: twoPorts, lun: cached, settings: exclusive})
	b.port(1).SetWire(sim.Silent)
	reads := []*io{b.read(2*mib, 512), b.read(2*mib, 512)}
	b.Run(ms)
	b.ok(b.write(0, 512, 1))
	b.lun.PowerCycle()
	b.fault = func(c sim.Command) (f sim.Fault) {
		if c.Refusal == sim.SensePowerOn {
			f.Reply = 100 * ms
		}
		return f
	}
	b.port(0).SetWire(sim.Unplugged)
	b.port(0).Cut()
	b.port(1).SetWire(sim.Open)
	b.Run(ms)
	b.ok(append(reads, b.flush())...)
	b.wantMedium(0, 512, 1)
}
