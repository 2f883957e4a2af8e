package initiator_test

import (
	"testing"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

// cutOff leaves 4 KiB of ones unflushed, and has something happen while the host cannot see the target.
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

func TestPassiveHostNeverOverwritesItsPeer(t *testing.T) {
	b := loggedIn(t, setup{lun: cached})
	b.cutOff(time.Minute, b.peerWrites)
	b.wantRead(0, 4*kib, 1) // Its own bytes, for as long as it may yet replay them.
	if st := b.disk.Status(); st.MissingBytes != 4*kib || !st.AtRisk || st.Lost {
		t.Fatalf("%+v", st)
	}
	b.disk.Flush(func(error) {})
	b.takeOver(b.disk.Leftovers(), func() {})
	b.Run(initiator.DefaultHold)
	b.wantRead(0, 4*kib, 9)
	b.fail(time.Second, b.flush(), initiator.ErrLost)
	equal(t, "writes", b.lun.Writes, 1)
}

func TestMissingWritesAreALossWhereTheyMayNotBeReplayed(t *testing.T) {
	for reason, prepare := range map[string]func(*bed){
		"nothing here has the device open": func(b *bed) { b.inUse = false },
		"another host is registered":       func(b *bed) { b.lun.Keys = []uint64{7} },
		"read-only":                        func(b *bed) { b.sessions[0].Configure(initiator.Settings{ReadOnly: true}) },
		"the settings allow no replay":     func(b *bed) { b.sessions[0].Configure(initiator.Settings{Sharing: initiator.SharingShared}) },
		"the hold time has passed":         func(b *bed) { b.sessions[0].Configure(initiator.Settings{Hold: 900 * ms}) },
	} {
		t.Run(reason, func(t *testing.T) {
			b := loggedIn(t, setup{lun: cached})
			b.ok(b.write(0, 4*kib, 1))
			b.Run(950 * ms)
			prepare(b)
			b.target.Restart()
			b.peerWrites()
			b.Run(time.Second)
			mentions(t, b.disk.Status().Loss.Reason, reason)
			b.fail(time.Second, b.flush(), initiator.ErrLost)
			b.wantRead(0, 4*kib, 9)
		})
	}
}

func TestQuestionForKeysIsAskedAgainAfterAFault(t *testing.T) {
	b := loggedIn(t, setup{lun: cached})
	b.ok(b.write(mib, 512, 1)) // It reads back equal, and so is still kept at the second fault.
	b.lun.Keys = []uint64{7}
	b.failNext(1, is(sim.OpReserveIn), sim.Fault{Drop: true})
	b.cutOff(time.Second, b.peerWrites)
	b.port(0).Cut()
	b.Run(time.Second)
	b.wantRead(0, 4*kib, 9)
}

func TestMissingWritesAreReplayedBeforeTheNextWriteOrFlush(t *testing.T) {
	for _, op := range []initiator.Op{initiator.OpWrite, initiator.OpFlush} {
		b := loggedIn(t, setup{lun: cached})
		b.cutOff(time.Minute, b.target.Restart)
		equal(t, "the block, while the host is idle", firstByte(b.lun, 0), 0)
		b.ok(b.do(op, mib, 512))
		equal(t, "the block", firstByte(b.lun, 0), 1)
		equal(t, "lines", b.logged("replaying 4096"), 1)
	}
}

func TestWritesThatReadBackEqualAreOnlyFlushed(t *testing.T) {
	b := loggedIn(t, setup{lun: cached})
	b.cutOff(time.Minute, func() {})
	b.wantMedium(0, 4*kib, 1)
	equal(t, "writes", b.lun.Writes, 1)
}

func TestPassiveHostWritesNothingForAFailedFlush(t *testing.T) {
	b := loggedIn(t, setup{lun: cached})
	b.cutOff(time.Minute, b.lun.FailWriteBack)
	equal(t, "writes", b.lun.Writes, 1)
	b.ok(b.flush())
	b.wantMedium(0, 4*kib, 1)
}

func TestIdleHostWritesNothingWhenItsFlushMeetsAPeersReset(t *testing.T) {
	b := loggedIn(t, setup{lun: cached})
	b.ok(b.write(0, 4*kib, 1))
	b.lun.Attention(sim.SenseReset)
	b.Run(15 * time.Second)
	equal(t, "writes", b.lun.Writes, 1)
	b.wantMedium(0, 4*kib, 1)
}

func TestNothingIsReadBackWhileOnePathStaysUp(t *testing.T) {
	b := loggedIn(t, setup{target: twoPorts, lun: cached})
	b.prove()
	b.ok(b.write(0, 4*kib, 1))
	b.port(0).Disconnect()
	b.Run(500 * ms)
	b.port(1).Disconnect()
	b.ok(b.flush())
	equal(t, "reads and writes", len(b.sent(sim.Op.IsRead))+len(b.sent(sim.Op.IsWrite)), 1)
}

func TestExclusiveHostReplaysAtOnce(t *testing.T) {
	for _, settings := range []initiator.Settings{{Sharing: initiator.SharingExclusive}, {ReplayAtOnce: true}} {
		b := loggedIn(t, setup{lun: cached, settings: settings})
		b.inUse = false
		b.cutOff(time.Minute, b.target.Restart)
		b.wantMedium(0, 4*kib, 1)
		equal(t, "lines", b.logged("replaying 4096"), 1)
	}
}

func TestEvenAnExclusiveHostReplaysNothingOldOrReadOnly(t *testing.T) {
	for name, change := range map[string]func(*initiator.Settings, *initiator.KeptWrite){
		"old":       func(_ *initiator.Settings, w *initiator.KeptWrite) { w.Age = time.Hour },
		"read-only": func(s *initiator.Settings, _ *initiator.KeptWrite) { s.ReadOnly = true },
	} {
		t.Run(name, func(t *testing.T) {
			b := loggedIn(t, setup{lun: cached, settings: initiator.Settings{Sharing: initiator.SharingExclusive}})
			b.ok(b.write(0, 4*kib, 1))
			left := b.disk.Leftovers()
			change(&b.settings, &left.Writes[0])
			b.takeOver(left, b.peerWrites)
			b.fail(time.Second, b.flush(), initiator.ErrLost)
			b.wantRead(0, 4*kib, 9)
		})
	}
}

func TestSharedLUNHasNothingToReplay(t *testing.T) {
	b := loggedIn(t, setup{lun: cached, settings: initiator.Settings{Sharing: initiator.SharingShared}})
	b.cutOff(time.Minute, func() { b.wantMedium(0, 4*kib, 1); b.peerWrites() })
	b.ok(b.flush())
	b.wantRead(0, 4*kib, 9)
}

func TestMissingWritesStarveNoLargeRead(t *testing.T) {
	b := loggedIn(t, setup{lun: cached, options: initiator.Options{DiskBytes: 2 * mib}})
	b.cutOff(time.Second, b.target.Restart)
	b.succeed(2*time.Second, b.read(0, 2*mib))
}

func TestSaferSettingsHoldWhateverTheOrderOfLogins(t *testing.T) {
	settings := []initiator.Settings{
		{Sharing: initiator.SharingExclusive, Hold: time.Hour},
		{Sharing: initiator.SharingShared, Fence: initiator.FenceNone, ReadOnly: true},
	}
	want := initiator.Policy{
		Hold: time.Hour, ReplayWithin: initiator.DefaultHold, CommandTimeout: initiator.DefaultCommandTimeout,
		Sharing: initiator.SharingShared, Cache: initiator.CacheFUA, Fence: initiator.FenceNone, ReadOnly: true,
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
		mentions(t, b.disk.Status().Conflicts, "sharing = shared", "fence = none", "read_only = true")
		equal(t, "lines", b.logged("disagree"), 1)
	}
}

func TestCleanRestartResetsNothing(t *testing.T) {
	b := loggedIn(t, setup{lun: cached})
	b.ok(b.write(0, 512, 1))
	b.takeOver(b.disk.Leftovers(), func() {})
	b.ok(b.write(0, 512, 2))
	equal(t, "resets", b.lun.Resets, 0)
}

func TestDiskThatBecameReadOnlyWithAWriteStuckIsStillFenced(t *testing.T) {
	b := loggedIn(t, setup{})
	b.failNext(1, sim.Op.IsWrite, sim.Fault{Stuck: true})
	b.write(0, 512, 1)
	b.Run(10 * ms)
	b.settings.ReadOnly = true
	b.sessions[0].Configure(b.settings)
	b.takeOver(b.disk.Leftovers(), func() {})
	b.ok(b.read(0, 512))
	equal(t, "resets by a read-only host", b.lun.Resets, 0)
	b.takeOver(b.disk.Leftovers(), func() { b.settings.ReadOnly = false })
	b.Run(time.Second)
	w := b.write(0, 512, 2)
	b.held(10*time.Second, w)
	b.target.Unstick()
	b.ok(w)
	b.wantMedium(0, 512, 2)
}

var scst = sim.TargetConfig{Kind: sim.SCST}

func TestResetThatTurnsTheCacheOnIsNoticed(t *testing.T) {
	b := loggedIn(t, setup{target: scst})
	b.takeOver(initiator.Leftovers{}, func() {})
	b.ok(b.write(0, 512, 1))
	equal(t, "cache", b.disk.Info().WriteCache, true)
	b.target.Restart()
	b.ok(b.flush())
	b.wantMedium(0, 512, 1)
}

// peerResets has another host fence LUN 0 through port 1.
func (b *bed) peerResets() {
	peer := initiator.New(b.Clock, b.fabric, initiator.Options{})
	s := peer.Connect(b.target.Spec(1), initiator.Settings{})
	b.scan(s)[0].Disk.Fence()
	b.within(time.Second, "the peer has reset the LUN", func() bool { return s.Status().Paths[0].Fences > 0 })
	peer.Close(func() {})
}

func TestCommandsThatAPeersResetDropsAreResentSoon(t *testing.T) {
	for _, op := range []initiator.Op{initiator.OpRead, initiator.OpWrite} {
		b := newBed(t, setup{target: sim.TargetConfig{Kind: sim.SCST, Ports: 2}})
		b.disk = b.scan(b.connect(0))[0].Disk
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
	b.failNext(1, sim.Op.IsWrite, sim.Fault{Stuck: true})
	old := b.write(0, 512, 1)
	b.Run(10 * ms)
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
	b.failNext(1, sim.Op.IsWrite, sim.Fault{Stuck: true})
	old := b.write(0, 512, 1)
	b.Run(10 * ms)
	b.port(0).Latency = ms
	b.port(0).Cut()
	b.within(time.Second, "the reset is sent", func() bool { return b.logged("resetting") > 0 })
	stranger := b.target.AddLUN(0, sim.LUNConfig{SizeBytes: mib})
	b.Run(time.Second)
	equal(t, "the stranger's resets", stranger.Resets, 1)
	b.target.Map(0, b.lun)
	b.held(20*time.Second, old)
	b.target.Unstick()
	b.succeed(2*time.Second, old)
}
