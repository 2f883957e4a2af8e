package seeds

// Two hosts on the same LUNs: a failover pair, or a cluster that writes from both. They share one
// model, so a host that writes old bytes over its peer's is caught like any other wrong read.

import (
	"slices"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

// A guard is what keeps a pair's passive host from replaying.
type guard uint8

const (
	alone      guard = iota // There is one host.
	byIdling                // It does not write or flush while it keeps anything.
	byClosing               // Nothing has its devices open.
	byReadOnly              // It is set to read-only.
	byKeys                  // A host has registered a reservation key.
	bySharing               // Both hosts are active, and write with FUA.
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
		w.pair.guard = pick(w, byIdling, byClosing, byClosing, byReadOnly, byKeys, bySharing)
	}
	s := &w.settings
	s.Sharing, s.Unflushed, s.Fence, w.unfenced = "", initiator.UnflushedReplay, initiator.FenceLUNReset, false
	if w.pair.guard == byFencing && !w.oneIn(3) {
		s.Sharing = initiator.SharingExclusive // Only its preemption then keeps a host from replaying.
	}
	if w.pair.guard == bySharing {
		// A write that has failed may still land, and only its own host fences it.
		s.Sharing, s.Hold = initiator.SharingShared, initiator.DefaultHold
	}
}

func (w *world) pairEvents() []func(*world) {
	events := []func(*world){
		(*world).cut, (*world).disconnect, (*world).logout, (*world).silence, (*world).outage, (*world).stall,
		(*world).attention, (*world).maintain, (*world).rescan, (*world).strandWrite,
	}
	if w.pair.guard != bySharing {
		events = append(events, (*world).upgrade, (*world).upgrade)
	}
	if !w.crashes {
		events = append(events, (*world).restart, (*world).powerCut, (*world).powerCycleLUN, (*world).ambush)
	} else if w.pair.guard != bySharing {
		events = append(events, (*world).crash)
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
			return next.every(func(s initiator.DiskStatus) bool { return s.UnflushedBytes == 0 || w.pair.guard == byKeys })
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
		h.lossSerial[i] = d.Status().Loss.Serial
	}
	w.stir()
}

// endFailover leaves the old host active, if the faults have stopped before the other could take over.
func (w *world) endFailover() {
	if w.active != nil {
		return
	}
	for _, v := range w.volumes {
		v.lost = true // It may have given up what it kept, as the passive host.
	}
	w.activate(w.pair.cutOff)
}
