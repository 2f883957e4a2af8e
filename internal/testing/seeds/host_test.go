package seeds

// A host is one srpd, and what an operator or the kernel does to it.

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

type host struct {
	name    string
	in      *initiator.Initiator // Nil during a takeover.
	retired []*initiator.Initiator
	routes  []*route
	// By volume. A disk is nil between two initiators.
	disks      []*initiator.Disk
	lossSerial []uint64
	lossStands []bool

	records    map[initiator.DiskID]*initiator.HeapRecord
	toldOf     map[*volume]bool // Its reservation.
	wrote      bool
	reported   reported
	twinRoute  *route // Nil until the host logs in to the twins' target.
	readOnly   bool
	storedKeys map[initiator.DiskID]initiator.Registration
}

// A route is one port, and a host's session on it.
type route struct {
	host     *host
	port     *sim.Port
	spec     initiator.Target
	session  *initiator.Session
	churning bool // The session is closing.
}

func (r *route) usable() bool { return r.host.in != nil && !r.churning }

func (h *host) allRoutes() []*route {
	if h.twinRoute == nil {
		return h.routes
	}
	return append(slices.Clone(h.routes), h.twinRoute)
}

func (w *world) settingsOf(h *host) initiator.Settings {
	s := w.settings
	s.ReadOnly = h.readOnly
	return s
}

func (w *world) connect(h *host, twins []initiator.Twin) {
	options := w.options
	options.Twins, options.Registrations = twins, h.storedKeys
	if w.trace != nil {
		options.Log = func(e initiator.Event) { w.trace("%s: %s", h.name, e.Message) }
	}
	if h.records == nil {
		h.records, h.toldOf = map[initiator.DiskID]*initiator.HeapRecord{}, map[*volume]bool{}
	}
	options.Record = func(id initiator.DiskID) initiator.RecordFile {
		h.records[id] = cmp.Or(h.records[id], &initiator.HeapRecord{})
		return h.records[id]
	}
	options.InUse = func(_ *initiator.Disk, answer func(bool)) {
		open := w.serves(h) || w.impostors || w.seed%2 == 0
		w.clock.After(w.upTo(20*time.Millisecond), func() { answer(open) })
	}
	h.followChanges(&options)
	h.in = initiator.New(w.clock, w.fabric, options)
	for _, r := range h.allRoutes() {
		r.session, r.churning = h.in.Connect(r.spec, w.settingsOf(h)), false
	}
}

// noticeLoss lets reads miss the writes that a disk says it has given up, if it has had cause to.
func (w *world) noticeLoss(h *host, v *volume) {
	if h.disks[v.id] == nil || !w.serves(h) {
		return
	}
	loss := h.disks[v.id].Status().Loss
	if loss.Serial == h.lossSerial[v.id] {
		return
	}
	if w.settings.CacheRule() == initiator.UnflushedFUA || !v.hurt && !v.lost && w.clock.Now()-w.began < w.settings.Hold {
		w.failf("lun %d reports a loss without cause: %s", v.number, loss.Reason)
	}
	h.lossSerial[v.id], h.lossStands[v.id], v.lost = loss.Serial, true, true
	v.doubt()
}

func (w *world) rescan() {
	if r := w.route("rescan"); r.usable() {
		r.session.Rescan(true)
	}
}

func (w *world) maintain() {
	if r := w.route("disabled"); r.usable() {
		r.session.SetEnabled(false)
		w.briefly(func() { w.enable(r) })
	}
}

func (w *world) enable(r *route) {
	if r.usable() {
		w.note("port %d: enabled", r.port.Index())
		r.session.SetEnabled(true)
	}
}

// replaceSession logs out of a port and in again. The first session stays, and so do the disks.
func (w *world) replaceSession() {
	r := w.route("session replaced")
	h, in := r.host, r.host.in
	if !r.usable() || r == h.routes[0] {
		return
	}
	r.churning = true
	r.session.Close(func() {
		if h.in == in {
			r.session, r.churning = in.Connect(r.spec, w.settingsOf(h)), false
		}
	})
}

// acknowledge is the operator's answer to a loss, which gives up the writes that it may have cost.
func (w *world) acknowledge(h *host, v *volume) {
	if w.noticeLoss(h, v); h.disks[v.id] != nil && h.disks[v.id].Status().Lost {
		v.flushFailed()
		h.disks[v.id].AcknowledgeLoss()
		h.lossStands[v.id] = false
	}
}

// kill is a stop too, but for the flush that a stop would try.
func (w *world) kill()      { w.takeOver(pick(w, w.hosts...), false) }
func (w *world) crashHost() { w.takeOver(pick(w, w.hosts...), true) }

// A stored is what the daemon's state folder says of a disk.
type stored struct {
	initiator.DiskStatus
	homes map[*route]initiator.LUN
}

func (w *world) store(h *host, v *volume) stored {
	s := stored{h.disks[v.id].Status(), map[*route]initiator.LUN{}}
	number := pick(w, v.number, v.firstNumber) // It may be out of date.
	for _, r := range h.allRoutes() {
		if slices.ContainsFunc(s.Paths, func(p initiator.PathStatus) bool { return p.Session == r.session }) {
			s.homes[r] = number
		}
	}
	return s
}

func (w *world) takeOver(h *host, rebooted bool) {
	if h.in == nil {
		return
	}
	w.crashed = w.crashed || rebooted
	w.note("fault: %s ends, rebooted=%v", h.name, rebooted)
	var all []stored
	for _, v := range w.volumes {
		w.noticeLoss(h, v)
		all = append(all, w.store(h, v))
		if rebooted && w.serves(h) {
			v.flushFailed() // No client is left to ask for a flush.
		}
		h.disks[v.id], h.lossSerial[v.id] = nil, 0
	}
	old, twins := h.in, h.in.Twins()
	w.storeKeys(h)
	h.in, h.retired = nil, append(h.retired, old)
	old.Close(func() {
		w.clock.After(w.upTo(100*time.Millisecond), func() {
			w.note("%s takes over", h.name)
			if rebooted {
				clear(h.records)
			}
			w.connect(h, twins)
			for i, s := range all {
				h.disks[i] = w.adopt(h, s, rebooted)
			}
		})
	})
}

func (w *world) adopt(h *host, s stored, rebooted bool) *initiator.Disk {
	var homes []initiator.Location
	for _, r := range h.allRoutes() {
		if lun, known := s.homes[r]; known {
			homes = append(homes, initiator.Location{Session: r.session, LUN: lun})
		}
	}
	d, err := h.in.Adopt(s.Info, s.Aliases, homes, initiator.Leftovers{Tracked: true})
	if err != nil {
		w.failf("adopt: %v", err)
	}
	if rebooted && s.Lost {
		d.RecordLoss(s.Loss.Reason)
	}
	return d
}

// vouch is the operator's word for a LUN that has moved, or that the peer has rewritten.
func (w *world) vouch() {
	for _, r := range w.routes {
		for _, v := range w.volumes {
			if !r.usable() {
				break
			}
			d := r.host.disks[v.id]
			for _, p := range r.session.Status().Paths {
				vetoed := strings.Contains(p.Reason, "none of the data")
				if p.LUN != v.number || !vetoed && (p.Disk == d || p.State != initiator.PathUnconfirmed && p.State != initiator.PathRefused) {
					continue
				}
				if vetoed && len(w.hosts) == 1 && !w.impostors && !w.unfenced && !v.hurt && !v.lost && !w.crashed {
					w.failf("lun %d is vetoed, though only this host writes it", v.number)
				}
				w.note("lun %d: the operator of %s accepts it: %v", v.number, r.host.name, d.Accept(r.session, p.LUN))
			}
		}
	}
}
