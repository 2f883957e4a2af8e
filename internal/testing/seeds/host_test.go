package seeds

// A host is one srpd, and what an operator or the kernel does to it.

import (
	"hash/crc32"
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
	if w.pair.guard == byClosing {
		options.InUse = func(_ *initiator.Disk, answer func(bool)) {
			open := h == w.active
			w.clock.After(w.upTo(20*time.Millisecond), func() { answer(open) })
		}
	}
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
	if !v.hurt && !v.lost && !w.keysForbidReplay() && w.clock.Now()-w.began < w.settings.Hold {
		w.failf("lun %d reports a loss without cause: %s", v.number, loss.Reason)
	}
	h.lossSerial[v.id], v.lost = loss.Serial, true
	v.doubt()
}

func (w *world) rescan() {
	if r := w.route("rescan"); r.usable() {
		r.session.Rescan()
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

func (w *world) upgrade() { w.takeOver(pick(w, w.hosts...), true) }
func (w *world) crash()   { w.takeOver(pick(w, w.hosts...), false) }

// A record is what the daemon stores about a disk.
type record struct {
	info     initiator.Info
	left     initiator.Leftovers
	evidence initiator.Evidence
	homes    map[*route]initiator.Home
}

func (w *world) record(h *host, v *volume, orderly bool) record {
	d := h.disks[v.id]
	status := d.Status()
	rec := record{info: status.Info, evidence: d.Evidence(), homes: map[*route]initiator.Home{}}
	if orderly {
		rec.left = d.Leftovers()
	} else {
		rec.left.Lost = status.Lost || status.AtRisk
		for i := range rec.evidence.Witnesses {
			rec.evidence.Witnesses[i].Sure = false // The record is older than the last write.
		}
	}
	v.lost = v.lost || rec.left.Lost && !orderly
	number := pick(w, v.number, v.firstNumber) // The record may be out of date.
	for _, r := range h.allRoutes() {
		i := slices.IndexFunc(status.Paths, func(p initiator.PathStatus) bool { return p.Session == r.session })
		if i >= 0 || r != h.twinRoute {
			rec.homes[r] = initiator.Home{LUN: number, Unproven: (i < 0 || !status.Paths[i].Proven) && w.sabotage != noProof}
		}
	}
	return rec
}

func (w *world) takeOver(h *host, orderly bool) {
	if h.in == nil {
		return
	}
	w.note("fault: %s ends, orderly=%v", h.name, orderly)
	var records []record
	for _, v := range w.volumes {
		w.noticeLoss(h, v)
		w.checkWitnesses(h, v)
		records = append(records, w.record(h, v, orderly))
		h.disks[v.id], h.lossSerial[v.id] = nil, 0
	}
	old, twins := h.in, h.in.Twins()
	w.storeKeys(h, orderly)
	h.in, h.retired = nil, append(h.retired, old)
	old.Close(func() {
		w.clock.After(w.upTo(100*time.Millisecond), func() {
			w.note("%s takes over", h.name)
			w.connect(h, twins)
			for i, rec := range records {
				h.disks[i] = w.adopt(h, rec)
			}
		})
	})
}

func (w *world) adopt(h *host, rec record) *initiator.Disk {
	var homes []initiator.Home
	for _, r := range h.allRoutes() {
		if home, known := rec.homes[r]; known {
			home.Session = r.session
			homes = append(homes, home)
		}
	}
	d, err := h.in.Adopt(rec.info, homes, rec.left)
	if err != nil {
		w.failf("adopt: %v", err)
	}
	d.RestoreEvidence(rec.evidence)
	return d
}

var (
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
	blankSum   = crc32.Checksum(make([]byte, 512), castagnoli)
)

// checkWitnesses holds a lone host to the blocks that it says are on the medium for sure. It
// counts those that are enough to prove a path.
func (w *world) checkWitnesses(h *host, v *volume) (sure int) {
	if w.unfenced || len(w.hosts) > 1 || v.writeBackFails {
		return 0
	}
	for _, witness := range h.disks[v.id].Evidence().Witnesses {
		// A trim is not flushed, so a block that reads as zeroes may yet get its bytes back.
		if !witness.Sure || witness.Sum == blankSum && v.lun.Config().Thin {
			continue
		}
		if witness.Written && witness.Sum != blankSum && witness.Offset > 0 {
			sure++
		}
		if v.lun.PeekMedium(v.scratch, witness.Offset); crc32.Checksum(v.scratch[:512], castagnoli) != witness.Sum {
			w.failf("lun %d does not hold its witness at block %d", v.number, witness.Offset/int64(v.blockBytes))
		}
	}
	return sure
}

// vouch is the operator's word for a LUN whose witnesses have all been overwritten or lost.
func (w *world) vouch() {
	for _, h := range w.hosts {
		for _, v := range w.volumes {
			d := h.disks[v.id]
			if d == nil {
				continue
			}
			paths := d.Status().Paths
			if slices.ContainsFunc(paths, func(p initiator.PathStatus) bool {
				return p.LUN == v.number && strings.Contains(p.Reason, "not the data") && w.checkWitnesses(h, v) == 0
			}) && !slices.ContainsFunc(paths, func(p initiator.PathStatus) bool {
				return p.Proven && p.State == initiator.PathUp || h.twinRoute != nil && p.Session == h.twinRoute.session
			}) {
				err := d.Accept()
				w.note("lun %d: the operator of %s accepts it: %v", v.number, h.name, err)
			}
		}
	}
}
