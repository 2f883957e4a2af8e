package reservation_test

import (
	"errors"
	"testing"
	"time"

	"srpd/initiator/internal/parttest"
	"srpd/initiator/internal/policy"
	"srpd/initiator/internal/reservation"
	"srpd/internal/testing/simtarget"
)

type disk struct {
	pending [64]byte
	refused error
}

func (d *disk) RefuseWrites(err error) { d.refused = err }
func (*disk) Writing() bool            { return false }
func (*disk) HoldReason() string       { return "" }
func (d *disk) PendingMemory() []byte  { return d.pending[:] }

func registered(t *testing.T) (*parttest.Rig, *reservation.Host, *disk) {
	r, d := parttest.New(t, 2, policy.Settings{}), &disk{}
	h := reservation.New(r.Group, d, reservation.Registration{})
	r.Step, r.OnInterrupt = h.Step, h.Recheck
	outcome := errors.New("the call has not ended")
	h.Register(0xa1, func(_ reservation.Reservations, err error) { outcome = err })
	if h.Admits(r.Group.Paths[0]) || h.Saved().Key != 0xa1 {
		t.Fatal("I/O does not wait for the key, or the key would not be stored first")
	}
	r.Run(time.Second)
	if n := r.LUN.Reservations.Count(0xa1); outcome != nil || n != 2 || d.pending != [64]byte{1: 1} {
		t.Fatalf("%d ports are registered, with %x pending: %v", n, d.pending, outcome)
	}
	return r, h, d
}

func TestAPathThatReturnsWaitsUntilItHasShownItsKey(t *testing.T) {
	r, h, _ := registered(t)
	r.Fault = func(c simtarget.Command) simtarget.Fault {
		return simtarget.Fault{Stuck: c.Op == simtarget.OpReserveOut}
	}
	r.Target.Port(0).Cut()
	r.Run(time.Second)
	cut, steady := r.Group.Paths[0], r.Group.Paths[1]
	if !cut.Responsive() || h.Admits(cut) || !h.Admits(steady) {
		t.Fatalf("admitted: %v and %v", h.Admits(cut), h.Admits(steady))
	}
	r.Fault = nil
	r.Target.Unstick()
	r.Run(time.Second)
	if !h.Admits(cut) {
		t.Error("it is never admitted")
	}
}

func TestAnIdleHostNoticesAPreemption(t *testing.T) {
	r, h, d := registered(t)
	r.LUN.Seize(0xb2, 0xa1, byte(reservation.WriteExclusiveRegistrantsOnly))
	r.Run(6 * time.Second)
	if !errors.Is(d.refused, reservation.ErrPreempted) || h.WriteError() == nil || h.Saved().State != reservation.KeyPreempted || !h.KeptOut() {
		t.Errorf("writes were refused with %v; status: %+v", d.refused, h.Status())
	}
}
