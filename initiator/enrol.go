package initiator

// A path of a disk with a key carries I/O only once it is known to be registered, on this connection.
//
// Registering a path must never undo a preemption. So the path is first asked to change the key to
// itself, which a port that is not registered refuses. A port that once was registered is never
// registered again unasked. A new one is, if the LUN lists the key; but a preemption could come just
// before, so the port stays unsure until the LUN lists the key more often than unsure ports explain.

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"srpd/initiator/internal/scsi"
)

var (
	errPortLost = errors.New("the target does not take it for registered, as SCST does not until an older session has gone; " +
		"if this lasts, run 'srpd reservation register'")
	errPortTaken = fmt.Errorf("%w: this host's port is registered under another key; register and unregister that one if it is "+
		"this host's, or else give each host an ACL of its own on the target", ErrConflict)
	errPortUnsure = errors.New("its registration cannot be told from one made after a preemption until another path is up")
	errNotHolder  = errors.New("the reservation admits only the path that took it")
)

type enrolment struct {
	registered bool
	admitted   bool  // No reservation of this host's own keeps the path out.
	asked      bool  // Register lets it be registered again, once.
	problem    error // Why the latest try did not admit it.
	serial     int   // Voids the answers to earlier questions.
	retryAt    time.Duration
	quietUntil time.Duration // No exchange begins before.
}

func (p *lunPath) enrolled() bool { return p.enrolment.admitted || !p.disk.registered() }

func (p *lunPath) needsEnrolling() bool {
	return !p.enrolled() && p.responsive() && p.veto.state != vetoed
}

func (p *lunPath) awaitsFirstTry() bool { return p.needsEnrolling() && p.enrolment.problem == nil }

func (p *lunPath) doubtRegistration() {
	p.enrolment = enrolment{serial: p.enrolment.serial + 1}
	p.Wake()
}

// enrolNext reports whether it has begun an exchange.
func (d *Disk) enrolNext() bool {
	r, now := &d.reservation, d.in.now()
	if !d.registered() && len(r.unsure) > 0 {
		return d.withdrawUnsure()
	}
	x := d.newExchange(func(p *lunPath) bool {
		return !p.enrolled() && now >= p.enrolment.retryAt
	})
	if x == nil {
		return false
	}
	e := &enrolling{exchange: x, key: r.Key, ports: x.path.ports(), serial: x.path.enrolment.serial}
	x.failed = e.putOff
	e.probe()
	return true
}

type enrolling struct {
	*exchange
	key    Key
	ports  string
	serial int
}

func (e *enrolling) putOff(problem error, final bool) {
	d, state := e.disk, &e.path.enrolment
	if e.end(); !d.registered() {
		return
	}
	if state.retryAt = d.in.now() + retrySoon; state.problem != nil {
		state.retryAt = d.in.now() + retryLate
	}
	if state.problem == nil || state.problem.Error() != problem.Error() {
		d.in.changed.Soon()
	}
	if state.problem = problem; final && d.reservation.claiming {
		d.claimRefused(problem)
	}
}

// survey goes on only while the disk has its key.
func (e *enrolling) survey(then func(Reservations)) {
	e.exchange.survey(func(now Reservations) {
		if e.disk.ownKey() == e.key {
			then(now)
		} else {
			e.end()
		}
	})
}

func (e *enrolling) probe() {
	r := &e.disk.reservation
	e.register(e.key, e.key, func(result scsi.Result) {
		switch known := slices.Contains(r.Ports, e.ports); {
		case result.Action() == scsi.Done && (known || r.claiming):
			e.accept()
		case result.Action() == scsi.Done:
			e.markUnsure()
			e.vouch(false)
		case result.Status == scsi.ReservationConflict:
			e.survey(func(now Reservations) { e.join(now, known) })
		case known && result.Action() != scsi.Unsupported && e.path.enrolment.problem != nil:
			// LIO fails this when it cannot store its keys. The LUN's list, and its conflicts, must then do.
			e.accept()
		default:
			e.refused(result)
		}
	})
}

func (e *enrolling) markUnsure() {
	r := &e.disk.reservation
	r.unsure = append(without(r.unsure, e.ports), e.ports)
}

// join registers a port that is not.
func (e *enrolling) join(now Reservations, known bool) {
	r := &e.disk.reservation
	switch listed := now.Count(e.key); {
	case known && !e.path.enrolment.asked:
		e.putOff(errPortLost, false)
		return
	case r.claiming:
	case listed <= len(without(r.unsure, e.ports)), !known && e.disk.knownPortsInDoubt():
		e.putOff(errPortUnsure, false)
		return
	}
	sure, unsure := r.Ports, r.unsure
	r.Ports, e.path.enrolment.asked = without(r.Ports, e.ports), false
	e.markUnsure()
	e.register(0, e.key, func(result scsi.Result) {
		switch {
		case result.Action() == scsi.Done && r.claiming:
			e.accept()
		case result.Action() == scsi.Done && known && !slices.ContainsFunc(e.disk.paths, (*lunPath).enrolled):
			// It had been removed, whatever the list says. The writes that waited must fail before the call goes on.
			e.end()
			e.disk.notePreemption()
		case result.Action() == scsi.Done:
			e.vouch(true)
		case result.Status == scsi.ReservationConflict:
			r.Ports, r.unsure = sure, unsure
			e.putOff(errPortTaken, now.Count(e.key) == 0) // Otherwise an older session may have the registration.
		default:
			e.refused(result)
		}
	})
}

// knownPortsInDoubt reports whether some that are up have yet to show that they are registered, and
// none has. The key in the list may then be one that an earlier process added just after a preemption.
func (d *Disk) knownPortsInDoubt() bool {
	known := func(p *lunPath) bool { return p.aboutToServe() && slices.Contains(d.reservation.Ports, p.ports()) }
	return slices.ContainsFunc(d.paths, known) && !slices.ContainsFunc(d.paths, func(p *lunPath) bool { return p.enrolment.registered })
}

// vouch decides about a port that is registered, and unsure. added says that it has only just been.
func (e *enrolling) vouch(added bool) {
	d, r := e.disk, &e.disk.reservation
	e.survey(func(now Reservations) {
		switch listed := now.Count(e.key); {
		case listed > len(r.unsure), listed > 0 && !added && len(r.Ports) == 0:
			e.accept()
		case listed == 1 && added:
			e.end()
			d.notePreemption()
		default:
			e.askSurePort()
		}
	})
}

// askSurePort is for a count that shows nothing, as when a target takes two ports for one.
func (e *enrolling) askSurePort() {
	d, p, ports, serial := e.disk, e.path, e.ports, e.serial
	e.putOff(errPortUnsure, false)
	x := d.newExchange(func(o *lunPath) bool { return slices.Contains(d.reservation.Ports, o.ports()) })
	if x == nil {
		return
	}
	x.register(e.key, e.key, func(result scsi.Result) {
		switch x.end(); {
		case p.disk != d || p.enrolment.serial != serial:
		case result.Action() == scsi.Done:
			d.notePorts(ports)
			p.doubtRegistration()
		case result.Status == scsi.ReservationConflict && d.reservation.seen.Count(e.key) == 1:
			d.notePreemption()
		}
	})
}

func (d *Disk) notePorts(ports string) {
	r := &d.reservation
	if r.unsure, r.claiming = without(r.unsure, ports), false; !slices.Contains(r.Ports, ports) {
		r.Ports = append(slices.Clone(r.Ports), ports)
		d.in.changed.Soon()
	}
}

func (e *enrolling) accept() {
	e.disk.notePorts(e.ports)
	e.survey(func(now Reservations) {
		if !now.Type.onePath() || now.Holder != e.key {
			e.admit(true)
			return
		}
		// The holder may repeat its RESERVE, and no other port can.
		e.send(scsi.ReserveOut{Action: scsi.Reserve, Type: byte(now.Type), Key: uint64(e.key)}, func(result scsi.Result) {
			if result.Action() == scsi.Done || result.Status == scsi.ReservationConflict {
				e.admit(result.Action() == scsi.Done)
			} else {
				e.refused(result)
			}
		})
	})
}

func (e *enrolling) admit(admitted bool) {
	p := e.path
	if e.end(); p.enrolment.serial != e.serial {
		return
	}
	if p.enrolment.registered = true; !admitted {
		e.putOff(errNotHolder, false)
		return
	}
	if p.enrolment.admitted, p.enrolment.problem = true, nil; !p.info.Mode.CacheKnown {
		p.inspectSoon() // A reservation may have kept MODE SENSE out.
	}
	e.disk.in.changed.Soon()
}

// withdrawUnsure removes a registration that may have been made for a key which the disk no longer has.
func (d *Disk) withdrawUnsure() bool {
	r := &d.reservation
	x := d.newExchange(func(p *lunPath) bool { return slices.Contains(r.unsure, p.ports()) })
	if x == nil {
		return false
	}
	x.register(r.Key, 0, func(result scsi.Result) {
		if result.Action() != scsi.Done && !definite(result) {
			x.refused(result)
			return
		}
		r.unsure = without(r.unsure, x.path.ports())
		d.surveySoon()
		x.end()
	})
	return true
}
