package initiator_test

import (
	"testing"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

// stickWrite leaves a write of ones in the backend.
func (b *bed) stickWrite(offset int64) *io {
	b.failNext(1, sim.Op.IsWrite, sim.Fault{Stuck: true})
	w := b.write(offset, 512, 1)
	b.Run(10 * ms)
	return w
}

// strandWrite also takes its connection away.
func (b *bed) strandWrite(offset int64) *io {
	w := b.stickWrite(offset)
	b.port(0).Cut()
	return w
}

func TestOnlyAnUnknownOutcomeLeadsToAReset(t *testing.T) {
	for name, test := range map[string]struct {
		history       func(*bed)
		reads, writes int // Resets before the next of each.
	}{
		"an outage":                 {func(b *bed) { b.target.Restart() }, 0, 0},
		"a kill at rest":            {func(b *bed) { b.restart(nothing) }, 0, 0},
		"a kill during a read":      {func(b *bed) { b.lun.Stall(); b.read(0, 512); b.Run(ms); b.restart(b.target.Unstick) }, 0, 0},
		"a clean boot":              {func(b *bed) { b.takeOver(b.disk.Leftovers(), nothing) }, 0, 0},
		"a kill during a write":     {func(b *bed) { b.stickWrite(0); b.restart(b.target.Unstick) }, 1, 1},
		"a kill during its flush":   {func(b *bed) { b.awaitingFlush(initiator.OpWrite, 0); b.restart(nothing) }, 1, 1},
		"a crash of the host":       {func(b *bed) { b.takeOver(initiator.Leftovers{Tracked: true}, nothing) }, 0, 1},
		"the same, and then a kill": {func(b *bed) { b.takeOver(initiator.Leftovers{Tracked: true}, nothing); b.restart(nothing) }, 0, 1},
	} {
		t.Run(name, func(t *testing.T) {
			b := loggedIn(t, setup{lun: cached})
			b.ok(b.write(mib, 512, 2))
			test.history(b)
			b.Run(time.Minute)
			b.ok(b.read(0, 512), b.flush())
			equal(t, "resets before a read", b.lun.Resets, test.reads)
			b.ok(b.write(0, 512, 2))
			equal(t, "resets before a write", b.lun.Resets, test.writes)
		})
	}
}

func TestStuckWriteNeverLandsOnOneOfTheNextProcess(t *testing.T) {
	for name, end := range map[string]func(*bed){
		"a kill":              func(b *bed) { b.restart(nothing) },
		"a crash of the host": func(b *bed) { b.takeOver(initiator.Leftovers{Tracked: true}, nothing) },
		"a read-only spell": func(b *bed) {
			b.settings.ReadOnly = true
			b.takeOver(b.disk.Leftovers(), nothing)
			b.ok(b.read(0, 512))
			b.restart(func() { b.settings.ReadOnly = false })
			b.Run(time.Second)
		},
	} {
		t.Run(name, func(t *testing.T) {
			b := loggedIn(t, setup{})
			b.stickWrite(0)
			end(b)
			w := b.write(0, 512, 2)
			b.held(10*time.Second, w)
			b.target.Unstick()
			b.ok(w)
			b.wantMedium(0, 512, 2)
		})
	}
}

func TestNoResetWhileAReservationKeepsThisHostOut(t *testing.T) {
	for name, test := range map[string]struct{ reserve, release func(*bed) }{
		"persistent": {
			func(b *bed) { b.lun.Seize(0xb2, 1, byte(initiator.WriteExclusive)) },
			func(b *bed) { b.lun.Reservations = sim.Reservations{} },
		},
		"SCSI-2": {
			func(b *bed) {
				b.failNext(always, func(op sim.Op) bool {
					return op == sim.OpTestUnitReady || op == sim.OpReserveIn || op.Modifies()
				}, sim.Fault{Status: sim.StatusConflict})
			},
			func(b *bed) { b.fault = nil },
		},
	} {
		t.Run(name, func(t *testing.T) {
			b := loggedIn(t, setup{})
			old := b.strandWrite(0)
			test.reserve(b)
			b.fail(3*time.Second, old, nil)
			b.fail(3*time.Second, b.write(0, 512, 2), nil)
			b.ok(b.read(mib, 512))
			b.Run(time.Minute)
			equal(t, "resets", b.lun.Resets, 0)

			test.release(b) // The fence is still due.
			w := b.write(0, 512, 3)
			b.held(10*time.Second, w)
			b.target.Unstick()
			b.ok(w)
			b.wantMedium(0, 512, 3)
		})
	}
}

func TestTargetThatRefusesResetsStillServesReads(t *testing.T) {
	b := loggedIn(t, setup{})
	b.failNext(always, is(sim.OpLUNReset), sim.Fault{Status: sim.StatusBusy})
	w := b.strandWrite(0)
	b.held(time.Minute, w)
	b.ok(b.read(mib, 512))
	mentions(t, b.disk.Status().Reason, `fence = "none"`)
	b.target.Unstick()
	b.sessions[0].Configure(initiator.Settings{Fence: initiator.FenceNone})
	b.succeed(2*time.Second, w)
}

func TestResetGoesThroughTheControllerThatHasTheWrite(t *testing.T) {
	for name, reachable := range map[string]bool{"by its other port": true, "or else the gap is logged": false} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t, setup{target: twoPorts, settings: initiator.Settings{PathPolicy: initiator.Failover, TargetName: "pair"}})
			head := b.fabric.AddTarget(sim.TargetConfig{})
			head.Map(0, b.lun)
			b.disk = b.scan(b.connect(0))[0].Disk
			b.join(head, 0)
			if reachable {
				b.scan(b.connect(1))
			}
			b.port(0).SetWire(sim.Silent)
			b.succeed(5*time.Second, b.write(0, 512, 1))
			equal(t, "resets by the other head", b.path(1).Fences == 0, reachable)
			equal(t, "the gap is logged", b.logged("cannot be reached for a reset") > 0, !reachable)
		})
	}
}

func TestResetThatTurnsTheCacheOnIsUndone(t *testing.T) {
	b := loggedIn(t, setup{target: scst})
	w := b.strandWrite(0)
	b.target.Unstick()
	b.ok(w)
	b.wantMedium(0, 512, 1)
	b.Run(time.Second)
	equal(t, "the LUN's cache, and the disk's", [2]bool{b.lun.Config().WriteCache, b.disk.Info().WriteCache}, [2]bool{})
	equal(t, "the last command of the two", b.sent(func(op sim.Op) bool { return op == sim.OpModeSelect6 || op == sim.OpSyncCache })[b.count(sim.OpSyncCache)].Op, sim.OpSyncCache)
}

// peerResets has another host reset LUN 0 through port 1, and leave the cache as that made it.
func (b *bed) peerResets() {
	b.failNext(always, is(sim.OpModeSelect6), sim.Fault{Sense: sim.SenseBadOpcode})
	peer := initiator.New(b.Clock, b.fabric, initiator.Options{})
	s := peer.Connect(b.target.Spec(1), initiator.Settings{})
	d := b.scan(s)[0].Disk
	d.Fence()
	start(d, initiator.OpWrite, mib, 512, 1, false)
	b.within(time.Second, "the peer has reset the LUN", func() bool { return s.Status().Paths[0].Fences > 0 })
	peer.Close(func() {})
}

func TestCommandsThatAPeersResetDropsAreResentSoon(t *testing.T) {
	for _, op := range []initiator.Op{initiator.OpRead, initiator.OpWrite} {
		b := newBed(t, setup{target: sim.TargetConfig{Kind: sim.SCST, Ports: 2}})
		b.disk = b.scan(b.connect(0))[0].Disk
		b.Run(2 * tick)
		b.failNext(16, sim.Op.IsMedia, sim.Fault{Fetch: time.Hour})
		var all []*io
		for i := range int64(16) {
			all = append(all, b.do(op, i*512, 512))
		}
		b.Run(10 * ms)
		b.peerResets()
		b.succeed(2*time.Second, all...)
		equal(t, "resets", b.lun.Resets, 1)
		equal(t, "warnings of the cache", b.logged("turned on the write cache"), 1)
	}
}

func TestUnansweredAbortOutlastsAResetsAnswer(t *testing.T) {
	b := loggedIn(t, setup{target: scst})
	old := b.stickWrite(0)
	b.target.Map(0, nil)
	b.target.Map(0, b.lun)
	b.held(5*time.Minute, old)
	equal(t, "writes", b.lun.Writes, 0)
	equal(t, "logins", b.port(0).Logins, 1)
	b.target.Unstick()
	b.succeed(2*time.Second, old)
}

func TestResetOfAStrangerIsNoFence(t *testing.T) {
	b := loggedIn(t, setup{})
	b.port(0).Latency = ms
	old := b.strandWrite(0)
	b.within(time.Second, "the reset is sent", func() bool { return b.logged("resetting") > 0 })
	stranger := b.target.AddLUN(0, sim.LUNConfig{SizeBytes: mib})
	b.Run(time.Second)
	equal(t, "the stranger's resets", stranger.Resets, 1)
	b.target.Map(0, b.lun)
	b.held(20*time.Second, old)
	b.target.Unstick()
	b.succeed(2*time.Second, old)
}

// On LIO a write can arrive during another host's reset, and so be older than its notice and still run.
func TestAWriteThatOutlivesAPeersResetIsFenced(t *testing.T) {
	b := loggedIn(t, setup{})
	b.fault = func(c sim.Command) sim.Fault {
		if c.Op == sim.OpAbortTask {
			return sim.Fault{Status: sim.StatusBusy}
		}
		return sim.Fault{Stuck: c.Op.IsWrite() && b.count(c.Op) == 1}
	}
	old := b.write(0, 512, 1)
	b.Run(10 * ms)
	b.lun.Attention(sim.SenseReset)
	b.held(3*time.Second, old)
	b.target.Unstick()
	b.succeed(5*time.Second, old)
	equal(t, "resets", b.lun.Resets, 1)
}

// A peer's reset has turned SCST's cache on, and a slow read has taken the notice.
func TestAWriteThatOvertakesTheNoticeOfAResetWaitsForAFlush(t *testing.T) {
	b := loggedIn(t, setup{target: scst})
	b.ok(b.read(0, 512))
	b.lun.Change(func(c *sim.LUNConfig) { c.WriteCache = true })
	b.lun.Attention(sim.SensePowerOn)
	b.fault = func(c sim.Command) (f sim.Fault) {
		if c.Op.IsRead() {
			f.Reply = 100 * ms
		}
		return f
	}
	b.read(0, 512)
	b.succeed(time.Second, b.write(0, 512, 1))
	stored := make([]byte, 512)
	b.lun.PeekMedium(stored, 0)
	equal(t, "the medium", stored[0], 1)
}

func TestAReopenedDiskIsFencedThroughTheHeadThatHadItsWrite(t *testing.T) {
	b := newBed(t, setup{settings: initiator.Settings{PathPolicy: initiator.Failover, TargetName: "pair"}})
	head := b.fabric.AddTarget(sim.TargetConfig{})
	head.Map(0, b.lun)
	b.disk = b.scan(b.connect(0))[0].Disk
	b.join(head, 0)
	b.Run(time.Second)
	b.failNext(1, sim.Op.IsWrite, sim.Fault{Stuck: true})
	b.write(0, 512, 1)
	b.Run(100 * ms)
	b.disk.Close()
	b.target.Stop()
	b.Run(time.Second)
	b.disk = b.scan(b.sessions[1])[0].Disk
	b.target.Start()
	b.awaitPath(0, initiator.PathUp, 10*time.Second)
	b.Run(time.Second)
	newer := b.write(0, 512, 2)
	b.Run(time.Second)
	b.target.Unstick()
	b.ok(newer)
	equal(t, "resets through the first head", b.path(0).Fences, 1)
}

func TestAFlushThatFailsAfterAFenceConcernsNoAnsweredWrite(t *testing.T) {
	for _, sense := range []sim.Sense{sim.SenseBackendFailed, {Key: 3, ASC: 0x0c, Deferred: true}} {
		t.Run(sense.String(), func(t *testing.T) {
			b := loggedIn(t, setup{lun: cached})
			w := b.strandWrite(0)
			b.Run(time.Second)
			flush := b.flush()
			b.failNext(1, is(sim.OpSyncCache), sim.Fault{Sense: sense, Reply: 10 * ms})
			b.target.Unstick()
			b.ok(w, flush)
			b.wantMedium(0, 512, 1)
			equal(t, "lost", b.disk.Status().Lost, false)
		})
	}
}
