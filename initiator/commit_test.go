package initiator_test

// The default: a write is answered when it is stored.

import (
	"testing"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

var thin = sim.LUNConfig{WriteCache: true, Thin: true}

// awaitingFlush starts a request that the target has answered, and whose flush has yet to reach the backend.
func (b *bed) awaitingFlush(op initiator.Op, offset int64) *io {
	b.t.Helper()
	b.failNext(1, is(sim.OpSyncCache), sim.Fault{Fetch: time.Second})
	r := start(b.disk, op, offset, 4*kib, 1, false)
	b.held(100*ms, r)
	return r
}

func TestEveryKindOfWriteIsStoredWhenItIsAnswered(t *testing.T) {
	for op, want := range map[initiator.Op]byte{initiator.OpWrite: 1, initiator.OpZero: 0, initiator.OpTrim: 0} {
		b := loggedIn(t, setup{lun: thin})
		b.lun.Poke(fill(4*mib, 7), 0)
		b.ok(start(b.disk, op, 0, 3*mib, 1, false))
		b.wantMedium(0, 3*mib, want)
		b.seen = nil
		b.ok(b.flush())
		equal(t, "commands for the client's flush", b.count(sim.OpSyncCache), 0)
	}
}

func TestOneFlushCoversAllThatWait(t *testing.T) {
	b := loggedIn(t, setup{lun: cached})
	b.failNext(always, is(sim.OpSyncCache), sim.Fault{Backend: 4 * ms})
	var all []*io
	for i := range int64(32) {
		all = append(all, b.write(i*4*kib, 4*kib, 1))
	}
	b.succeed(9*ms, all...)
	st := b.disk.Status()
	equal(t, "at most two flushes", st.Flushes.Requests <= 2 && st.Flushes.Time >= 4*ms, true)
	equal(t, "writes that waited", st.FlushWait.Requests, 32)
}

func TestWriteWaitsForNoFlushWhereThereIsNone(t *testing.T) {
	for name, lun := range map[string]sim.LUNConfig{"no cache": {}, "no command": {WriteCache: true, Unsupported: []sim.Op{sim.OpSyncCache}}} {
		b := loggedIn(t, setup{lun: lun})
		b.ok(b.write(0, 512, 1))
		b.seen = nil
		b.ok(b.write(0, 512, 2))
		equal(t, name, b.count(sim.OpSyncCache), 0)
		b.ok(b.flush())
	}
}

func TestFlushCoversOnlyWhatHadEndedBeforeIt(t *testing.T) {
	b := loggedIn(t, setup{lun: cached})
	b.failNext(1, is(sim.OpSyncCache), sim.Fault{Backend: 100 * ms})
	first := b.write(0, 512, 1)
	b.Run(10 * ms)
	b.ok(b.write(512, 512, 2), first)
	b.wantMedium(512, 512, 2)
}

func TestWriteIsFlushedOnItsOwnPath(t *testing.T) {
	b := loggedIn(t, setup{target: twoPorts, lun: cached})
	for range 4 {
		b.seen = nil
		b.ok(b.write(0, 2*mib, 1))
		flushed := map[*sim.Port]bool{}
		for _, c := range b.sent(func(op sim.Op) bool { return op.IsWrite() || op == sim.OpSyncCache }) {
			flushed[c.Port] = c.Op == sim.OpSyncCache
		}
		equal(t, "ports whose last command was a flush", flushed[b.port(0)] && flushed[b.port(1)], true)
	}
}

func TestCacheLostBetweenAWriteAndItsFlush(t *testing.T) {
	for name, lose := range cacheLosses {
		for op, want := range map[initiator.Op]byte{initiator.OpWrite: 1, initiator.OpZero: 0} {
			t.Run(name, func(t *testing.T) {
				b := loggedIn(t, setup{lun: thin})
				b.lun.Poke(fill(4*kib, 7), 0)
				r := b.awaitingFlush(op, 0)
				lose(b)
				b.succeed(10*time.Second, r)
				b.wantMedium(0, 4*kib, want)
				equal(t, "lost", b.disk.Status().Lost, false)
			})
		}
	}
}

func TestWriteThatWaitsMovesToAnotherPath(t *testing.T) {
	for name, fault := range map[string]func(*sim.Port){
		"silence": func(p *sim.Port) { p.SetWire(sim.Silent) }, "standby": func(p *sim.Port) { p.SetAccess(sim.Standby) },
		"dead head": func(p *sim.Port) { p.SetBackendDead(true) },
	} {
		t.Run(name, func(t *testing.T) {
			b := loggedIn(t, setup{target: withALUA, lun: cached, settings: failover})
			b.failNext(1, sim.Op.IsWrite, sim.Fault{Reply: 10 * ms})
			w := b.write(0, 512, 1)
			b.Run(5 * ms)
			fault(b.port(0))
			b.succeed(5*time.Second, w)
			b.wantMedium(0, 512, 1)
		})
	}
}

func TestAnotherAttentionOnlyRepeatsTheFlush(t *testing.T) {
	for _, sense := range []sim.Sense{sim.SenseReset, sim.SenseModeChanged, sim.SenseThinThreshold} {
		b := loggedIn(t, setup{lun: cached})
		b.failNext(1, is(sim.OpSyncCache), sim.Fault{Sense: sense})
		b.ok(b.write(0, 512, 1))
		equal(t, "writes and readings of the cache setting after "+sense.String(), [2]int{b.lun.Writes, b.count(sim.OpModeSense6)}, [2]int{1, 1})
	}
}

func TestFailedFlushIsFollowedByTheWritesAgain(t *testing.T) {
	onBothTargets(t, func(t *testing.T, target sim.TargetConfig) {
		b := loggedIn(t, setup{target: target, lun: cached})
		covered := b.awaitingFlush(initiator.OpWrite, 0)
		b.failNext(1, sim.Op.IsWrite, sim.Fault{Reply: 2 * time.Second})
		late := b.write(mib, 512, 2) // It is in the cache at the failure, and is answered afterwards.
		b.Run(ms)
		b.lun.FailWriteBack()
		b.succeed(3*time.Second, covered, late)
		b.wantMedium(0, 4*kib, 1)
		b.wantMedium(mib, 512, 2)
	})
}

func TestOnlyTheWriteThatCannotBeStoredFails(t *testing.T) {
	for _, ports := range []int{1, 2} {
		b := loggedIn(t, setup{target: sim.TargetConfig{Ports: ports}, lun: cached})
		b.lun.Damage(mib, 512, sim.Unwritable)
		before, bad, after := b.write(0, 512, 1), b.write(mib, 512, 1), b.write(512, 512, 1)
		b.fail(3*time.Second, bad, nil)
		mentions(t, bad.err.Error(), "write at block 2048", "2/08/00")
		b.ok(before, after, b.flush())
		b.wantMedium(0, 1024, 1)
		equal(t, "lost", b.disk.Status().Lost, false)
	}
}

func TestFlushWhoseAnswerIsLostIsFencedAndNotBelieved(t *testing.T) {
	b := loggedIn(t, setup{lun: cached})
	b.failNext(1, is(sim.OpSyncCache), sim.Fault{Fetch: 5 * ms, Drop: true})
	w := b.write(0, 4*kib, 1)
	b.Run(2 * ms)
	b.lun.FailWriteBack()
	b.Run(10 * ms)
	b.port(0).Cut()
	b.ok(w)
	b.wantMedium(0, 4*kib, 1)
	equal(t, "resets", b.lun.Resets, 1)
}

func TestFlushCannotOvertakeThePowerOnAttention(t *testing.T) {
	b := loggedIn(t, setup{lun: cached})
	b.fault = func(c sim.Command) (f sim.Fault) {
		if c.Refusal == sim.SensePowerOn || c.Op.IsWrite() && b.lun.Writes == 0 {
			f.Reply = 20 * ms
		}
		return f
	}
	w := b.write(0, 4*kib, 1)
	b.Run(10 * ms)
	b.lun.PowerCycle()
	b.read(mib, 512)
	b.ok(w)
	b.wantMedium(0, 4*kib, 1)
}

func TestWriteThatOutlastsTheHoldFailsAndIsNoLoss(t *testing.T) {
	b := loggedIn(t, setup{lun: cached, settings: initiator.Settings{Hold: 5 * time.Second}})
	w := b.awaitingFlush(initiator.OpWrite, 0)
	b.target.PowerOff()
	b.fail(10*time.Second, w, initiator.ErrHoldOver)
	b.target.Start()
	b.Run(10 * time.Second)
	b.ok(b.flush())
	equal(t, "writes", b.lun.Writes, 1)
}

func TestDeferredErrorIsALossOnlyIfAnAnsweredWriteCanBeMeant(t *testing.T) {
	deferred := sim.Sense{Key: 3, ASC: 0x0c, Deferred: true}
	b := loggedIn(t, setup{lun: cached})
	b.failNext(1, is(sim.OpSyncCache), sim.Fault{Sense: deferred})
	b.ok(b.write(0, 512, 1))
	equal(t, "writes", b.lun.Writes, 2)
	b.ok(b.flush())
	b.port(0).Notify(0, deferred)
	b.Run(10 * ms)
	b.fail(time.Second, b.flush(), initiator.ErrLost)
}

func TestSlowFlushStallsNoRead(t *testing.T) {
	b := loggedIn(t, setup{lun: cached, options: initiator.Options{DiskBytes: 2 * mib}})
	b.failNext(always, is(sim.OpSyncCache), sim.Fault{Backend: 10 * time.Second})
	first := b.write(0, 2*mib, 1)
	b.Run(10 * ms)
	second := b.write(0, mib, 2)
	b.succeed(ms, b.read(2*mib, mib))
	b.succeed(time.Minute, first, second)
}

// cutOff writes 4 KiB of ones, and has something happen while the host cannot see the target.
func (b *bed) cutOff(outage time.Duration, meanwhile func()) {
	b.t.Helper()
	b.ok(b.write(0, 4*kib, 1))
	b.port(0).SetWire(sim.Unplugged)
	b.port(0).Cut()
	b.Run(outage)
	meanwhile()
	b.port(0).SetWire(sim.Open)
	b.Run(5 * time.Second)
}

func (b *bed) peerWrites() { b.lun.Poke(fill(4*kib, 9), 0) }

func TestAnsweredWriteIsNeverSentAgain(t *testing.T) {
	for name, fault := range map[string]func(*bed){
		"a short outage": func(b *bed) { b.cutOff(3*time.Second, b.peerWrites) },
		"a long one":     func(b *bed) { b.cutOff(11*time.Minute, b.peerWrites) },
		"a power cut":    func(b *bed) { b.cutOff(time.Second, func() { b.target.Restart(); b.peerWrites() }) },
		"a kill":         func(b *bed) { b.ok(b.write(0, 4*kib, 1)); b.restart(b.peerWrites) },
		"a peer's reset": func(b *bed) { b.ok(b.write(0, 4*kib, 1)); b.peerWrites(); b.lun.Attention(sim.SenseReset) },
		"its own reset": func(b *bed) {
			b.ok(b.write(0, 4*kib, 1))
			b.peerWrites()
			b.strandWrite(mib)
			b.target.Unstick()
		},
	} {
		t.Run(name, func(t *testing.T) {
			onBothTargets(t, func(t *testing.T, target sim.TargetConfig) {
				b := loggedIn(t, setup{target: target, lun: cached})
				fault(b)
				b.succeed(5*time.Second, b.write(2*mib, 512, 2), b.flush())
				b.wantRead(0, 4*kib, 9)
				b.wantMedium(0, 4*kib, 9)
			})
		})
	}
}

func TestCacheSwitchedOnLiveIsFlushed(t *testing.T) {
	b := loggedIn(t, setup{})
	b.lun.Change(func(c *sim.LUNConfig) { c.WriteCache = true }) // LIO gives no notice.
	b.ok(b.write(0, 512, 1))
	b.ok(b.flush())
	b.wantMedium(0, 512, 1)
	b.ok(b.write(0, 512, 2))
	b.Run(6 * time.Second)
	b.wantMedium(0, 512, 2)
	equal(t, "the cache is noticed", b.disk.Info().WriteCache, true)
}

func TestSaferSettingsHoldWhateverTheOrderOfLogins(t *testing.T) {
	settings := []initiator.Settings{{Sharing: initiator.SharingExclusive, Hold: time.Hour}, {Fence: initiator.FenceNone, ReadOnly: true}}
	want := initiator.Policy{
		Hold: time.Hour, ReplayWithin: initiator.DefaultHold, CommandTimeout: initiator.DefaultCommandTimeout,
		Sharing: initiator.SharingShared, Cache: initiator.UnflushedFUA, Fence: initiator.FenceLUNReset, ReadOnly: true,
	}
	for _, order := range [][]int{{0, 1}, {1, 0}} {
		b := newBed(t, setup{target: twoPorts})
		for _, port := range order {
			b.settings = settings[port]
			b.disk = b.scan(b.connect(port))[0].Disk
		}
		b.port(1).SetWire(sim.Unplugged)
		b.Run(time.Minute)
		equal(t, "policy", b.disk.Status().Policy, want)
		mentions(t, b.disk.Status().Conflicts, "sharing = shared", "fence = lun-reset", "read_only = true")
		equal(t, "lines", b.logged("disagree"), 1)
	}
}

func TestALUNThatTakesAnothersPlaceIsFlushed(t *testing.T) {
	b := loggedIn(t, setup{})
	_, old := b.addDisk(1, sim.LUNConfig{SizeBytes: 4 * mib, WriteCache: true, Unsupported: []sim.Op{sim.OpSyncCache}})
	b.ok(start(old, initiator.OpWrite, 0, 512, 1, false))
	equal(t, "warnings", b.logged("no command to flush"), 1)
	b.lun = b.target.AddLUN(1, sim.LUNConfig{SizeBytes: 4 * mib, WriteCache: true})
	b.Run(10 * time.Second)
	b.sessions[0].Rescan(true)
	b.Run(time.Second)
	b.disk = b.sessions[0].Status().Paths[1].Disk
	b.ok(b.write(0, 512, 7))
	b.wantMedium(0, 512, 7)
}

func TestALUNThatHasFlushedIsNeverTakenToLackTheCommand(t *testing.T) {
	b := loggedIn(t, setup{lun: cached})
	b.ok(b.write(0, 512, 1))
	b.failNext(2, is(sim.OpSyncCache), sim.Fault{Sense: sim.SenseBadField})
	b.fail(time.Minute, b.write(0, 512, 2), nil)
	b.ok(b.write(512, 512, 7))
	b.wantMedium(512, 512, 7)
}

func TestALostAnswerMayHaveSaidThatTheCacheCameOn(t *testing.T) {
	b := loggedIn(t, setup{target: scst, settings: initiator.Settings{CommandTimeout: 600 * ms}})
	b.ok(b.read(2*mib, 512))
	b.lun.Change(func(c *sim.LUNConfig) { c.WriteCache = true })
	b.lun.Attention(sim.SensePowerOn)
	b.fault = func(c sim.Command) sim.Fault { return sim.Fault{Drop: c.Refusal == sim.SensePowerOn} }
	b.succeed(2*time.Second, b.read(2*mib, 512))
	b.ok(b.write(0, 512, 7))
	b.wantMedium(0, 512, 7)
}
