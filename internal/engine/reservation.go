package engine

import (
	"context"

	"srpd/initiator"
)

// A ReservationCall is one of a disk's methods for persistent reservations, with its arguments bound.
type ReservationCall func(*initiator.Disk, initiator.ReservationDone)

// ReadReservations, Unregister, Release and Clear are the calls that take no argument.
var (
	ReadReservations ReservationCall = (*initiator.Disk).ReadReservations
	Unregister       ReservationCall = (*initiator.Disk).Unregister
	Release          ReservationCall = (*initiator.Disk).Release
	Clear            ReservationCall = (*initiator.Disk).Clear
)

// Register binds Disk.Register.
func Register(key initiator.Key) ReservationCall {
	return func(d *initiator.Disk, done initiator.ReservationDone) { d.Register(key, done) }
}

// RegisterUnlessPreempted binds Disk.RegisterUnlessPreempted.
func RegisterUnlessPreempted(key initiator.Key) ReservationCall {
	return func(d *initiator.Disk, done initiator.ReservationDone) { d.RegisterUnlessPreempted(key, done) }
}

// Reserve binds Disk.Reserve.
func Reserve(t initiator.ReservationType) ReservationCall {
	return func(d *initiator.Disk, done initiator.ReservationDone) { d.Reserve(t, done) }
}

// Preempt binds Disk.Preempt.
func Preempt(victim initiator.Key, t initiator.ReservationType) ReservationCall {
	return func(d *initiator.Disk, done initiator.ReservationDone) { d.Preempt(victim, t, done) }
}

// A PendingCall has been made. It goes on whether or not anyone waits for it.
type PendingCall struct {
	ended chan struct{}
	seen  initiator.Reservations
	err   error
}

// Begin makes a call on a disk.
func (e *Engine) Begin(id initiator.DiskID, call ReservationCall) *PendingCall {
	p := &PendingCall{ended: make(chan struct{})}
	done := func(seen initiator.Reservations, err error) {
		p.seen, p.err = seen, err
		close(p.ended)
	}
	e.loop.Call(func() {
		if d := e.disk(id); d != nil {
			call(d.disk, done)
		} else {
			done(initiator.Reservations{}, initiator.ErrClosed)
		}
	})
	return p
}

// Wait gives the outcome, with what the LUN said last.
func (p *PendingCall) Wait(ctx context.Context) (initiator.Reservations, error) {
	select {
	case <-p.ended:
		return p.seen, p.err
	case <-ctx.Done():
		return initiator.Reservations{}, ctx.Err()
	}
}

// Registrations gives the key of every disk that has one, open or not.
func (e *Engine) Registrations() (all map[initiator.DiskID]initiator.Registration) {
	e.loop.Call(func() { all = e.initiator.Registrations() })
	return all
}
