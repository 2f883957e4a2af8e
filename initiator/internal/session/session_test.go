package session_test

import (
	"testing"
	"time"

	"srpd/initiator/internal/parttest"
	"srpd/initiator/internal/policy"
	"srpd/initiator/internal/session"
	"srpd/internal/testing/simtarget"
)

func TestALoginEndsWithItsConnection(t *testing.T) {
	r := parttest.New(t, 1, policy.Settings{})
	s := r.Group.Paths[0].Session
	first := s.Login()
	r.Target.Port(0).Cut()
	r.Run(time.Second)
	if first.Up() || !s.Login().Up() || (session.Login{}).Up() {
		t.Errorf("the old login is up: %v; the new one: %v", first.Up(), s.Login().Up())
	}
	if st := s.Status(); st.State != session.Up || st.Reconnects != 1 {
		t.Errorf("status: %+v", st)
	}
}

func TestAnAbsentTargetIsDialledAboutOnceASecond(t *testing.T) {
	r := parttest.New(t, 1, policy.Settings{})
	s := r.Group.Paths[0].Session
	r.Target.Port(0).SetWire(simtarget.Unplugged)
	r.Target.Port(0).Cut()
	r.Run(time.Minute)
	if st := s.Status(); st.State != session.Reconnecting || st.Failures < 20 || st.Failures > 120 {
		t.Errorf("%s after %d attempts in a minute", st.State, st.Failures)
	}
}

func TestADisabledSessionStaysDown(t *testing.T) {
	r := parttest.New(t, 1, policy.Settings{})
	s := r.Group.Paths[0].Session
	for _, on := range []bool{false, true} {
		s.SetEnabled(on)
		r.Run(time.Minute)
		if s.Up() != on {
			t.Errorf("enabled: %v; up: %v", on, s.Up())
		}
	}
}
