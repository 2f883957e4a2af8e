package seeds

// Two hosts on the same LUNs: a failover pair, or a cluster that writes from both. They share one
// model, so a host that writes old bytes over its peer's is caught like any other wrong read.

import (
	"slices"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

// A guard is what keeps a pair's hosts from overwriting each other.
type guard uint8

const (
	alone      guard = iota // There is one host.
	byDefault               // Nothing but the default settings, and that only one has clients.
	byReadOnly              // Both say "exclusive", and the passive one is set to read-only.
	bySharing               // Both hosts are active.
	byFencing               // The other host has preempted it.
)

type pair struct {
	guard guard
	// switching stops the clients, from the start of a failover until the other host has taken over.
	switching bool
	cutOff    *host
	fencer    fencer
}

// serves reports whether clients use the host.
func (w *world) serves(h *host) bool { return h == w.active || w.pair.guard == bySharing }

func (w *world) buildPair() {
	if w.pair.guard == alone {
		w.pair.guard = pick(w, byDefault, byDefault, byReadOnly, bySharing)
	}
	s := &w.settings
	s.Sharing, s.Fence, w.unfenced = "", initiator.FenceLUNReset, false
	if w.pair.guard == byReadOnly || w.pair.guard == byFencing && w.oneIn(2) {
		s.Sharing = initiator.SharingExclusive
	}
	if w.pair.guard == bySharing {
		// A write that has failed may still land, and only its own host fences it.
		s.Hold = initiator.DefaultHold
	}
}

func (w *world) pairEvents() []func(*world) {
	events := []func(*world){
		(*world).cut, (*world).disconnect, (*world).logout, (*world).silence, (*world).outage, (*world).stall,
		(*world).attention, (*world).maintain, (*world).rescan, (*world).strandWrite,
		(*world).restart, (*world).powerCut, (*world).powerCycleLUN, (*world).ambush, (*world).ambush,
	}
	if w.pair.guard != bySharing {
		events = append(events, (*world).kill, (*world).kill, (*world).unmount)
	}
	if w.pair.guard == byDefault {
		events = append(events, (*world).reserve, (*world).reserve)
	}
	if w.impostors && w.twins == nil {
		events = append(events, (*world).swapOffline, (*world).swapOffline)
	} else if w.pair.guard != bySharing {
		events = append(events, (*world).crashHost)
	}
	return events
}

func (w *world) planPair() {
	if w.pair.guard != bySharing {
		for range 1 + w.rand.IntN(3) {
			at := w.upTo(w.length)
			w.soon(at, w.stir)
			w.soon(at+w.upTo(20*time.Millisecond), w.failOver)
		}
	}
	if w.twins != nil {
		for _, h := range w.hosts {
			w.soon(w.upTo(w.length), func() { w.meetTwins(h) })
		}
	}
}

// when runs f as soon as ready is true, unless the faults stop first.
func (w *world) when(ready func() bool, f func()) {
	if ready() {
		f()
	} else {
		w.soon(5*time.Millisecond, func() { w.when(ready, f) })
	}
}

// failOver cuts the active host off with its last writes unflushed, and has the other take over.
// The old one comes back a little later.
func (w *world) failOver() {
	if w.pair.switching {
		return
	}
	old, next := w.hosts[0], w.hosts[1]
	if next == w.active {
		old, next = next, old
	}
	w.pair.switching = true
	if w.pair.guard == byFencing {
		w.fenceAndFailOver(old, next)
		return
	}
	// A request that is still open is resent on the host's return, as by any initiator.
	w.when(func() bool {
		return w.busy == 0 && old.every(func(s initiator.DiskStatus) bool { return s.State == initiator.DiskServing && !s.Unfenced })
	}, func() {
		w.note("fault: %s is cut off", old.name)
		for _, v := range w.volumes {
			w.noticeLoss(old, v)
			v.flushFailed()
		}
		w.active, w.pair.cutOff = nil, old
		w.isolate(old)
		if w.pair.guard == byReadOnly {
			w.setReadOnly(old, true)
		}
		w.when(func() bool {
			return next.every(func(s initiator.DiskStatus) bool { return s.UnflushedBytes == 0 })
		}, func() { w.activate(next) })
	})
}

func (h *host) every(holds func(initiator.DiskStatus) bool) bool {
	return !slices.ContainsFunc(h.disks, func(d *initiator.Disk) bool { return d == nil || !holds(d.Status()) })
}

func (w *world) isolate(h *host) {
	for _, r := range h.routes {
		r.port.SetWire(pick(w, sim.Silent, sim.Unplugged))
		r.port.Cut()
		w.briefly(func() { r.port.SetWire(sim.Open) })
	}
}

func (w *world) setReadOnly(h *host, on bool) {
	h.readOnly = on
	for _, r := range h.allRoutes() {
		if r.usable() {
			r.session.Configure(w.settingsOf(h))
		}
	}
}

func (w *world) activate(h *host) {
	w.note("%s is active", h.name)
	w.active, w.pair.switching = h, false
	w.setReadOnly(h, false)
	for i, d := range h.disks {
		d.AcknowledgeLoss() // What it lost as the passive host was excused when it was cut off.
		h.lossSerial[i], h.lossStands[i] = d.Status().Loss.Serial, false
	}
	w.stir()
}

// endFailover leaves the old host active, if the faults have stopped before the other could take over.
func (w *world) endFailover() {
	if w.active != nil {
		return
	}
	for _, v := range w.volumes {
		v.lost = w.settings.Sharing == initiator.SharingExclusive // It may have given up what it kept, as the passive host.
	}
	w.activate(w.pair.cutOff)
}

// unmount is the flush of a host that has come back to find its peer in charge.
func (w *world) unmount() {
	for _, h := range w.hosts {
		if d := h.disks[w.volume("the passive host flushes").id]; d != nil && !w.serves(h) {
			d.Flush(func(error) {})
		}
	}
}

// reserve has a third host take a LUN for a while, just as a write is stranded there.
func (w *world) reserve() {
	v := w.volume("reserved by a third host")
	w.strandWrite()
	w.soon(w.upTo(5*time.Millisecond), func() {
		if !v.reserved {
			v.reserved, v.hurt = true, true
			v.lun.Seize(0xcc, 1, byte(initiator.WriteExclusive))
			w.briefly(func() { w.release(v) })
		}
	})
}

func (w *world) release(v *volume) {
	if v.reserved {
		v.reserved, v.lun.Reservations = false, sim.Reservations{}
		for _, h := range w.hosts {
			delete(h.toldOf, v)
		}
	}
}

// checkReset allows none from a host that has only read, or that has just been told of a reservation.
func (w *world) checkReset(c sim.Command, v *volume) {
	if _, kind := v.lun.Reservations.Holder(); kind == 0 {
		w.release(v) // A restart of the target has ended it.
	}
	switch h := w.routes[c.Port.Index()].host; {
	case c.Op == sim.OpReserveIn && c.CDB[1] == 1 && v.reserved:
		h.toldOf[v] = true
	case c.Op != sim.OpLUNReset || w.pair.guard == byFencing:
	case !h.wrote:
		w.failf("wrong reset: %s has never written", h.name)
	case h.toldOf[v]:
		w.failf("wrong reset: %s knows that lun %d is reserved", h.name, v.number)
	}
}
