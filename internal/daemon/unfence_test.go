package daemon

import (
	"fmt"
	"testing"

	"srpd/internal/control"
	"srpd/nbd"
)

func TestAFencedHostReturnsOnlyOnceItsDeviceIsClosed(t *testing.T) {
	for _, action := range []control.ReservationAction{control.ActionRegister, control.ActionUnregister} {
		for _, noticed := range []bool{true, false} {
			t.Run(fmt.Sprint(action, ", noticed: ", noticed), func(t *testing.T) {
				s := loggedIn(t, "reservation_key = 'a1'\nluns = [0]", 0)
				user := s.client(0)
				call := func(action control.ReservationAction) error {
					_, err := s.reservation(control.ReservationRequest{Action: action})
					return err
				}
				s.must(call(control.ActionRegister)) // Repeating it on a host that was not fenced is harmless.
				s.loop.Call(func() { s.luns[0].Seize(0xb2, 0xa1, 5) })
				if noticed {
					s.must(call(control.ActionShow))
				}
				if call(action) == nil {
					t.Fatal("it was not refused")
				}
				s.wantError(call(action), control.CodeBusy, "open in 1 client")
				s.wantPorts(0)
				if user.do(nbd.OpWrite, block(1)) == nbd.OK || s.firstByte() != 0 {
					t.Fatal("WRONG BYTES: the old user wrote")
				}
				s.must(user.Close())
				s.must(call(action))
				s.must(call(control.ActionRegister))
				if errno := s.client(0).do(nbd.OpWrite, block(2)); errno != nbd.OK {
					t.Fatalf("a new user's write gave errno %d", errno)
				}
			})
		}
	}
}
