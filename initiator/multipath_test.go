package initiator_test

import (
	"testing"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

var (
	twoPorts = sim.TargetConfig{Ports: 2}
	withALUA = sim.TargetConfig{Ports: 2, ALUA: true}
	failover = initiator.Settings{PathPolicy: initiator.Failover}
)

// carriers runs a burst of reads and says which ports carried some.
func (b *bed) carriers() (used [2]bool) {
	b.t.Helper()
	b.succeed(3*time.Second, b.read(0, 512), b.read(0, 512)) // An idle path first gives its name again.
	b.Run(ms)
	b.seen = nil
	b.failNext(32, sim.Op.IsRead, sim.Fault{Backend: ms})
	var all []*io
	for range 32 {
		all = append(all, b.read(0, 512))
	}
	b.succeed(3*time.Second, all...)
	for _, c := range b.sent(sim.Op.IsRead) {
		used[c.Port.Index()] = used[c.Port.Index()] || c.Refusal == sim.Sense{}
	}
	return used
}

var first, second, both = [2]bool{true, false}, [2]bool{false, true}, [2]bool{true, true}

func TestPathsToOneLUNShareADisk(t *testing.T) {
	b := loggedIn(t, setup{target: twoPorts})
	equal(t, "disks", len(b.in.Disks()), 1)
	equal(t, "least busy", b.carriers(), both)
	equal(t, "failover only", loggedIn(t, setup{target: twoPorts, settings: failover}).carriers(), first)
}

func TestTwoTargetsWithOneLUNUnderDifferentNumbers(t *testing.T) {
	b := loggedIn(t, setup{settings: initiator.Settings{TargetName: "pair"}})
	other := b.fabric.AddTarget(sim.TargetConfig{})
	other.Map(9, b.lun)
	equal(t, "disk", b.scan(b.in.Connect(other.Spec(0), b.settings))[0].Disk, b.disk)
	b.target.Stop()
	b.ok(b.write(0, 512, 1))
}

func TestPathsThatDisagreeAreNotMerged(t *testing.T) {
	for words, config := range map[string]sim.LUNConfig{
		"smaller": {Serial: "1", SizeBytes: 2 * mib},
		"larger":  {Serial: "1", SizeBytes: 8 * mib},
	} {
		t.Run(words, func(t *testing.T) {
			b := loggedIn(t, setup{lun: sim.LUNConfig{Serial: "1"}, settings: initiator.Settings{TargetName: "pair"}})
			other := b.fabric.AddTarget(sim.TargetConfig{})
			stranger := other.AddLUN(0, config)
			s := b.in.Connect(other.Spec(0), b.settings)
			b.Run(time.Minute)
			if p := b.scan(s)[0]; p.State != initiator.PathRefused || p.Reason == "" {
				t.Fatalf("%+v", p)
			}
			b.carriers()
			untouched(t, stranger)
			equal(t, "size", b.disk.Info().SizeBytes, 4*mib)
		})
	}
}

func TestGrowthKeepsEveryPath(t *testing.T) {
	b := loggedIn(t, setup{target: twoPorts})
	b.lun.Change(func(c *sim.LUNConfig) { c.SizeBytes *= 2 })
	b.within(12*time.Second, "the disk grows", func() bool { return b.disk.Info().SizeBytes == 8*mib })
	b.Run(6 * time.Second)
	equal(t, "carriers", b.carriers(), both)
}

func TestSilentPathStallsIOBriefly(t *testing.T) {
	for _, wire := range []sim.Wire{sim.Silent, sim.OneWay, sim.Unplugged} {
		for port := range 2 {
			b := loggedIn(t, setup{target: twoPorts, lun: cached})
			b.ok(b.write(mib, 4*kib, 1))
			b.port(port).SetWire(wire)
			var all []*io
			for i := range int64(300) {
				all = append(all, b.write(i*512, 512, 2))
			}
			b.succeed(2500*ms, all...)
			for range 60 { // Attempts to reconnect hold nothing up.
				b.Run(time.Second)
				b.succeed(10*ms, b.write(0, 512, 3))
			}
			b.port(port).SetWire(sim.Open)
			b.Run(10 * time.Second)
			equal(t, "carriers", b.carriers(), both)
		}
	}
}

func TestSlowDiskCausesNoFailover(t *testing.T) {
	b := loggedIn(t, setup{target: twoPorts, settings: failover})
	b.failNext(1, sim.Op.IsWrite, sim.Fault{Backend: 20 * time.Second})
	b.succeed(21*time.Second, b.write(0, 512, 1))
	equal(t, "writes", len(b.sent(sim.Op.IsWrite)), 1)
	equal(t, "port", b.sent(sim.Op.IsWrite)[0].Port, b.port(0))
}

func TestFailoverIsFenced(t *testing.T) {
	b := loggedIn(t, setup{target: twoPorts, settings: failover})
	b.failNext(1, sim.Op.IsWrite, sim.Fault{Stuck: true})
	old := b.write(0, 512, 1)
	b.Run(10 * ms)
	b.port(0).SetWire(sim.Silent)
	b.held(time.Minute, old)
	equal(t, "writes", b.lun.Writes, 0)
	b.target.Unstick()
	b.succeed(2*time.Second, old)
}

// The old path has not yet been found dead, so nothing but the new login hints at the restart.
func TestNewLoginAfterAnUnnoticedRestartReplays(t *testing.T) {
	b := loggedIn(t, setup{target: twoPorts, lun: cached, settings: failover})
	b.sessions[0].SetEnabled(false)
	b.Run(time.Second)
	b.ok(b.write(0, 512, 1))
	b.target.PowerOff()
	b.target.Start()
	b.sessions[0].SetEnabled(true)
	b.awaitPath(0, initiator.PathUp, 500*ms)
	r := b.read(0, 512)
	b.succeed(5*time.Second, r, b.flush())
	b.wantFill("read", r.data, 1)
	b.wantMedium(0, 512, 1)
}

func TestWithEveryPathDownTheFirstToReturnServes(t *testing.T) {
	for port := range 2 {
		b := loggedIn(t, setup{target: twoPorts})
		b.port(0).SetWire(sim.Unplugged)
		b.port(1).SetWire(sim.Unplugged)
		w := b.write(0, 512, 1)
		b.held(time.Minute, w)
		b.port(port).SetWire(sim.Open)
		b.succeed(2*time.Second, w)
	}
}

func TestTakeoverNeedsOnlyOnePath(t *testing.T) {
	b := loggedIn(t, setup{target: twoPorts})
	b.takeOver(initiator.Leftovers{}, func() { b.port(0).SetWire(sim.Silent) })
	b.ok(b.write(0, 512, 1))
}

func TestPathsComeAndGoUnderLoadWithoutAFence(t *testing.T) {
	b := loggedIn(t, setup{target: twoPorts, lun: cached})
	b.failNext(always, sim.Op.IsWrite, sim.Fault{Backend: 50 * ms})
	underLoad := func(change func()) {
		all := []*io{b.write(0, 512, 1), b.write(512, 512, 1), b.write(1024, 512, 1)}
		b.Run(10 * ms)
		change()
		b.ok(all...)
		b.Run(time.Second)
	}
	underLoad(func() { b.sessions[0].SetEnabled(false) })
	equal(t, "state", b.sessions[0].Status().State, initiator.SessionDisabled)
	equal(t, "channels", b.port(0).Channels(), 0)
	equal(t, "carriers", b.carriers(), second)
	underLoad(func() { b.sessions[0].SetEnabled(true) })
	equal(t, "carriers", b.carriers(), both)
	closed := false
	underLoad(func() { b.sessions[1].Close(func() { closed = true }) })
	equal(t, "closed", closed && len(b.disk.Status().Paths) == 1, true)
	underLoad(func() { b.connect(1) })
	equal(t, "carriers", b.carriers(), both)
	equal(t, "resets", b.lun.Resets, 0)
}

func TestFailbackIsDampedForAPathThatFlaps(t *testing.T) {
	b := loggedIn(t, setup{target: twoPorts, settings: failover})
	flap := func() {
		b.port(0).Cut()
		b.Run(10 * ms)
		b.within(5*time.Second, "it logs in", func() bool { return b.sessions[0].Status().Scanned })
	}
	for range 6 {
		flap()
	}
	equal(t, "while it flaps", b.carriers(), second)
	b.Run(5 * time.Minute)
	equal(t, "once it is steady", b.carriers(), first)

	for range 6 {
		flap()
	}
	b.port(1).SetWire(sim.Unplugged)
	b.port(1).Cut()
	equal(t, "when it is all there is", b.carriers(), first)
}

func TestIOFollowsALUA(t *testing.T) {
	b := loggedIn(t, setup{target: withALUA})
	for _, step := range []struct {
		states [2]sim.Access
		shown  initiator.Access
		want   [2]bool
	}{
		{[2]sim.Access{sim.NonOptimized, sim.Optimized}, initiator.AccessNonOptimized, second},
		{[2]sim.Access{sim.Optimized, sim.NonOptimized}, initiator.AccessOptimized, first},
		{[2]sim.Access{sim.Standby, sim.NonOptimized}, initiator.AccessStandby, second},
		{[2]sim.Access{sim.NonOptimized, sim.Unavailable}, initiator.AccessNonOptimized, first},
		{[2]sim.Access{sim.Unavailable, sim.Optimized}, initiator.AccessUnavailable, second},
		{[2]sim.Access{sim.Optimized, sim.Optimized}, initiator.AccessOptimized, both},
	} {
		b.port(0).SetAccess(step.states[0])
		b.port(1).SetAccess(step.states[1])
		b.carriers() // These meet the unit attention.
		b.Run(100 * ms)
		equal(t, "carriers", b.carriers(), step.want)
		equal(t, "access", b.path(0).Access, step.shown)
	}
}

func TestIOWaitsThroughAnALUATransition(t *testing.T) {
	b := loggedIn(t, setup{target: withALUA})
	b.port(0).SetAccess(sim.Transitioning)
	b.port(1).SetAccess(sim.Standby)
	w := b.write(0, 512, 1)
	b.held(time.Minute, w)
	b.port(0).SetAccess(sim.Standby)
	b.port(1).SetAccess(sim.Optimized)
	b.succeed(2*time.Second, w)
}

func TestStandbyPathJoinsItsDiskAtLogin(t *testing.T) {
	b := newBed(t, setup{target: withALUA})
	b.port(1).SetAccess(sim.Standby)
	b.login()
	if p := b.path(1); p.Disk != b.disk || p.State != initiator.PathNotReady || p.Access != initiator.AccessStandby {
		t.Fatalf("%+v", p)
	}
}

func TestMalformedPortGroupsLeaveThePathsUsable(t *testing.T) {
	for name, f := range map[string]sim.Fault{
		"empty":         {Data: func([]byte) []byte { return nil }},
		"cut short":     {Data: func(b []byte) []byte { return b[:9] }},
		"unknown state": {Data: func(b []byte) []byte { b[4], b[16] = 7, 7; return b }},
		"refused":       {Sense: sim.SenseBadOpcode},
		"failing":       {Sense: sim.SenseHardwareError},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t, setup{target: withALUA})
			b.failNext(always, is(sim.OpReportGroups), f)
			b.login()
			equal(t, "carriers", b.carriers(), both)
		})
	}
}

func TestStrangerOnOnePathDoesNotDescribeTheDisk(t *testing.T) {
	b := loggedIn(t, setup{})
	other := b.fabric.AddTarget(sim.TargetConfig{})
	other.Map(0, b.lun)
	b.scan(b.in.Connect(other.Spec(0), b.settings))
	other.Map(0, b.fabric.NewLUN(sim.LUNConfig{SizeBytes: mib, ReadOnly: true}))
	other.Restart()
	b.Run(2 * time.Second)
	other.Intercept = func(sim.Command) sim.Fault { return sim.Fault{Reply: time.Second} }
	other.Restart()
	b.Run(6 * time.Second)
	b.ok(b.write(0, 512, 1))
}

func TestReopenedDiskWaitsForTheWritesOfTheClosedOne(t *testing.T) {
	b := loggedIn(t, setup{target: twoPorts, settings: failover})
	b.port(0).SetWire(sim.Silent)
	b.read(0, 512) // It will take the reset's unit attention, which would else stop the write.
	b.write(0, 512, 1)
	b.Run(ms)
	b.disk.Close()
	b.sessions[1].Rescan(true)
	b.disk = b.scan(b.sessions[1])[0].Disk
	w := b.write(0, 512, 2)
	b.Run(500 * ms)
	b.port(0).SetWire(sim.Open)
	b.succeed(5*time.Second, w)
	b.Run(time.Second)
	b.wantMedium(0, 512, 2)
}
