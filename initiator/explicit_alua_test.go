package initiator_test

import (
	"testing"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

func activeStandby(t *testing.T, explicit bool) *bed {
	b := newBed(t, setup{target: sim.TargetConfig{Ports: 2, ALUA: true, ExplicitALUA: explicit}})
	b.port(1).SetAccess(sim.Standby)
	return b
}

func (b *bed) unplug(port int) {
	b.port(port).SetWire(sim.Unplugged)
	b.port(port).Cut()
}

func TestStandbyPortIsMadeActiveOnlyForIOThatHasNoOtherWay(t *testing.T) {
	b := activeStandby(t, true)
	b.login()
	b.ok(b.write(0, 512, 1))
	b.Run(time.Minute)
	b.unplug(0)
	b.Run(time.Minute)
	equal(t, "changes while idle", b.count(sim.OpSetGroups), 0)
	b.succeed(3*time.Second, b.write(0, 512, 2))
	b.port(0).SetWire(sim.Open)
	b.Run(time.Minute)
	b.wantRead(0, 512, 2)
	equal(t, "the first port, which has come back", b.path(0).Access, initiator.AccessStandby)
}

func TestImplicitALUAIsLeftToTheTarget(t *testing.T) {
	b := activeStandby(t, false)
	b.login()
	b.unplug(0)
	b.held(time.Minute, b.write(0, 512, 1))
	equal(t, "changes", b.count(sim.OpSetGroups), 0)
}

func TestColdStartMakesAStandbyPortActive(t *testing.T) {
	b := activeStandby(t, true)
	b.port(0).SetWire(sim.Unplugged)
	s, disks := b.in.Connect(b.target.Spec(1), b.settings), -1
	s.AwaitLogin(func(error) { disks = len(b.in.Disks()) })
	b.Run(10 * time.Second)
	equal(t, "disks when the login ends", disks, 1)
}

func TestColdStartWaitsForTheActivePort(t *testing.T) {
	b := activeStandby(t, true)
	b.connect(1)
	b.Run(2 * time.Second)
	b.connect(0)
	b.Run(time.Minute)
	equal(t, "disks", len(b.in.Disks()), 1)
	equal(t, "changes", b.count(sim.OpSetGroups), 0)
}

func TestALUNThatAnotherHostHasMovedIsNotPulledBack(t *testing.T) {
	b := activeStandby(t, true)
	b.login()
	b.unplug(1)
	b.port(1).SetAccess(sim.Optimized)
	b.port(0).SetAccess(sim.Standby)
	w := b.write(0, 512, 1)
	b.held(5*time.Minute, w)
	equal(t, "changes", b.count(sim.OpSetGroups), 0)
	mentions(t, b.disk.Status().Reason, "srpd rescan")
	b.path(0).Session.Rescan(true)
	b.succeed(3*time.Second, w)
}

func TestADiskWhoseHoldIsOverIsMadeActiveWhenItIsWanted(t *testing.T) {
	b := activeStandby(t, true)
	b.login()
	b.unplug(0)
	b.Run(initiator.DefaultHold + time.Minute)
	b.fail(0, b.write(0, 512, 1), initiator.ErrHoldOver)
	b.Run(3 * time.Second)
	b.ok(b.write(0, 512, 1))
}

func TestAnIdleHostMakesAPortActiveToFenceItsPeer(t *testing.T) {
	b := activeStandby(t, true)
	b.login()
	b.register(nil)
	b.lun.Seize(uint64(theirKey), 1, byte(registrantsOnly))
	b.unplug(0)
	b.ask(nil, func(done initiator.ReservationDone) { b.disk.Preempt(theirKey, registrantsOnly, done) })
}
