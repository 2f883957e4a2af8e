package initiator_test

import (
	"testing"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

func forgetful(t *testing.T, target sim.TargetConfig) *bed {
	b := loggedIn(t, setup{target: target})
	b.lun.Reservations.NoPersist = true
	b.register(nil)
	b.reserve(registrantsOnly, nil)
	return b
}

func TestARestartThatDropsTheKeysIsNoPreemption(t *testing.T) {
	for name, meanwhile := range map[string]func(*bed){
		"alone":                      func(*bed) {},
		"a peer registers first":     func(b *bed) { b.lun.Seize(uint64(theirKey), 1, 0) },
		"this host's daemon is down": func(b *bed) { b.adopt(initiator.Leftovers{}, nothing) },
	} {
		t.Run(name, func(t *testing.T) {
			onBothTargets(t, func(t *testing.T, target sim.TargetConfig) {
				b := forgetful(t, target)
				b.target.Restart()
				meanwhile(b)
				b.succeed(10*time.Second, b.write(0, 512, 1))
				b.Run(5 * time.Second)
				b.wantPorts(2)
				equal(t, "warnings", b.logged("lost its keys in a restart"), 1)
			})
		})
	}
}

// fenceUnheard has a peer reserve the LUN just before a REGISTER whose answer is lost.
func (b *bed) fenceUnheard() {
	b.fault = addsPort(0, func() sim.Fault { b.seize(); return sim.Fault{Drop: true} })
	b.within(5*time.Second, "the port is registered", func() bool { return b.lun.Reservations.Count(uint64(ourKey)) == 1 })
}

func TestAFenceAfterSuchARestartStands(t *testing.T) {
	for name, arrange := range map[string]func(*bed){
		"before this host is back": (*bed).seize,
		"just before its REGISTER": func(b *bed) { b.fault = addsPort(0, func() sim.Fault { b.seize(); return sim.Fault{} }) },
		"and a kill":               func(b *bed) { b.fenceUnheard(); b.adopt(initiator.Leftovers{}, nothing) },
		"and a reboot":             func(b *bed) { b.fenceUnheard(); b.takeOver(initiator.Leftovers{}, nothing) },
	} {
		t.Run(name, func(t *testing.T) {
			b := forgetful(t, sim.TargetConfig{})
			b.target.Restart()
			arrange(b)
			b.fail(10*time.Second, b.write(0, 512, 1), initiator.ErrPreempted)
			b.Run(5 * time.Second)
			b.wantPorts(0)
			equal(t, "writes", b.lun.Writes, 0)
		})
	}
}

func TestAKillDuringTheFirstRegisterIsNoPreemption(t *testing.T) {
	b := loggedIn(t, setup{})
	b.lun.Seize(uint64(theirKey), 1, 0)
	b.disk.Register(ourKey, func(initiator.Reservations, error) {})
	b.adopt(initiator.Leftovers{}, nothing)
	b.succeed(5*time.Second, b.write(0, 512, 1))
	b.wantPorts(1)
}

// The key on the LUN is one that the killed daemon added just after a preemption.
func TestAKeyLeftByAKillLetsNoNewPathInWhileTheOthersAreDown(t *testing.T) {
	b := newBed(t, setup{target: sim.TargetConfig{Ports: 3}})
	b.disk = b.scan(b.connect(0))[0].Disk
	b.register(nil)
	b.fault = addsPort(1, func() sim.Fault { b.seize(); return sim.Fault{Drop: true} })
	b.connect(1)
	b.Run(200 * ms)
	b.adopt(initiator.Leftovers{}, func() {
		b.port(0).SetWire(sim.Unplugged)
		b.port(1).SetWire(sim.Unplugged)
	})
	b.held(time.Minute, b.write(0, 4*kib, 1))
	b.wantPorts(1)
}

func TestAReservationWhosePathIsGoneCanBeMovedAndReleased(t *testing.T) {
	onBothTargets(t, func(t *testing.T, target sim.TargetConfig) {
		for _, kind := range []initiator.ReservationType{initiator.WriteExclusive, registrantsOnly} {
			target.Ports = 3
			b := registered(t, setup{target: target})
			b.reserve(kind, nil)
			b.lun.Seize(uint64(theirKey), 1, 0)
			b.port(0).SetWire(sim.Unplugged)
			b.port(0).Cut()
			if kind == initiator.WriteExclusive {
				w := b.write(0, 512, 1)
				b.held(10*time.Second, w)
				b.reserve(kind, nil)
				b.succeed(time.Second, w)
			}
			equal(t, "type after the release", b.ask(nil, b.disk.Release).Type, 0)
			b.port(0).SetWire(sim.Open)
			b.Run(5 * time.Second)
			b.wantPorts(3)
			equal(t, "the peer's ports", b.lun.Reservations.Count(uint64(theirKey)), 1)
			b.ok(b.write(0, 512, 2))
		}
	})
}

func TestARestartThatKeepsTheKeysHidesNoPreemption(t *testing.T) {
	b := registered(t, setup{target: twoPorts})
	b.unplug(0)
	b.unplug(1)
	w := b.write(0, 512, 1)
	b.target.Restart()
	b.lun.Seize(uint64(theirKey), uint64(ourKey), 0)
	b.port(0).SetWire(sim.Open)
	b.fail(10*time.Second, w, initiator.ErrPreempted)
}

func TestAPreemptionIsStoredThoughARegisterWaits(t *testing.T) {
	b := registered(t, setup{})
	b.lun.Seize(uint64(theirKey), uint64(ourKey), 0)
	b.awaitPreempted()
	b.disk.RegisterUnlessPreempted(ourKey, func(initiator.Reservations, error) {})
	b.adopt(initiator.Leftovers{}, nothing)
	b.fail(10*time.Second, b.write(0, 512, 1), initiator.ErrPreempted)
}

// The record says at once that the key is being restored, and the list of ports is stored later.
func TestAKillDoesNotStopAKeyFromBeingRestored(t *testing.T) {
	b := forgetful(t, sim.TargetConfig{})
	stored := b.in.Registrations()
	b.port(0).Latency = ms
	b.target.Restart()
	b.within(10*time.Second, "the loss is noticed", func() bool { return b.logged("lost its keys") == 1 })
	b.unplug(0)
	b.adopt(initiator.Leftovers{}, func() { b.options.Registrations = stored; b.port(0).SetWire(sim.Open) })
	b.succeed(10*time.Second, b.write(0, 512, 1))
}

func TestAKillJustAfterTheFirstRegisterIsNoPreemptionUnderAPeersReservation(t *testing.T) {
	b := loggedIn(t, setup{})
	b.lun.Seize(uint64(theirKey), 1, byte(registrantsOnly))
	b.fault = addsPort(0, func() sim.Fault { return sim.Fault{Drop: true} })
	b.disk.Register(ourKey, func(initiator.Reservations, error) {})
	b.Run(time.Second)
	b.wantPorts(1)
	b.adopt(initiator.Leftovers{}, nothing)
	b.succeed(5*time.Second, b.write(0, 512, 1))
}
