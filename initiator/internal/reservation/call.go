package reservation

// A call about reservations goes in rounds. Each reads the keys and the reservation, and then either
// ends the call or sends the one command that is still lacking.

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

// A Done hears the outcome of a call, never from inside it, with what the LUN said last.
type Done func(Reservations, error)

type call struct {
	done     Done
	deadline time.Duration
	// needsKey says that its commands must go by a path that is registered.
	needsKey bool
	// round returns nil if it has sent a command, or has to wait.
	round func(c *call, x *transaction, now Reservations) (outcome error)
	// served lists the paths that have answered a command which goes by each.
	// For a Register, it lists those whose lost ports may be registered again.
	served []*path.Path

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
	errSucceeded   = errors.New("succeeded")
	errOldWrites   = errors.New("the target still has writes from before the preemption")
	errRegistering = errors.New("a path is still being registered")
)

func (h *Host) enqueue(c *call, invalid error) {
	if h.g.Closed {
		invalid = env.ErrClosed
	}
	if invalid != nil {
		h.g.Sched.Defer(func() { c.done(Reservations{}, invalid) })
		return
	}
	c.deadline = h.g.Now() + callTimeouts*h.g.Policy.CommandTimeout
	h.calls = append(h.calls, c)
	h.g.Wake()
}

func (h *Host) endCall(c *call, err error) {
	if !slices.Contains(h.calls, c) {
		return
	}
	if h.calls[0] == c {
		if h.claiming {
			h.abandonClaim(c)
		}
		h.transaction = nil // It must send nothing more.
	}
	h.calls = env.Without(h.calls, c)
	if errors.Is(err, errSucceeded) {
		err = nil
	}
	seen := h.seen
	h.g.Sched.Defer(func() { c.done(seen, err) })
	h.g.Wake()
}

func (h *Host) expireCalls() {
	for _, c := range h.calls {
		switch {
		case h.g.Closed:
			h.endCall(c, env.ErrClosed)
		case h.g.Now() < c.deadline:
		case c.resetAfter != 0 && !c.wasReset:
			h.endCall(c, errors.New("the key is removed, but its writes may yet land: "+h.owner.HoldReason()))
		default:
			h.endCall(c, fmt.Errorf("timed out, and may or may not have taken effect: %w", cmp.Or(c.obstacle, errors.New("no path answers"))))
		}
	}
}

// serveCall reports whether it has begun a transaction.
func (h *Host) serveCall() bool {
	if len(h.calls) == 0 {
		return false
	}
	c := h.calls[0]
	if err := h.lacksKey(c); err != nil {
		h.endCall(c, err)
		return false
	}
	if h.claiming || h.AwaitsReset() {
		return false
	}
	others := len(c.served) > 0 && h.unserved(c)
	x := h.begin(func(p *path.Path) bool { return h.suits(c, p) && (!others || !slices.Contains(c.served, p)) })
	if x == nil {
		return false
	}
	x.failed = func(err error, final bool) {
		if c.unregisters && h.registered() && errors.Is(err, ErrNoReservations) {
			h.setRegistration(Registration{}) // Or the disk would wait for ever to be registered.
			err = errSucceeded
		}
		c.obstacle = err
		if final {
			h.endCall(c, err)
		}
	}
	x.readKeys(func(now Reservations) {
		err := h.lacksKey(c)
		if err == nil {
			err = c.round(c, x, now)
		}
		if err != nil {
			h.endCall(c, err)
		}
	})
	return true
}

func (h *Host) suits(c *call, p *path.Path) bool {
	return !c.needsKey || c.clearSent || h.port(p).registered
}

func (h *Host) unserved(c *call) bool {
	return h.g.Any(func(p *path.Path) bool {
		return (p.Responsive() || p.State() == path.Checking) && h.suits(c, p) && !slices.Contains(c.served, p)
	})
}

func (h *Host) lacksKey(c *call) error {
	switch {
	case !c.needsKey, h.registered(), c.clearSent && !h.Preempted():
		return nil
	case h.Preempted():
		return ErrPreempted
	}
	return ErrNoKey
}

// send ends the round with a command, unless the target has refused it for good.
func (c *call) send(x *transaction, out scsi.ReserveOut, succeeded func()) error {
	if c.refusal != nil {
		return c.refusal
	}
	out.Key = uint64(x.host.Key)
	// LIO can fail a command that has taken effect, so even a refusal is read back.
	x.failed = func(err error, final bool) {
		c.obstacle = err
		if final {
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
			x.host.Recheck(x.path)
			x.fail(fmt.Errorf("%w: the target refuses this host's key", ErrConflict), c.conflicts > maxConflicts)
		default:
			x.refused(r)
		}
	})
	return nil
}

// wait ends the round with nothing done.
func (c *call) wait(x *transaction, why error) error {
	x.fail(why, false)
	return nil
}
