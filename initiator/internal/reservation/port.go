package reservation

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

	"srpd/initiator/internal/env"
	"srpd/initiator/internal/path"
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

// A port is the record of one path, on this connection.
type port struct {
	registered bool
	admitted   bool  // No reservation of this host's own keeps the path out.
	problem    error // Why the latest try did not admit it.
	retryAt    time.Duration
	quietUntil time.Duration // No transaction begins before.
}

func (h *Host) port(p *path.Path) *port { return h.records.Of(h.g, p) }

func (h *Host) admitted(p *path.Path) bool { return !h.registered() || h.port(p).admitted }

func (h *Host) needsRegistering(p *path.Path) bool {
	return !h.admitted(p) && p.Responsive() && p.AboutToServe()
}

func (h *Host) awaitsFirstTry(p *path.Path) bool {
	return h.needsRegistering(p) && h.port(p).problem == nil
}

// Recheck keeps I/O off a path until it has shown again that it is registered.
func (h *Host) Recheck(p *path.Path) {
	h.records.Forget(p)
	p.Wake()
}

// PortStatus says whether the key is known to be registered by a path, and whether and why the path waits for that.
func (h *Host) PortStatus(p *path.Path) (registered, waits bool, problem error) {
	return h.port(p).registered, !h.admitted(p), h.port(p).problem
}

// registerNext reports whether it has begun a transaction.
func (h *Host) registerNext() bool {
	now := h.g.Now()
	if !h.registered() && h.pending().unsure() > 0 {
		return h.withdrawUnsure()
	}
	x := h.begin(func(p *path.Path) bool {
		return !h.admitted(p) && now >= h.port(p).retryAt
	})
	if x == nil {
		return false
	}
	e := &registering{transaction: x, key: h.Key, ports: portsOf(x.path), record: h.port(x.path)}
	x.failed = func(err error, final bool) {
		if final || !h.asked(x.path) { // The call that has asked waits for a try that gets an answer.
			e.putOff(err, final)
		}
	}
	e.probe()
	return true
}

type registering struct {
	*transaction
	key    Key
	ports  string
	record *port
}

func (e *registering) putOff(problem error, final bool) {
	h, state := e.host, e.host.port(e.path)
	e.end()
	if !h.registered() {
		return
	}
	state.retryAt = h.g.Now() + env.RetrySoon
	if state.problem != nil {
		state.retryAt = h.g.Now() + env.RetryLate
	}
	if state.problem == nil || state.problem.Error() != problem.Error() {
		h.g.Changed.Soon()
	}
	state.problem = problem
	if final && h.claiming {
		h.claimRefused(problem)
	}
}

// readKeys goes on only while the disk has its key.
func (e *registering) readKeys(then func(Reservations)) {
	e.transaction.readKeys(func(now Reservations) {
		if e.host.ownKey() == e.key {
			then(now)
		} else {
			e.end()
		}
	})
}

func (e *registering) probe() {
	h := e.host
	e.register(e.key, e.key, func(result scsi.Result) {
		switch {
		case result.Action() == scsi.Done && (slices.Contains(h.Ports, e.ports) || h.claiming):
			e.accept()
		case result.Action() == scsi.Done:
			h.pending().setUnsure(e.ports, true)
			e.settle(false)
		case result.Status == scsi.ReservationConflict:
			e.readKeys(e.join)
		default:
			e.refused(result)
		}
	})
}

// join registers a port that is not.
func (e *registering) join(now Reservations) {
	h := e.host
	known := slices.Contains(h.Ports, e.ports) && !h.pending().restoring() // The list may be from before a kill.
	wasUnsure, othersUnsure := h.pending().isUnsure(e.ports), h.pending().unsure()
	if wasUnsure {
		othersUnsure--
	}
	switch {
	case known && !h.asked(e.path):
		e.putOff(errPortLost, false)
		return
	case h.claiming, h.pending().restoring():
	case now.Count(e.key) <= othersUnsure, !known && h.knownPortsUnsure():
		e.putOff(errPortUnsure, false)
		return
	}
	sure := h.Ports
	h.Ports = env.Without(h.Ports, e.ports)
	h.pending().setUnsure(e.ports, true)
	e.register(0, e.key, func(result scsi.Result) {
		switch {
		case result.Action() == scsi.Done && h.claiming:
			e.accept()
		case result.Action() == scsi.Done && known && !h.g.Any(h.admitted):
			// It had been removed, whatever the list says. The writes that waited must fail before the call goes on.
			e.end()
			h.notePreemption()
		case result.Action() == scsi.Done:
			e.settle(true)
		case result.Status == scsi.ReservationConflict:
			h.Ports = sure
			h.pending().setUnsure(e.ports, wasUnsure)
			e.putOff(errPortTaken, now.Count(e.key) == 0) // Otherwise an older session may have the registration.
		default:
			e.refused(result)
		}
	})
}

// knownPortsUnsure reports whether some that are up have yet to show that they are registered, and none
// has. It covers for a list of unsure ports that has gone with a reboot.
func (h *Host) knownPortsUnsure() bool {
	known := func(p *path.Path) bool { return p.AboutToServe() && slices.Contains(h.Ports, portsOf(p)) }
	return h.g.Any(known) && !h.g.Any(func(p *path.Path) bool { return h.port(p).registered })
}

// settle decides about a port that is registered, and unsure. added says that it has only just been.
func (e *registering) settle(added bool) {
	h := e.host
	e.readKeys(func(now Reservations) {
		switch listed := now.Count(e.key); {
		case h.neverListed && !h.pending().claimed() && now.Type != 0 && now.Holder != e.key:
			// A reboot has taken the record, and the key may have been restored just after a fence.
			e.end()
			h.notePreemption()
		case listed > h.pending().unsure(), listed > 0 && (h.pending().restoring() || !added && len(h.Ports) == 0):
			e.accept()
		case listed == 1 && added:
			e.end()
			h.notePreemption()
		default:
			e.askSurePort()
		}
	})
}

// askSurePort is for a count that shows nothing, as when a target takes two ports for one.
func (e *registering) askSurePort() {
	h, p := e.host, e.path
	e.putOff(errPortUnsure, false)
	x := h.begin(func(o *path.Path) bool { return slices.Contains(h.Ports, portsOf(o)) })
	if x == nil {
		return
	}
	x.register(e.key, e.key, func(result scsi.Result) {
		x.end()
		switch {
		case h.port(p) != e.record:
		case result.Action() == scsi.Done:
			h.notePorts(e.ports)
			h.Recheck(p)
		case result.Status == scsi.ReservationConflict && h.seen.Count(e.key) == 1:
			h.notePreemption()
		}
	})
}

func (h *Host) notePorts(ports string) {
	h.claiming, h.neverListed = false, false
	h.pending().setUnsure(ports, false)
	h.pending().setRestoring(false)
	if !slices.Contains(h.Ports, ports) {
		h.Ports = append(slices.Clone(h.Ports), ports)
		h.g.Changed.Soon()
	}
}

func (e *registering) accept() {
	e.host.notePorts(e.ports)
	e.readKeys(func(now Reservations) {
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

func (e *registering) admit(admitted bool) {
	p, record := e.path, e.record
	e.end()
	if e.host.port(p) != record {
		return
	}
	record.registered = true
	if !admitted {
		e.putOff(errNotHolder, false)
		return
	}
	record.admitted, record.problem = true, nil
	if !p.Info().Mode.CacheKnown {
		p.InspectSoon() // A reservation may have kept MODE SENSE out.
	}
	e.host.g.Changed.Soon()
}

// withdrawUnsure removes a registration that may have been made for a key which the disk no longer has.
func (h *Host) withdrawUnsure() bool {
	x := h.begin(func(p *path.Path) bool { return h.pending().isUnsure(portsOf(p)) })
	if x == nil {
		return false
	}
	x.register(h.Key, 0, func(result scsi.Result) {
		if result.Action() != scsi.Done && !result.Definite() {
			x.refused(result)
			return
		}
		h.pending().setUnsure(portsOf(x.path), false)
		h.readSoon()
		x.end()
	})
	return true
}
