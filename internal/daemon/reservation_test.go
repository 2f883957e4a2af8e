package daemon

import (
	"os"
	"strings"
	"testing"

	"srpd/internal/control"
	sim "srpd/internal/testing/simtarget"
	"srpd/nbd"
)

func (s *site) reservation(req control.ReservationRequest) (control.ReservationResult, error) {
	req.Device = s.status().Devices[0].ID
	return s.Reservation(s.Context(), req)
}

func (s *site) wantPorts(want int) {
	s.Helper()
	var got int
	if s.loop.Call(func() { got = s.luns[0].Reservations.Count(0xa1) }); got != want {
		s.Fatalf("the key is registered by %d ports, want %d", got, want)
	}
}

func TestAConfiguredKeyThatIsRefusedShowsUntilItIsRegistered(t *testing.T) {
	t.Parallel()
	s := newSite(t, "reservation_key = 'a1'\nluns = [0]")
	s.loop.Call(func() { s.luns[0].Reservations.CannotStore = true })
	if r := s.login(s.specs[0]); !mentions(r.Notes, "reservation_key 0xa1 is not registered") {
		t.Fatalf("got %+v", r)
	}
	s.loop.Call(func() { s.luns[0].Reservations.CannotStore = false })
	_, err := s.reservation(control.ReservationRequest{Action: control.ActionRegister, Key: "a1"})
	if s.must(err); s.status().Devices[0].Warning != "" {
		t.Errorf("the warning stays: %s", s.status().Devices[0].Warning)
	}
}

func TestAConfiguredKeyIsRegisteredOnlyOnce(t *testing.T) {
	t.Parallel()
	s := newSite(t, "reservation_key = 'a1'\nluns = [0]")
	s.login(s.specs[0])
	s.wantPorts(1)
	s.kill(func() {})
	s.before = func() { s.luns[0].Seize(0xb2, 0xa1, 5) } // Each start has a new target.
	s.start()
	s.await(strings.Split(s.summary(), " ")[0] + " login up up; first preempted up")
	if errno := s.client(0).do(nbd.OpWrite, block(1)); errno != nbd.EIO {
		t.Fatalf("a write gave errno %d", errno)
	}

	_, err := s.Logout(t.Context(), control.LogoutRequest{Target: s.specs[0], Force: true})
	s.must(err)
	s.stop()
	s.start()
	if d := s.login(s.specs[0]).Devices[0]; d.State != control.DevicePreempted {
		t.Fatalf("after a new login the device is %s", d.State)
	}
	s.wantPorts(0)

	_, err = s.reservation(control.ReservationRequest{Action: control.ActionRegister})
	s.must(err)
	s.wantPorts(1)
	_, err = s.reservation(control.ReservationRequest{Action: control.ActionUnregister})
	s.must(err)
	_, err = s.Rescan(t.Context(), control.RescanRequest{})
	s.must(err)
	s.wantPorts(0)
}

func TestAKeyIsStoredBeforeItIsSent(t *testing.T) {
	t.Parallel()
	s := newSite(t, "")
	s.login(s.specs[0])
	var stored []byte
	s.loop.Call(func() {
		s.target.Intercept = func(c sim.Command) sim.Fault {
			if c.Op == sim.OpReserveOut && stored == nil {
				stored, _ = os.ReadFile(s.stateFile("state.json"))
			}
			return sim.Fault{}
		}
	})
	result, err := s.reservation(control.ReservationRequest{Action: control.ActionRegister, Key: "A1"})
	if r := result.Reservation; err != nil || r.Key != "0xa1" || len(r.Keys) != 1 || !strings.Contains(string(stored), `"key": "0xa1"`) {
		t.Fatalf("got %+v, %v, with the state %s", r, err, stored)
	}
}

func TestEachRefusedReservationHasItsCode(t *testing.T) {
	t.Parallel()
	s := newSite(t, "")
	s.login(s.specs[0])
	refuse := func(req control.ReservationRequest, code control.Code, words string) {
		t.Helper()
		_, err := s.reservation(req)
		s.wantError(err, code, words)
	}
	refuse(control.ReservationRequest{Action: "write"}, control.CodeInvalid, "not an action")
	refuse(control.ReservationRequest{Action: "register"}, control.CodeInvalid, "no key yet")
	refuse(control.ReservationRequest{Action: "register", Key: "xyz"}, control.CodeInvalid, "not a key")
	refuse(control.ReservationRequest{Action: "reserve", Type: "4"}, control.CodeInvalid, "not a type")
	refuse(control.ReservationRequest{Action: "preempt"}, control.CodeInvalid, "victim")
	refuse(control.ReservationRequest{Action: "clear", Victim: "b2"}, control.CodeInvalid, "victim")
	refuse(control.ReservationRequest{Action: "reserve"}, control.CodeConflict, "registered no key")
	s.loop.Call(func() { s.intercept(sim.OpReserveIn, sim.Fault{Sense: sim.SenseBadOpcode}) })
	refuse(control.ReservationRequest{Action: "register", Key: "a1"}, control.CodeUnsupported, "does not support")
	if stored, err := os.ReadFile(s.stateFile("state.json")); err != nil || strings.Contains(string(stored), "registrations") {
		t.Fatalf("the state is %s: %v", stored, err)
	}

	s.loop.Call(func() { s.target.Intercept = nil; s.luns[0].Seize(0xb2, 1, 1) })
	_, err := s.reservation(control.ReservationRequest{Action: "register", Key: "a1"})
	s.must(err)
	refuse(control.ReservationRequest{Action: "reserve"}, control.CodeConflict, "key 0xb2 holds it as write-exclusive")
	refuse(control.ReservationRequest{Action: "clear", Key: "c3"}, control.CodeConflict, "key is 0xa1")
	s.wantPorts(1)
}

func TestInspectNamesEachPath(t *testing.T) {
	t.Parallel()
	s := newSite(t, "")
	s.login(s.specs[0])
	device := s.login(s.specs[1]).Devices[0]
	result, err := s.Inspect(t.Context(), control.DeviceRequest{Device: device.ID})
	if err != nil || len(result.Paths) != 2 {
		t.Fatalf("got %+v, %v", result, err)
	}
	for i, p := range result.Paths {
		if serial := p.Sections[2]; p.Path != device.Paths[i].Path || serial.Fields[0].Value != "first" || serial.Hex != "00800006666972737400" {
			t.Errorf("path %d is %+v", i, p)
		}
	}
}
