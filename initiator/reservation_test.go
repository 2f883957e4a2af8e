package initiator_test

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

const (
	ourKey   initiator.Key = 0xa1
	theirKey initiator.Key = 0xb2

	registrantsOnly = initiator.WriteExclusiveRegistrantsOnly
)

type outcome struct {
	ended bool
	seen  initiator.Reservations
	err   error
}

func (o *outcome) hear(seen initiator.Reservations, err error) { *o = outcome{true, seen, err} }

func (b *bed) ask(want error, call func(initiator.ReservationDone)) initiator.Reservations {
	b.t.Helper()
	var o outcome
	call(o.hear)
	b.within(2*time.Minute, "the call ends", func() bool { return o.ended })
	if !errors.Is(o.err, want) {
		b.t.Fatalf("got error %v, want %v", o.err, want)
	}
	return o.seen
}

func (b *bed) register(want error) {
	b.t.Helper()
	b.ask(want, func(done initiator.ReservationDone) { b.disk.Register(ourKey, done) })
}

func (b *bed) reserve(t initiator.ReservationType, want error) {
	b.t.Helper()
	b.ask(want, func(done initiator.ReservationDone) { b.disk.Reserve(t, done) })
}

func registered(t *testing.T, s setup) *bed {
	b := loggedIn(t, s)
	b.register(nil)
	b.seen = nil
	return b
}

func (b *bed) seize() { b.lun.Seize(uint64(theirKey), uint64(ourKey), byte(registrantsOnly)) }

func (b *bed) wantPorts(n int) {
	b.t.Helper()
	equal(b.t, "registered ports", b.lun.Reservations.Count(uint64(ourKey)), n)
}

func (b *bed) awaitPreempted() {
	b.t.Helper()
	b.within(10*time.Second, "the disk is preempted", func() bool { return b.disk.Status().Reservation.State == initiator.KeyPreempted })
}

func onBothTargets(t *testing.T, test func(*testing.T, sim.TargetConfig)) {
	for name, kind := range map[string]sim.Kind{"LIO": sim.LIO, "SCST": sim.SCST} {
		t.Run(name, func(t *testing.T) { test(t, sim.TargetConfig{Kind: kind, Ports: 2}) })
	}
}

// addsPort matches the REGISTER that registers a port: the second PERSISTENT RESERVE OUT that it gets.
func addsPort(port int, then func() sim.Fault) func(sim.Command) sim.Fault {
	seen := 0
	return func(c sim.Command) sim.Fault {
		if c.Op == sim.OpReserveOut && c.Port.Index() == port && c.Refusal == (sim.Sense{}) {
			if seen++; seen == 2 {
				return then()
			}
		}
		return sim.Fault{}
	}
}

func TestADiskWithNoKeyAsksNothingAboutReservations(t *testing.T) {
	b := loggedIn(t, setup{lun: cached})
	b.ok(b.write(0, 4*kib, 1))
	b.port(0).Cut()
	b.Run(time.Minute)
	b.ok(b.flush())
	equal(t, "commands", b.count(sim.OpReserveIn)+b.count(sim.OpReserveOut), 0)
}

func TestEachTypeIsTakenAndReleased(t *testing.T) {
	onBothTargets(t, func(t *testing.T, target sim.TargetConfig) {
		b := registered(t, setup{target: target, lun: cached})
		b.wantPorts(2)
		for _, kind := range []initiator.ReservationType{1, 3, 5, 6, 7, 8} {
			b.reserve(kind, nil)
			b.reserve(kind, nil)
			b.reserve(map[bool]initiator.ReservationType{true: 5, false: 1}[kind == 1], initiator.ErrConflict)
			b.ok(b.write(0, 4*kib, 1), b.write(4*kib, 4*kib, 2), b.write(8*kib, 4*kib, 3), b.flush())
			equal(t, "type", b.ask(nil, b.disk.ReadReservations).Type, kind)
			equal(t, "type after the release", b.ask(nil, b.disk.Release).Type, 0)
		}
		b.ask(nil, b.disk.Unregister)
		b.wantPorts(0)
		b.reserve(registrantsOnly, initiator.ErrNoKey)
		b.register(nil)
		b.ask(nil, b.disk.Clear)
		b.wantPorts(0)
		b.ok(b.write(0, 4*kib, 4))
	})
}

func TestRefusedCallsChangeNothing(t *testing.T) {
	b := loggedIn(t, setup{lun: sim.LUNConfig{Unsupported: []sim.Op{sim.OpReserveIn, sim.OpReserveOut}}})
	b.register(initiator.ErrNoReservations)
	b.ask(initiator.ErrBadRequest, func(done initiator.ReservationDone) { b.disk.Register(0, done) })
	b.reserve(2, initiator.ErrBadRequest)
	equal(t, "keys to remember", len(b.in.Registrations()), 0)
	b.ok(b.write(0, 4*kib, 1))

	b = registered(t, setup{})
	b.ask(initiator.ErrConflict, func(done initiator.ReservationDone) { b.disk.Register(theirKey, done) })
	b.ask(initiator.ErrBadRequest, func(done initiator.ReservationDone) { b.disk.Preempt(ourKey, registrantsOnly, done) })
	b.lun.Seize(uint64(theirKey), 1, byte(initiator.WriteExclusive))
	b.reserve(registrantsOnly, initiator.ErrConflict)
	b.ask(initiator.ErrConflict, b.disk.Release)
	equal(t, "PERSISTENT RESERVE OUT commands", b.count(sim.OpReserveOut), 1) // The path checks its own registration.
	b.fail(time.Second, b.write(0, 4*kib, 1), nil)
	equal(t, "kept out", b.disk.Status().Reservation.KeptOut, true)
}

func TestARegisterThatFailsLateIsTakenBack(t *testing.T) {
	b := loggedIn(t, setup{})
	b.lun.Reservations.CannotStore = true
	var o outcome
	b.disk.Register(ourKey, o.hear)
	b.within(time.Second, "the call ends", func() bool { return o.ended })
	mentions(t, fmt.Sprint(o.err), "4/44/00")
	b.ok(b.write(0, 4*kib, 1))
	b.Run(2 * time.Second)
	b.wantPorts(0)
}

func TestAPortWithAnotherKeyIsLeftAlone(t *testing.T) {
	b := registered(t, setup{})
	b.restart(func() { b.options.Registrations = nil })
	b.ask(initiator.ErrConflict, func(done initiator.ReservationDone) { b.disk.Register(theirKey, done) })
	b.wantPorts(1)
	equal(t, "keys to remember", len(b.in.Registrations()), 0)
}

func TestAHostWithNoKeyLearnsWhoKeepsItOut(t *testing.T) {
	b := loggedIn(t, setup{})
	b.seize()
	b.fail(time.Second, b.write(0, 4*kib, 1), nil)
	b.Run(time.Second)
	if r := b.disk.Status().Reservation; !r.KeptOut || r.Holder != theirKey {
		t.Fatalf("the status is %+v", r)
	}
}

func TestANewPathIsRegisteredBeforeItCarriesIO(t *testing.T) {
	onBothTargets(t, func(t *testing.T, target sim.TargetConfig) {
		b := newBed(t, setup{target: target})
		b.disk = b.scan(b.connect(0))[0].Disk
		b.register(nil)
		b.port(0).SetWire(sim.Unplugged)
		b.port(0).Cut()
		b.fault = func(c sim.Command) sim.Fault {
			if c.Op.IsWrite() {
				b.wantPorts(2)
			}
			return sim.Fault{Backend: map[bool]time.Duration{true: time.Second}[c.Op == sim.OpReserveOut]}
		}
		b.connect(1)
		b.succeed(10*time.Second, b.write(0, 4*kib, 1))
	})
}

func TestSCSTsConflictsPassWithTheOldSession(t *testing.T) {
	b := registered(t, setup{target: sim.TargetConfig{Kind: sim.SCST}, lun: cached})
	b.reserve(registrantsOnly, nil)
	b.failNext(1, sim.Op.IsWrite, sim.Fault{Stuck: true})
	w := b.write(0, 4*kib, 1)
	b.Run(10 * ms)
	b.port(0).Cut()
	b.held(10*time.Second, w)
	b.target.Unstick()
	b.succeed(5*time.Second, w)
	b.failNext(3, sim.Op.IsWrite, sim.Fault{Status: sim.StatusConflict})
	b.succeed(5*time.Second, b.write(0, 4*kib, 2))
}

func TestAnUnansweredReserveOutIsReadBack(t *testing.T) {
	b := registered(t, setup{})
	b.lun.Seize(uint64(theirKey), 1, byte(registrantsOnly))
	b.failNext(1, is(sim.OpReserveOut), sim.Fault{Drop: true})
	seen := b.ask(nil, func(done initiator.ReservationDone) { b.disk.Preempt(theirKey, registrantsOnly, done) })
	equal(t, "holder", seen.Holder, ourKey)
	sent := slices.DeleteFunc(b.sent(is(sim.OpReserveOut)), func(c sim.Command) bool { return c.CDB[1] != sim.ActionPreempt })
	equal(t, "PREEMPT commands", len(sent), 1)
}

func TestPreemptResetsAndReservesEvenForAnAbsentVictim(t *testing.T) {
	b := registered(t, setup{settings: initiator.Settings{Fence: initiator.FenceNone}})
	seen := b.ask(nil, func(done initiator.ReservationDone) { b.disk.Preempt(theirKey, registrantsOnly, done) })
	equal(t, "holder", seen.Holder, ourKey)
	equal(t, "resets", b.lun.Resets, 1)

	b.failNext(always, is(sim.OpLUNReset), sim.Fault{Status: sim.StatusBusy})
	var o outcome
	b.disk.Preempt(theirKey, registrantsOnly, o.hear)
	b.within(2*time.Minute, "the call ends", func() bool { return o.ended })
	mentions(t, fmt.Sprint(o.err), "may yet land", "refuses LUN RESET")
	b.ok(b.write(0, 4*kib, 1))
}

func TestAPreemptedHostWritesAndResetsNothing(t *testing.T) {
	onBothTargets(t, func(t *testing.T, target sim.TargetConfig) {
		target.Ports = 1
		b := registered(t, setup{
			target: target, lun: cached, settings: initiator.Settings{Sharing: initiator.SharingExclusive},
		})
		b.ok(b.write(0, 4*kib, 1))
		b.failNext(1, sim.Op.IsWrite, sim.Fault{Drop: true})
		unanswered := b.write(4*kib, 4*kib, 2)
		b.Run(10 * ms)
		b.port(0).Cut()
		b.lun.Seize(uint64(theirKey), uint64(ourKey), 0) // With no reservation, only the host can stop itself.
		b.seen = nil
		flush := b.flush()
		b.fail(time.Second, unanswered, initiator.ErrPreempted)
		b.fail(0, flush, initiator.ErrPreempted)
		b.fail(0, b.write(0, 4*kib, 3), initiator.ErrPreempted)
		b.wantRead(0, 4*kib, 1)
		equal(t, "loss", b.disk.Status().Lost, true)

		b.takeOver(initiator.Leftovers{}, func() {})
		b.Run(time.Minute)
		b.fail(0, b.write(0, 4*kib, 3), initiator.ErrPreempted)
		equal(t, "writes, resets and registrations", len(b.sent(sim.Op.Modifies))+b.lun.Resets+b.lun.Reservations.Count(uint64(ourKey)), 0)

		b.register(nil)
		b.ok(b.write(0, 4*kib, 4))
		equal(t, "resets once it is back", b.lun.Resets, 1)
	})
}

func TestKeysAreReadBeforeAFenceOnALiveConnection(t *testing.T) {
	b := registered(t, setup{target: sim.TargetConfig{Kind: sim.SCST, Ports: 2}, settings: initiator.Settings{PathPolicy: initiator.Failover}})
	b.failNext(1, sim.Op.IsWrite, sim.Fault{Drop: true})
	w := b.write(0, 4*kib, 1)
	b.Run(10 * ms)
	b.seize()
	b.port(0).SetWire(sim.Unplugged)
	b.port(0).Cut()
	b.fail(time.Second, w, initiator.ErrPreempted)
	equal(t, "resets", b.lun.Resets, 0)
}

func TestRegisteringAgainRevivesNoOldWrite(t *testing.T) {
	b := registered(t, setup{target: sim.TargetConfig{Kind: sim.SCST}})
	b.failNext(1, sim.Op.IsWrite, sim.Fault{Drop: true})
	w := b.write(0, 4*kib, 1)
	b.Run(10 * ms)
	b.seize()
	b.register(nil)
	b.fail(time.Minute, w, initiator.ErrPreempted)
}

func TestARegisterThatWaitsDoesNotUndoALaterPreemption(t *testing.T) {
	for name, delay := range map[string]func(*bed) (end func()){
		"for a path": func(b *bed) func() {
			b.port(0).SetWire(sim.Unplugged)
			b.port(0).Cut()
			return func() { b.port(0).SetWire(sim.Open) }
		},
		"for SCST's old session": func(b *bed) func() {
			b.failNext(1, sim.Op.IsWrite, sim.Fault{Stuck: true})
			b.write(0, 4*kib, 1)
			b.Run(10 * ms)
			b.port(0).Cut()
			b.Run(3 * time.Second)
			return func() { b.target.Unstick() }
		},
	} {
		t.Run(name, func(t *testing.T) {
			b := registered(t, setup{target: sim.TargetConfig{Kind: sim.SCST}})
			end := delay(b)
			b.ask(initiator.ErrPreempted, func(done initiator.ReservationDone) {
				b.disk.Register(ourKey, done)
				b.Run(5 * time.Second)
				b.seize()
				end()
			})
			b.wantPorts(0)
		})
	}
}

func TestAKeyLeftByAKillDoesNotVouchForANewPath(t *testing.T) {
	b := newBed(t, setup{target: sim.TargetConfig{Ports: 3}})
	b.disk = b.scan(b.connect(0))[0].Disk
	b.register(nil)
	b.fault = addsPort(1, func() sim.Fault { b.seize(); return sim.Fault{Drop: true} })
	b.connect(1)
	b.Run(200 * ms)
	b.takeOver(initiator.Leftovers{}, func() { b.port(1).SetWire(sim.Unplugged) })
	b.held(time.Minute, b.write(0, 4*kib, 1))
	b.wantPorts(1)
	equal(t, "resets", b.lun.Resets, 0)
}

func TestUnregisterDoesNotFreeAPreemptedHostToReset(t *testing.T) {
	b := registered(t, setup{})
	b.failNext(1, sim.Op.IsWrite, sim.Fault{Drop: true})
	b.write(0, 4*kib, 1)
	b.Run(10 * ms)
	b.seize()
	b.port(0).Cut()
	b.awaitPreempted()
	b.ask(nil, b.disk.Unregister)
	b.fail(3*time.Second, b.write(0, 4*kib, 1), nil)
	b.Run(time.Minute)
	equal(t, "resets", b.lun.Resets, 0)
}

func TestATargetWithNoFolderForKeysTakesThemWithoutAPTPL(t *testing.T) {
	b := loggedIn(t, setup{target: sim.TargetConfig{Ports: 2}})
	b.lun.Reservations.NoFolder = true
	b.register(nil)
	b.wantPorts(2)
	equal(t, "warnings", b.logged("will not outlast its restart"), 1)
	b.takeOver(b.disk.Leftovers(), func() {})
	b.Run(time.Second)
	b.ok(b.write(0, 4*kib, 1))
	b.ask(nil, b.disk.Unregister)
	b.wantPorts(0)
}

func TestANewPathDoesNotUndoAPreemption(t *testing.T) {
	for name, fault := range map[string]sim.Fault{"answered": {}, "unanswered": {Drop: true}} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t, setup{target: sim.TargetConfig{Kind: sim.SCST, Ports: 2}})
			b.disk = b.scan(b.connect(0))[0].Disk
			b.register(nil)
			b.fault = addsPort(1, func() sim.Fault { b.seize(); return fault })
			b.connect(1)
			b.Run(2 * time.Minute)
			b.awaitPreempted()
			b.wantPorts(0)
		})
	}
}

func TestAPortThatLostItsRegistrationWaitsToBeAsked(t *testing.T) {
	b := registered(t, setup{})
	b.seize()
	b.lun.Keys = []uint64{uint64(ourKey)} // As if another port had been registered just after, by a daemon that then died.
	w := b.write(0, 4*kib, 1)
	b.held(time.Minute, w)
	b.wantPorts(0)
	mentions(t, b.path(0).Reason, "srpd reservation register")
	b.register(initiator.ErrPreempted)
	b.fail(0, w, initiator.ErrPreempted)
	b.register(nil)
	b.wantPorts(1)
	b.ok(b.write(0, 4*kib, 2))
}

func TestAPortStaysAskedWhenItsConnectionIsCut(t *testing.T) {
	b := registered(t, setup{})
	b.seize()
	b.lun.Keys = []uint64{uint64(ourKey)}
	b.held(time.Minute, b.write(0, 4*kib, 1))
	b.ask(initiator.ErrPreempted, func(done initiator.ReservationDone) {
		b.disk.Register(ourKey, done)
		b.Run(10 * ms)
		b.port(0).Cut()
	})
}

// withALostPort has two paths, of which the second has lost its registration and waits to be asked.
func withALostPort(t *testing.T) *bed {
	b := registered(t, setup{target: sim.TargetConfig{Ports: 2}})
	b.lun.Reservations.Forget(b.port(1))
	b.port(1).Cut()
	b.Run(10 * time.Second)
	mentions(t, b.path(1).Reason, "srpd reservation register")
	return b
}

func TestRegisterTriesALostPortUntilItAnswers(t *testing.T) {
	b := withALostPort(t)
	b.failNext(3, is(sim.OpReserveOut), sim.Fault{Status: sim.StatusTaskAborted})
	b.register(nil)
	b.wantPorts(2)
}

func TestReleaseDoesNotLetAPortBeRegisteredAgain(t *testing.T) {
	b := registered(t, setup{target: sim.TargetConfig{Ports: 2}})
	b.unplug(0)
	b.reserve(registrantsOnly, nil)
	b.port(0).SetWire(sim.Open)
	b.awaitPath(0, initiator.PathUp, time.Minute)
	b.fault = func(c sim.Command) sim.Fault {
		if c.Op == sim.OpReserveOut && c.Port.Index() == 1 {
			return sim.Fault{Status: sim.StatusTaskAborted} // The call goes on, with the first port tried.
		}
		return sim.Fault{}
	}
	var o outcome
	b.disk.Release(o.hear)
	b.Run(time.Second)
	b.lun.Reservations.Forget(b.port(0))
	b.port(0).Cut()
	b.Run(10 * time.Second)
	equal(t, "the call has ended", o.ended, false)
	b.wantPorts(1)
}

func TestARegisterThatHasEndedCausesNoPreemption(t *testing.T) {
	b := withALostPort(t)
	b.fault = func(c sim.Command) sim.Fault {
		if c.Op == sim.OpReserveOut && c.Port.Index() == 1 {
			b.unplug(1)
		}
		return sim.Fault{}
	}
	b.register(nil)
	b.fault = nil
	b.unplug(0)
	b.port(1).SetWire(sim.Open)
	b.Run(time.Minute)
	equal(t, "state", b.disk.Status().Reservation.State, initiator.KeyRegistered)
	b.port(0).SetWire(sim.Open)
	b.succeed(time.Minute, b.write(0, 4*kib, 1))
}

func TestATwinIsNeitherRegisteredNorTakenForAPreemption(t *testing.T) {
	b := registered(t, setup{})
	other, twin := b.fabric.AddTarget(sim.TargetConfig{}), b.fabric.Clone(b.lun)
	other.Map(0, twin)
	b.scan(b.in.Connect(other.Spec(0), b.settings))
	b.Run(10 * time.Second)
	b.ok(b.write(0, 4*kib, 1))
	equal(t, "ports on the twin", twin.Reservations.Count(uint64(ourKey)), 0)
}

func TestKeysAndTypesAsPeopleWriteThem(t *testing.T) {
	for text, want := range map[string]initiator.Key{"a1": 0xa1, " 0XA1 ": 0xa1, "10": 0x10, "0xffffffffffffffff": 1<<64 - 1,
		"": 0, "0": 0, "0x": 0, "-1": 0, "g": 0, "1_0": 0, "0x10000000000000000": 0} {
		if got, err := initiator.ParseKey(text); got != want || (err != nil) != (want == 0) {
			t.Errorf("key %q gives %v, %v", text, got, err)
		}
	}
	for text, want := range map[string]initiator.ReservationType{"5": 5, "Write_Exclusive": 1, "exclusive-access-all-registrants": 8,
		"": 0, "0": 0, "2": 0, "9": 0, "write": 0} {
		if got, err := initiator.ParseReservationType(text); got != want || (err != nil) != (want == 0) {
			t.Errorf("type %q gives %v, %v", text, got, err)
		}
	}
}

func TestDescribeAsksEachPath(t *testing.T) {
	b := loggedIn(t, setup{target: sim.TargetConfig{Ports: 3, ALUA: true}, lun: sim.LUNConfig{Serial: "a\x1bb", Thin: true}})
	b.port(1).SetAccess(sim.Standby)
	b.port(2).SetWire(sim.Silent)
	var all []initiator.Description
	b.disk.Describe(func(d []initiator.Description) { all = d })
	b.within(time.Minute, "it ends", func() bool { return all != nil })
	for _, d := range all[:2] {
		mentions(t, fmt.Sprint(d.Sections), "{vendor LIO-ORG}", "{serial a?b}", "{last block 8191}", "{group 17 standby, port 2}", "{unit NAA 0x6001405ab")
	}
	mentions(t, fmt.Sprint(all[0].Sections), "{maximum unmap blocks 8192}", "{unmap (LBPU) 1}", "{ALUA (TPGS) 1}")
	mentions(t, fmt.Sprint(all[2].Err), "down")
	equal(t, "writes", b.lun.Writes, 0)
}
