package initiator

// The calls that read and change a LUN's persistent reservations.

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/scsi"
)

// ReadReservations reads the LUN's keys and its reservation.
func (d *Disk) ReadReservations(done ReservationDone) {
	d.call(&reservationCall{done: done, round: func(*reservationCall, *exchange, Reservations) error { return errSucceeded }}, nil)
}

// Register registers a key by every path, and from then on each path before it carries I/O. It is
// also how a disk that has been preempted comes back. To outlast a crash, store the key first.
// It does not undo a preemption that may have come after it was called.
func (d *Disk) Register(key Key, done ReservationDone) {
	// A key that is missed later than goneBy was not missing at the call.
	goneBy := Forever
	if d.registered() && d.reservation.seen.Count(key) > 0 {
		goneBy = d.in.now() + retryLate
	}
	d.register(key, goneBy, done)
}

// RegisterUnlessPreempted is Register for a disk whose users may date from before a preemption.
func (d *Disk) RegisterUnlessPreempted(key Key, done ReservationDone) { d.register(key, -1, done) }

func (d *Disk) register(key Key, goneBy time.Duration, done ReservationDone) {
	d.call(&reservationCall{done: done, registers: key, round: func(c *reservationCall, x *exchange, _ Reservations) error {
		r := &d.reservation
		switch {
		case d.registered() && r.Key != key:
			return fmt.Errorf("%w: this host is registered as %v; unregister first", ErrConflict, r.Key)
		case d.registered():
			goneBy = 0
			return c.awaitPaths(x)
		case d.preempted() && d.in.now() > goneBy, c.before != nil:
			return fmt.Errorf("%w while the call waited; repeat it to register again", ErrPreempted)
		case !d.oldWritesEnded():
			goneBy = Forever
			return c.wait(x, errOldWrites)
		}
		c.before = new(r.Registration)
		d.setRegistration(Registration{Key: key, State: KeyRegistered})
		r.claiming, r.unsure = true, nil
		x.end()
		return nil
	}}, checkKey(key))
}

// oldWritesEnded keeps a disk preempted until each write from before has failed, so that none is sent again.
func (d *Disk) oldWritesEnded() bool {
	if !d.preempted() {
		return true
	}
	d.refuseWrites(ErrPreempted)
	return len(d.queues.writing) == 0
}

// keyAwaited is the key that a call is about to register. I/O waits for it, unless the disk is preempted.
func (d *Disk) keyAwaited() Key {
	if r := &d.reservation; len(r.calls) > 0 && !d.registered() && !d.preempted() {
		return r.calls[0].registers
	}
	return 0
}

// awaitPaths gives every path that is up a try, even one that has lost its registration.
func (c *reservationCall) awaitPaths(x *exchange) error {
	d := x.disk
	for _, p := range d.paths {
		if errors.Is(p.enrolment.problem, errPortLost) && !slices.Contains(c.served, p) {
			p.doubtRegistration()
			c.served, p.enrolment.asked = append(c.served, p), true
		}
	}
	if slices.ContainsFunc(d.paths, (*lunPath).awaitsFirstTry) ||
		!slices.ContainsFunc(d.paths, func(p *lunPath) bool { return p.enrolment.registered }) {
		return c.wait(x, cmp.Or(x.path.enrolment.problem, errEnrolling))
	}
	return errSucceeded
}

// claimRefused takes back a REGISTER that has failed, since on LIO it may have taken effect all the same.
func (d *Disk) claimRefused(err error) {
	r := &d.reservation
	c := r.calls[0]
	if len(r.unsure) > 0 {
		state := KeyWithdrawn
		if c.before.State == KeyPreempted {
			state = KeyPreempted
		}
		d.setRegistration(Registration{Key: r.Key, State: state})
	}
	d.endCall(c, err)
}

// abandonClaim keeps the key if a REGISTER may have taken effect. The LUN's list will tell.
func (d *Disk) abandonClaim(c *reservationCall) {
	if r := &d.reservation; len(r.unsure) == 0 {
		d.setRegistration(*c.before)
	} else {
		d.setRegistration(r.Registration)
	}
}

// Unregister removes this host's key by every path that is up, which also ends a reservation that it
// alone holds. The disk then behaves as one that never had a key, even if it was preempted.
func (d *Disk) Unregister(done ReservationDone) {
	d.call(&reservationCall{done: done, unregisters: true, round: func(c *reservationCall, x *exchange, now Reservations) error {
		r := &d.reservation
		switch {
		case r.Key == 0:
			return ErrNoKey
		case !d.oldWritesEnded():
			return c.wait(x, errOldWrites)
		}
		if c.before == nil {
			c.before = new(r.Registration)
			d.setRegistration(Registration{Key: r.Key, State: KeyWithdrawn})
		}
		if now.Count(r.Key) == 0 || slices.Contains(c.served, x.path) {
			return errSucceeded
		}
		return c.send(x, scsi.ReserveOut{Action: scsi.Register}, func() { c.served = append(c.served, x.path) })
	}}, nil)
}

// Reserve takes the reservation, if nobody has it.
func (d *Disk) Reserve(t ReservationType, done ReservationDone) {
	d.call(&reservationCall{done: done, needsKey: true, round: func(c *reservationCall, x *exchange, now Reservations) error {
		switch {
		case now.Type == 0:
			return c.send(x, scsi.ReserveOut{Action: scsi.Reserve, Type: byte(t)}, func() {})
		case now.Type == t && now.heldBy(d.ownKey()):
			return errSucceeded
		}
		return fmt.Errorf("%w: %v", ErrConflict, now)
	}}, checkType(t))
}

// Release gives this host's reservation up. Only the path that took it can, so each is tried.
func (d *Disk) Release(done ReservationDone) {
	d.call(&reservationCall{done: done, needsKey: true, round: func(c *reservationCall, x *exchange, now Reservations) error {
		switch held := now.heldBy(d.ownKey()); {
		case now.Type == 0, !held && len(c.served) > 0:
			return errSucceeded
		case !held:
			return fmt.Errorf("%w: %v", ErrConflict, now)
		case !slices.Contains(c.served, x.path):
			return c.send(x, scsi.ReserveOut{Action: scsi.Release, Type: byte(now.Type)}, func() { c.served = append(c.served, x.path) })
		case slices.ContainsFunc(d.paths, (*lunPath).awaitsFirstTry):
			return c.wait(x, errEnrolling)
		}
		return errors.New("only the path that took the reservation can release it, and that path is not up")
	}}, nil)
}

// Clear removes the reservation and the key of every host. Each of the others is then preempted.
func (d *Disk) Clear(done ReservationDone) {
	d.call(&reservationCall{done: done, needsKey: true, round: func(c *reservationCall, x *exchange, _ Reservations) error {
		if !d.registered() {
			return errSucceeded
		}
		c.clearSent = true
		return c.send(x, scsi.ReserveOut{Action: scsi.Clear}, func() {
			d.setRegistration(Registration{Key: d.reservation.Key, State: KeyWithdrawn})
		})
	}}, nil)
}

// Preempt fences another host. It removes that host's key, takes a reservation of type t if the victim
// or nobody held one, and resets the LUN, whatever Settings.Fence says. After a success no write of
// the victim can land. A victim that is not registered is no error, so a call that failed can be repeated.
func (d *Disk) Preempt(victim Key, t ReservationType, done ReservationDone) {
	d.call(&reservationCall{done: done, needsKey: true, round: func(c *reservationCall, x *exchange, now Reservations) error {
		out := scsi.ReserveOut{Action: scsi.Reserve, Type: byte(t)}
		switch {
		case victim == d.ownKey():
			return fmt.Errorf("%w: %v is this host's own key", ErrBadRequest, victim)
		case now.Count(victim) > 0:
			out.Action, out.ActionKey = scsi.Preempt, uint64(victim)
		case now.Type == 0:
		case c.wasReset:
			return errSucceeded
		default:
			c.resetAfter = d.in.lastTag
			x.end()
			return nil
		}
		c.resetAfter, c.wasReset = 0, false
		return c.send(x, out, func() {})
	}}, cmp.Or(checkKey(victim), checkType(t)))
}

// preemptionAwaitsReset makes recovery send one. PREEMPT leaves the victim's writes in the backend.
func (d *Disk) preemptionAwaitsReset() bool {
	calls := d.reservation.calls
	return len(calls) > 0 && calls[0].resetAfter != 0 && !calls[0].wasReset
}

func (d *Disk) noteReset(tag descriptors.Tag) {
	if d.preemptionAwaitsReset() {
		c := d.reservation.calls[0]
		c.wasReset = tag > c.resetAfter
	}
}

func checkKey(key Key) error {
	if key == 0 {
		return fmt.Errorf("%w: a key cannot be zero", ErrBadRequest)
	}
	return nil
}

func checkType(t ReservationType) error {
	if !t.known() {
		return fmt.Errorf("%w: %v is no type of reservation", ErrBadRequest, t)
	}
	return nil
}
