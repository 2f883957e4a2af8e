package seeds

// A pair that fences with reservations. A failover waits for nothing: the old host is preempted with
// its requests open, and from the moment that Preempt succeeds none of them may touch the LUN.

import (
	"errors"
	"slices"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

type fencer struct {
	kind initiator.ReservationType
	// fenced holds, by volume, the host that has been preempted and has not asked to come back.
	fenced []*host
}

func (w *world) keyOf(h *host) initiator.Key { return initiator.Key(0xa1 + slices.Index(w.hosts, h)) }

func (w *world) startFencing() {
	f := &w.pair.fencer
	f.kind = pick(w, initiator.WriteExclusiveRegistrantsOnly, initiator.WriteExclusiveRegistrantsOnly,
		initiator.ExclusiveAccessRegistrantsOnly, initiator.WriteExclusiveAllRegistrants)
	f.fenced = make([]*host, len(w.volumes))
	for _, r := range w.routes[len(w.hosts):] {
		r.session.SetEnabled(w.oneIn(2)) // Some paths are registered only later.
	}
	left := len(w.hosts)
	for _, h := range w.hosts {
		w.unfence(h, func() { left-- })
	}
	w.await("both hosts are registered", func() bool { return left == 0 })
	w.insist(pick(w, w.hosts...), func(d *initiator.Disk, _ *volume, done initiator.ReservationDone) { d.Reserve(f.kind, done) }, nil, func() { left++ })
	w.await("the LUNs are reserved", func() bool { return left == 1 })
	w.clock.RunUntil(100*time.Millisecond, w.broken) // No hold time has begun before the faults do.
	for _, v := range w.volumes {
		v.lun.Written = func(p *sim.Port) {
			if h := w.routes[p.Index()].host; h == f.fenced[v.id] {
				w.failf("wrong data: %s wrote lun %d after it was fenced", h.name, v.number)
			}
		}
	}
}

// insist repeats a call on each volume until it succeeds, as a cluster manager does.
func (w *world) insist(h *host, call func(*initiator.Disk, *volume, initiator.ReservationDone), each func(*volume), then func()) {
	left := len(w.volumes)
	for _, v := range w.volumes {
		var try func()
		again := func() { w.clock.After(20*time.Millisecond, try) }
		try = func() {
			if h.disks[v.id] == nil {
				again()
				return
			}
			call(h.disks[v.id], v, func(_ initiator.Reservations, err error) {
				w.note("%s: lun %d: the call ends: %v", h.name, v.number, err)
				if errors.Is(err, initiator.ErrNoReservations) || errors.Is(err, initiator.ErrBadRequest) {
					w.failf("%s: %v", h.name, err)
				} else if err != nil {
					again()
					return
				}
				if each != nil {
					each(v)
				}
				if left--; left == 0 {
					then()
				}
			})
		}
		try()
	}
}

func (w *world) unfence(h *host, then func()) {
	w.insist(h, func(d *initiator.Disk, v *volume, done initiator.ReservationDone) {
		if f := &w.pair.fencer; f.fenced[v.id] == h {
			f.fenced[v.id] = nil
		}
		d.Register(w.keyOf(h), done)
		h.storedKeys = h.in.Registrations()
	}, func(*volume) { // The daemon stores them before and after.
		if h.in != nil {
			h.storedKeys = h.in.Registrations()
		}
	}, then)
}

func (w *world) fenceAndFailOver(old, next *host) {
	w.note("fault: %s is to be fenced", old.name)
	var orphans []*client
	for _, v := range w.volumes {
		w.noticeLoss(old, v)
		v.flushFailed()
		for _, c := range v.clients {
			if c.busy && !c.orphaned {
				c.orphaned, orphans = true, append(orphans, &client{volume: v, change: c.change})
			}
		}
	}
	if w.active = nil; w.oneIn(2) {
		w.isolate(old)
	}
	for _, r := range old.routes {
		w.soon(w.upTo(pick(w, 20*time.Millisecond, 100*time.Millisecond)), func() { w.enable(r) })
	}
	fence := func(d *initiator.Disk, _ *volume, done initiator.ReservationDone) {
		d.Preempt(w.keyOf(old), w.pair.fencer.kind, done)
	}
	fenced := func(v *volume) {
		w.pair.fencer.fenced[v.id] = old
		for _, c := range orphans {
			if c.volume == v && c.change != nil {
				v.finish(c.change, false, false)
			}
		}
	}
	w.unfence(next, func() { w.insist(next, fence, fenced, func() { w.activateOnceOpen(next) }) })
}

func (w *world) activateOnceOpen(h *host) {
	if h.in == nil {
		w.clock.After(time.Millisecond, func() { w.activateOnceOpen(h) })
	} else {
		w.activate(h)
	}
}

// storeKeys may leave them out of date after a crash.
func (w *world) storeKeys(h *host) {
	if w.pair.guard == byFencing && w.oneIn(2) {
		h.storedKeys = h.in.Registrations()
	}
}

// auditFencing has each fenced host find out by itself, and stay out until it asks to come back.
func (w *world) auditFencing() {
	w.await("the failover ends", func() bool { return w.active != nil })
	h := w.pair.fencer.fenced[0]
	if h == nil {
		return
	}
	for i, d := range h.disks {
		w.poll("the fenced host knows", func() bool {
			return d.Status().Reservation.State == initiator.KeyPreempted && w.volumes[i].lun.Reservations.Count(uint64(w.keyOf(h))) == 0
		})
	}
	back := false
	w.unfence(h, func() { back = true })
	w.await("the fenced host is back", func() bool { return back })
}
