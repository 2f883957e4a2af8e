package initiator_test

import (
	"testing"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

var cacheLosses = map[string]func(*bed){
	"restart":        func(b *bed) { b.target.Restart() },
	"power cut":      func(b *bed) { b.target.PowerOff(); b.After(5*time.Second, b.target.Start) },
	"unit attention": func(b *bed) { b.lun.PowerCycle(); b.ok(b.read(mib, 512)) },
}

func TestAcknowledgedWritesSurviveCacheLoss(t *testing.T) {
	for name, lose := range cacheLosses {
		t.Run(name, func(t *testing.T) {
			b := loggedIn(t, setup{lun: cached})
			b.ok(b.write(0, 64*kib, 1))
			lose(b)
			r := b.read(0, 64*kib)
			b.succeed(10*time.Second, r, b.flush())
			b.wantFill("read", r.data, 1)
			b.wantMedium(0, 64*kib, 1)
			equal(t, "replayed", b.disk.Status().Replays > 0, true)
		})
	}
}

func TestReplayWritesOnlyTheNewestBytes(t *testing.T) {
	b := loggedIn(t, setup{lun: sim.LUNConfig{WriteCache: true, Thin: true}})
	b.ok(b.write(0, 16*kib, 1))
	b.ok(b.write(512, 1024, 2))
	b.ok(b.writeFUA(4*kib, 512, 3))
	b.ok(b.do(initiator.OpZero, 6*kib, 1024))
	b.ok(b.do(initiator.OpTrim, 8*kib, 4*kib))
	b.ok(b.write(9*kib, 512, 4))
	b.seen = nil
	b.target.Restart()
	b.ok(b.flush())
	for _, want := range [][3]int64{{0, 512, 1}, {512, 1024, 2}, {1536, 2560, 1}, {4 * kib, 512, 3}, {6 * kib, 1024, 0}, {8 * kib, kib, 0}, {9 * kib, 512, 4}, {12 * kib, 4 * kib, 1}} {
		b.wantMedium(want[0], want[1], byte(want[2]))
	}
	equal(t, "trims replayed", b.count(sim.OpUnmap), 0)
}

func TestZeroesAreReplayedToo(t *testing.T) {
	b := loggedIn(t, setup{lun: cached})
	b.ok(b.writeFUA(0, mib, 1))
	b.ok(b.do(initiator.OpZero, 0, mib))
	b.target.Restart()
	b.ok(b.flush())
	b.wantMedium(0, mib, 0)
}

func TestFlushCoversOnlyWhatWasAcknowledgedBeforeIt(t *testing.T) {
	b := loggedIn(t, setup{lun: cached})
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

func TestRestartBetweenAWriteAndItsFallbackFlush(t *testing.T) {
	for _, unflushed := range []initiator.Unflushed{initiator.UnflushedReplay, initiator.UnflushedFUA, initiator.UnflushedTrust} {
		b := loggedIn(t, setup{lun: sim.LUNConfig{WriteCache: true, NoFUA: true}, settings: initiator.Settings{Unflushed: unflushed}})
		b.failNext(1, is(sim.OpSyncCache), sim.Fault{Fetch: time.Second})
		w := b.writeFUA(0, 512, 1)
		b.Run(100 * ms)
		b.target.Restart()
		b.ok(w)
		b.wantMedium(0, 512, 1)
	}
}

func TestFailedWriteDoesNotHideAnOlderOneThatAwaitsItsFlush(t *testing.T) {
	b := loggedIn(t, setup{lun: sim.LUNConfig{WriteCache: true, NoFUA: true}, settings: initiator.Settings{Unflushed: initiator.UnflushedFUA}})
	b.lun.Fill()
	b.lun.Poke(fill(mib, 9), 0)
	b.failNext(1, is(sim.OpSyncCache), sim.Fault{Fetch: time.Second})
	older := b.write(0, 512, 1)
	b.Run(10 * ms)
	b.fail(100*ms, b.write(0, 2*mib, 2), nil) // Its first part is written.
	b.target.Restart()
	b.ok(older)
	equal(t, "the block is as before both", firstByte(b.lun, 0) == 9, false)
}

func TestIdleDiskFlushesByItself(t *testing.T) {
	b := loggedIn(t, setup{lun: cached})
	b.ok(b.write(0, 4*kib, 1))
	equal(t, "kept", b.disk.Status().UnflushedBytes, 4*kib)
	b.Run(1200 * ms)
	b.wantMedium(0, 4*kib, 1)
	equal(t, "kept", b.disk.Status().UnflushedBytes, 0)
}

func TestKeptWritesAreBounded(t *testing.T) {
	b := loggedIn(t, setup{lun: sim.LUNConfig{SizeBytes: 64 * mib, WriteCache: true}, options: initiator.Options{DiskBytes: 8 * mib}})
	for i := range int64(512) {
		b.ok(b.write(i*128*kib, 128*kib, 1))
		equal(t, "within the disk's share", b.disk.Status().UnflushedBytes <= 9*mib, true)
	}
	b.target.Restart()
	b.ok(b.flush())
	b.wantMedium(0, 64*mib, 1)
}

func TestFUAModeKeepsNothing(t *testing.T) {
	b := loggedIn(t, setup{lun: cached, settings: initiator.Settings{Unflushed: initiator.UnflushedFUA}})
	b.ok(b.write(0, 8*kib, 1))
	b.wantMedium(0, 8*kib, 1)
	b.ok(b.do(initiator.OpZero, 0, 4*kib))
	b.wantMedium(0, 4*kib, 0)
	equal(t, "kept", b.disk.Status().UnflushedBytes, 0)
}

func TestTrustModeNeverReplays(t *testing.T) {
	b := loggedIn(t, setup{lun: cached, settings: initiator.Settings{Unflushed: initiator.UnflushedTrust}})
	b.ok(b.write(0, 4*kib, 1))
	b.port(0).Disconnect()
	b.ok(b.flush())
	equal(t, "writes", b.lun.Writes, 1)
	b.wantMedium(0, 4*kib, 1)
}

// A deferred error says that an earlier write was lost: it is made good, or the next flush fails.
func TestDeferredErrorIsNotSwallowed(t *testing.T) {
	for _, unflushed := range []initiator.Unflushed{initiator.UnflushedReplay, initiator.UnflushedTrust} {
		for _, carrier := range []sim.Op{sim.OpRead10, sim.OpTestUnitReady} {
			b := loggedIn(t, setup{lun: cached, settings: initiator.Settings{Unflushed: unflushed}})
			b.ok(b.write(0, 512, 1))
			b.failNext(1, is(carrier), sim.Fault{Sense: sim.Sense{Key: 3, ASC: 0x0c, Deferred: true}})
			b.sessions[0].Rescan()
			b.ok(b.read(mib, 512))
			b.Run(100 * ms)
			b.fail(time.Second, b.flush(), initiator.ErrLost)
			b.ok(b.flush())
		}
	}
}

func TestFailedFlushIsReported(t *testing.T) {
	b := loggedIn(t, setup{lun: cached})
	b.ok(b.write(0, 512, 1))
	b.failNext(always, is(sim.OpSyncCache), sim.Fault{Sense: sim.SenseHardwareError})
	b.Run(time.Minute)
	equal(t, "its own flushes back off", b.count(sim.OpSyncCache) < 100, true)
	b.fail(time.Second, b.flush(), nil)
}

func TestFailedReplayFailsTheNextFlush(t *testing.T) {
	b := loggedIn(t, setup{lun: cached, settings: initiator.Settings{Hold: time.Minute}})
	b.ok(b.write(0, 512, 1))
	b.failNext(always, sim.Op.IsWrite, sim.Fault{Sense: sim.SenseHardwareError})
	b.target.Restart()
	b.fail(2*time.Minute, b.flush(), nil)
}

func TestCacheSwitchedOnLiveIsFlushed(t *testing.T) {
	b := loggedIn(t, setup{})
	b.lun.Change(func(c *sim.LUNConfig) { c.WriteCache = true }) // LIO gives no notice.
	b.ok(b.write(0, 512, 1))
	b.ok(b.flush())
	b.wantMedium(0, 512, 1)
	b.within(6*time.Second, "the cache is noticed", func() bool { return b.disk.Info().WriteCache })
}

func TestLeftoversAreReplayedByTheNextProcess(t *testing.T) {
	b := loggedIn(t, setup{lun: cached})
	b.ok(b.writeFUA(0, 8*kib, 1))
	b.ok(b.write(0, 4*kib, 2), b.do(initiator.OpZero, 4*kib, 4*kib))
	b.target.PowerOff()
	b.Run(10 * time.Second)
	b.takeOver(b.disk.Leftovers(), func() {})
	b.Run(10 * time.Second)
	b.takeOver(b.disk.Leftovers(), b.target.Start) // They survive a process that never saw the target.
	b.wantRead(0, 4*kib, 2)
	b.ok(b.flush())
	b.wantMedium(0, 4*kib, 2)
	b.wantMedium(4*kib, 4*kib, 0)

	b.takeOver(initiator.Leftovers{Lost: true}, func() {})
	b.fail(time.Second, b.flush(), initiator.ErrLost)
}

func TestCommandsBehindThePowerOnAttentionAreNotBelieved(t *testing.T) {
	b := loggedIn(t, setup{lun: cached})
	b.ok(b.write(0, 4*kib, 1))
	b.lun.PowerCycle()
	first, second, flush := b.read(mib, 512), b.read(0, 4*kib), b.flush()
	b.ok(first, second, flush)
	b.wantFill("read", second.data, 1)
	b.wantMedium(0, 4*kib, 1)
}

func TestWriteThatStraddlesALossDoesNotSucceed(t *testing.T) {
	b := loggedIn(t, setup{lun: cached})
	b.failNext(always, sim.Op.IsWrite, sim.Fault{Backend: 200 * ms})
	b.failNext(1, sim.Op.IsWrite, sim.Fault{})
	w := b.write(0, 2*mib, 1) // Its second command takes 200 ms.
	b.Run(10 * ms)
	b.port(0).Notify(0, sim.Sense{Key: 3, ASC: 0x0c, Deferred: true})
	b.fail(time.Second, w, initiator.ErrLost)
}

func TestLeftoversNeedNotFitThePool(t *testing.T) {
	b := loggedIn(t, setup{lun: cached, options: initiator.Options{PoolBytes: 2 * mib}})
	b.ok(b.write(0, mib, 1))
	for i := range int64(200) {
		b.ok(b.write(i*4*kib, 512, 1))
	}
	b.target.PowerOff()
	b.options.PoolBytes = mib
	b.takeOver(b.disk.Leftovers(), b.target.Start)
	b.ok(b.flush())
	b.wantMedium(0, mib, 1)
}

func TestDiskAdoptedWithNoPathStillFollowsTheSettings(t *testing.T) {
	b := loggedIn(t, setup{lun: cached, settings: initiator.Settings{Unflushed: initiator.UnflushedFUA, Hold: time.Minute}})
	info := b.disk.Info()
	b.shutDown()
	b.in = initiator.New(b.Clock, b.fabric, b.options)
	taken := []initiator.Home{{Session: b.connect(0), LUN: 7}}
	adopt := func(id initiator.DiskID, homes []initiator.Home) *initiator.Disk {
		gone := info
		gone.ID, gone.Fingerprint = id, string(id)
		d, err := b.in.Adopt(gone, homes, initiator.Leftovers{})
		equal(t, "error", err, nil)
		return d
	}
	adopt("first", taken)
	homeless := start(adopt("second", taken), initiator.OpRead, 0, 512, 0, false)

	b.disk, _ = b.in.Adopt(info, nil, initiator.Leftovers{Fenced: true})
	b.ok(b.write(0, 512, 1))
	b.wantMedium(0, 512, 1)
	b.fail(61*time.Second, homeless, initiator.ErrHoldOver)
}
