package reservation

// The calls that read and change a LUN's persistent reservations.

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/env"
	"srpd/initiator/internal/path"
	"srpd/initiator/internal/scsi"
)

// ReadReservations reads the LUN's keys and its reservation.
func (h *Host) ReadReservations(done Done) {
	h.enqueue(&call{done: done, round: func(*call, *transaction, Reservations) error { return errSucceeded }}, nil)
}

// Register registers a key by every path, and from then on each path before it carries I/O. It is
// also how a disk that has been preempted comes back. To outlast a crash, store the key first.
// It does not undo a preemption that may have come after it was called.
func (h *Host) Register(key Key, done Done) {
	// A key that is missed later than goneBy was not missing at the call.
	goneBy := env.Forever
	if h.registered() && h.seen.Count(key) > 0 {
		goneBy = h.g.Now() + env.RetryLate
	}
	h.register(key, goneBy, done)
}

// RegisterUnlessPreempted is Register for a disk whose users may date from before a preemption.
func (h *Host) RegisterUnlessPreempted(key Key, done Done) { h.register(key, -1, done) }

func (h *Host) register(key Key, goneBy time.Duration, done Done) {
	h.enqueue(&call{done: done, registers: key, round: func(c *call, x *transaction, _ Reservations) error {
		switch {
		case h.registered() && h.Key != key:
			return fmt.Errorf("%w: this host is registered as %v; unregister first", ErrConflict, h.Key)
		case h.registered():
			goneBy = 0
			return c.awaitPaths(x)
		case h.Preempted() && h.g.Now() > goneBy, c.before != nil:
			return fmt.Errorf("%w while the call waited; repeat it to register again", ErrPreempted)
		case !h.oldWritesEnded():
			goneBy = env.Forever
			return c.wait(x, errOldWrites)
		}
		c.before = new(h.Registration)
		h.setRegistration(Registration{Key: key, State: KeyRegistered})
		h.claiming, h.volatile = true, false
		h.pending().claim()
		x.end()
		return nil
	}}, checkKey(key))
}

// oldWritesEnded keeps a disk preempted until each write from before has failed, so that none is sent again.
func (h *Host) oldWritesEnded() bool {
	if !h.Preempted() {
		return true
	}
	h.owner.RefuseWrites(ErrPreempted)
	return !h.owner.Writing()
}

// keyAwaited reports whether a call is about to register a key. I/O waits for it, unless the disk is preempted.
func (h *Host) keyAwaited() bool {
	return len(h.calls) > 0 && h.calls[0].registers != 0 && !h.registered() && !h.Preempted()
}

// awaitPaths gives every path that is up a try, even one that has lost its registration.
func (c *call) awaitPaths(x *transaction) error {
	h := x.host
	for _, p := range h.g.Paths {
		if errors.Is(h.port(p).problem, errPortLost) && !slices.Contains(c.served, p) {
			h.Recheck(p)
			c.served = append(c.served, p)
		}
	}
	if h.g.Any(h.awaitsFirstTry) ||
		!h.g.Any(func(p *path.Path) bool { return h.port(p).registered }) {
		return c.wait(x, cmp.Or(h.port(x.path).problem, errRegistering))
	}
	return errSucceeded
}

// asked reports whether a Register lets the path's port be registered again. That ends with the call:
// a later try may find no other path up, and would then take the host for preempted.
func (h *Host) asked(p *path.Path) bool {
	return len(h.calls) > 0 && h.calls[0].registers != 0 && slices.Contains(h.calls[0].served, p)
}

// claimRefused takes back a REGISTER that has failed, since on LIO it may have taken effect all the same.
func (h *Host) claimRefused(err error) {
	c := h.calls[0]
	if h.pending().unsure() > 0 {
		state := KeyWithdrawn
		if c.before.State == KeyPreempted {
			state = KeyPreempted
		}
		h.setRegistration(Registration{Key: h.Key, State: state})
	}
	h.endCall(c, err)
}

// abandonClaim keeps the key if a REGISTER may have taken effect. The LUN's list will tell.
func (h *Host) abandonClaim(c *call) {
	if h.pending().unsure() == 0 {
		h.setRegistration(*c.before)
	} else {
		h.setRegistration(h.Registration)
	}
}

// Unregister removes this host's key by every path that is up, which also ends a reservation that it
// alone holds. The disk then behaves as one that never had a key, even if it was preempted.
func (h *Host) Unregister(done Done) {
	h.enqueue(&call{done: done, unregisters: true, round: func(c *call, x *transaction, now Reservations) error {
		switch {
		case h.Key == 0:
			return ErrNoKey
		case !h.oldWritesEnded():
			return c.wait(x, errOldWrites)
		}
		if c.before == nil {
			c.before = new(h.Registration)
			h.setRegistration(Registration{Key: h.Key, State: KeyWithdrawn})
		}
		if now.Count(h.Key) == 0 || slices.Contains(c.served, x.path) {
			return errSucceeded
		}
		return c.send(x, scsi.ReserveOut{Action: scsi.Register}, func() { c.served = append(c.served, x.path) })
	}}, nil)
}

// Reserve takes the reservation, if nobody has it. If this host has it by a path that is not up, and it
// admits no other, it moves to one that is.
func (h *Host) Reserve(t Type, done Done) {
	h.enqueue(&call{done: done, needsKey: true, round: func(c *call, x *transaction, now Reservations) error {
		switch {
		case now.Type == 0:
			return c.send(x, scsi.ReserveOut{Action: scsi.Reserve, Type: byte(t)}, func() {})
		case now.Type != t || !now.heldBy(h.ownKey()):
			return fmt.Errorf("%w: %v", ErrConflict, now)
		case h.g.Any(h.admitted):
			return errSucceeded
		case h.g.Any(h.awaitsFirstTry):
			return c.wait(x, errRegistering)
		}
		return c.takeOver(x, now)
	}}, checkType(t))
}

// Release gives this host's reservation up. Only the path that took it can, so each is tried, and then it is moved.
func (h *Host) Release(done Done) {
	h.enqueue(&call{done: done, needsKey: true, round: func(c *call, x *transaction, now Reservations) error {
		switch held := now.heldBy(h.ownKey()); {
		case now.Type == 0, !held && len(c.served) > 0:
			return errSucceeded
		case !held:
			return fmt.Errorf("%w: %v", ErrConflict, now)
		case !slices.Contains(c.served, x.path):
			return c.send(x, scsi.ReserveOut{Action: scsi.Release, Type: byte(now.Type)}, func() { c.served = append(c.served, x.path) })
		case h.g.Any(h.awaitsFirstTry):
			return c.wait(x, errRegistering)
		}
		return c.takeOver(x, now)
	}}, nil)
}

// takeOver moves this host's reservation to the transaction's path, by preempting its own key. That removes
// the registrations of its other ports, which then register as new ones do.
func (c *call) takeOver(x *transaction, now Reservations) error {
	h := x.host
	h.Ports = []string{portsOf(x.path)}
	h.g.Changed.Soon()
	return c.send(x, scsi.ReserveOut{Action: scsi.Preempt, Type: byte(now.Type), ActionKey: uint64(h.Key)}, func() {
		c.served = nil
		for _, p := range h.g.Paths {
			h.Recheck(p)
		}
	})
}

// Clear removes the reservation and the key of every host. Each of the others is then preempted.
func (h *Host) Clear(done Done) {
	h.enqueue(&call{done: done, needsKey: true, round: func(c *call, x *transaction, _ Reservations) error {
		if !h.registered() {
			return errSucceeded
		}
		c.clearSent = true
		return c.send(x, scsi.ReserveOut{Action: scsi.Clear}, func() {
			h.setRegistration(Registration{Key: h.Key, State: KeyWithdrawn})
		})
	}}, nil)
}

// Preempt fences another host. It removes that host's key, takes a reservation of type t if the victim
// or nobody held one, and resets the LUN, whatever Settings.Fence says. After a success no write of
// the victim can land. A victim that is not registered is no error, so a call that failed can be repeated.
func (h *Host) Preempt(victim Key, t Type, done Done) {
	h.enqueue(&call{done: done, needsKey: true, round: func(c *call, x *transaction, now Reservations) error {
		out := scsi.ReserveOut{Action: scsi.Reserve, Type: byte(t)}
		switch {
		case victim == h.ownKey():
			return fmt.Errorf("%w: %v is this host's own key", ErrBadRequest, victim)
		case now.Count(victim) > 0:
			out.Action, out.ActionKey = scsi.Preempt, uint64(victim)
		case now.Type == 0:
		case c.wasReset:
			return errSucceeded
		default:
			c.resetAfter = h.g.LastTag
			x.end()
			return nil
		}
		c.resetAfter, c.wasReset = 0, false
		return c.send(x, out, func() {})
	}}, cmp.Or(checkKey(victim), checkType(t)))
}

// AwaitsReset makes recovery send one. PREEMPT leaves the victim's writes in the backend.
func (h *Host) AwaitsReset() bool {
	calls := h.calls
	return len(calls) > 0 && calls[0].resetAfter != 0 && !calls[0].wasReset
}

// ResetDone is for a LUN RESET that has succeeded.
func (h *Host) ResetDone(tag descriptors.Tag) {
	if h.AwaitsReset() {
		c := h.calls[0]
		c.wasReset = tag > c.resetAfter
	}
}

func checkKey(key Key) error {
	if key == 0 {
		return fmt.Errorf("%w: a key cannot be zero", ErrBadRequest)
	}
	return nil
}

func checkType(t Type) error {
	if !t.known() {
		return fmt.Errorf("%w: %v is no type of reservation", ErrBadRequest, t)
	}
	return nil
}
