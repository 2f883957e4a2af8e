package initiator

// A call about reservations goes in rounds. Each reads the keys and the reservation, and then either
// ends the call or sends the one command that is still lacking.

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/scsi"
)

const (
	// A call may take callTimeouts command timeouts.
	callTimeouts = 2
	// maxConflicts bounds the conflicts that a call meets although the LUN shows no cause for one.
	maxConflicts = 20
)

// Why a call about reservations fails, besides ErrNoReservations and ErrPreempted.
var (
	ErrConflict   = errors.New("reservation conflict")
	ErrNoKey      = errors.New("this host has registered no key")
	ErrBadRequest = errors.New("bad request")
)

// A ReservationDone hears the outcome of a call, never from inside it, with what the LUN said last.
type ReservationDone func(Reservations, error)

type reservationCall struct {
	done     ReservationDone
	deadline time.Duration
	// needsKey says that its commands must go by a path that is registered.
	needsKey bool
	// round returns nil if it has sent a command, or has to wait.
	round func(c *reservationCall, x *exchange, now Reservations) (outcome error)
	// served lists the paths that have answered a command which goes by each.
	served []*lunPath

	refusal   error // It ends the call when it would send again.
	obstacle  error // The latest, for a call that runs out of time.
	conflicts int

	// registers is the key of a Register, and unregisters marks its opposite.
	registers   Key
	unregisters bool
	clearSent   bool
	before      *Registration // What a claim replaces.
	// A preemption needs a reset that is younger than resetAfter.
	resetAfter descriptors.Tag
	wasReset   bool
}

var (
	// errSucceeded is the outcome of a round that finds nothing left to do.
	errSucceeded = errors.New("succeeded")
	errOldWrites = errors.New("the target still has writes from before the preemption")
	errEnrolling = errors.New("a path is still being registered")
)

func (d *Disk) call(c *reservationCall, invalid error) {
	if d.closed {
		invalid = ErrClosed
	}
	if invalid != nil {
		d.in.sched.Defer(func() { c.done(Reservations{}, invalid) })
		return
	}
	c.deadline = d.in.now() + callTimeouts*d.policy.CommandTimeout
	d.reservation.calls = append(d.reservation.calls, c)
	d.work.Soon()
}

func (d *Disk) endCall(c *reservationCall, err error) {
	r := &d.reservation
	if !slices.Contains(r.calls, c) {
		return
	}
	if r.calls[0] == c {
		if r.claiming {
			d.abandonClaim(c)
		}
		r.exchange = nil // It must send nothing more.
	}
	if r.calls = without(r.calls, c); errors.Is(err, errSucceeded) {
		err = nil
	}
	seen := r.seen
	d.in.sched.Defer(func() { c.done(seen, err) })
	d.work.Soon()
}

func (d *Disk) expireCalls() {
	for _, c := range d.reservation.calls {
		switch {
		case d.closed:
			d.endCall(c, ErrClosed)
		case d.in.now() < c.deadline:
		case c.resetAfter != 0 && !c.wasReset:
			d.endCall(c, errors.New("the key is removed, but its writes may yet land: "+d.holdReason()))
		default:
			d.endCall(c, fmt.Errorf("timed out, and may or may not have taken effect: %w", cmp.Or(c.obstacle, errors.New("no path answers"))))
		}
	}
}

// serveCall reports whether it has begun an exchange.
func (d *Disk) serveCall() bool {
	r := &d.reservation
	if len(r.calls) == 0 {
		return false
	}
	c := r.calls[0]
	if err := d.lacksKey(c); err != nil {
		d.endCall(c, err)
		return false
	}
	if r.claiming || d.preemptionAwaitsReset() {
		return false
	}
	suits := c.suits
	if len(c.served) > 0 && d.unserved(c) {
		suits = func(p *lunPath) bool { return c.suits(p) && !slices.Contains(c.served, p) }
	}
	x := d.newExchange(suits)
	if x == nil {
		return false
	}
	x.failed = func(err error, final bool) {
		if c.unregisters && d.registered() && errors.Is(err, ErrNoReservations) {
			d.setRegistration(Registration{}) // Or the disk would wait for ever to be registered.
			err = errSucceeded
		}
		if c.obstacle = err; final {
			d.endCall(c, err)
		}
	}
	x.survey(func(now Reservations) {
		err := d.lacksKey(c)
		if err == nil {
			err = c.round(c, x, now)
		}
		if err != nil {
			d.endCall(c, err)
		}
	})
	return true
}

func (c *reservationCall) suits(p *lunPath) bool {
	return !c.needsKey || c.clearSent || p.enrolment.registered
}

func (d *Disk) unserved(c *reservationCall) bool {
	return slices.ContainsFunc(d.paths, func(p *lunPath) bool {
		return (p.responsive() || p.state == PathChecking) && c.suits(p) && !slices.Contains(c.served, p)
	})
}

func (d *Disk) lacksKey(c *reservationCall) error {
	switch {
	case !c.needsKey, d.registered(), c.clearSent && !d.preempted():
		return nil
	case d.preempted():
		return ErrPreempted
	}
	return ErrNoKey
}

// send ends the round with a command, unless the target has refused it for good.
func (c *reservationCall) send(x *exchange, out scsi.ReserveOut, succeeded func()) error {
	if c.refusal != nil {
		return c.refusal
	}
	out.Key = uint64(x.disk.reservation.Key)
	// LIO can fail a command that has taken effect, so even a refusal is read back.
	x.failed = func(err error, final bool) {
		if c.obstacle = err; final {
			c.refusal = err
		}
	}
	x.send(out, func(r scsi.Result) {
		switch conflict := r.Status == scsi.ReservationConflict; {
		case r.Action() == scsi.Done, conflict && out.Action == scsi.Register:
			succeeded()
			x.end()
		case conflict:
			c.conflicts++
			x.path.doubtRegistration()
			x.fail(fmt.Errorf("%w: the target refuses this host's key", ErrConflict), c.conflicts > maxConflicts)
		default:
			x.refused(r)
		}
	})
	return nil
}

// wait ends the round with nothing done.
func (c *reservationCall) wait(x *exchange, why error) error {
	x.fail(why, false)
	return nil
}
