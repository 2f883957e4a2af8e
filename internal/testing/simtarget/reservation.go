package simtarget

// Persistent reservations. A registration belongs to an initiator port ID on one target port, and a
// command meets the reservation when it arrives: PREEMPT leaves the victim's commands running.

import (
	"slices"
	"time"

	"srpd/initiator"
)

// OpReserveOut is PERSISTENT RESERVE OUT.
const OpReserveOut Op = 0x5f

// scstLingers is how long SCST takes to free an idle session.
const scstLingers = 400 * time.Millisecond

// Service actions.
const (
	ActionRegister = iota
	ActionReserve
	ActionRelease
	ActionClear
	ActionPreempt
)

var (
	senseCleared    = Sense{Key: 6, ASC: 0x2a, ASCQ: 0x03}
	senseReleased   = Sense{Key: 6, ASC: 0x2a, ASCQ: 0x04}
	sensePreempted  = Sense{Key: 6, ASC: 0x2a, ASCQ: 0x05}
	senseBadRelease = Sense{Key: 5, ASC: 0x26, ASCQ: 0x04}
)

type registrant struct {
	port      *Port
	initiator initiator.PortID
	key       uint64
}

// Reservations are those of one LUN.
type Reservations struct {
	// NoPersist refuses APTPL.
	NoPersist bool
	// NoFolder fails each REGISTER after it has taken effect, as LIO does without its folder for keys.
	NoFolder bool
	// CannotStore does so with an error that does not show it.
	CannotStore bool

	registrants []*registrant
	holder      *registrant
	kind        byte
	persist     bool
	generation  uint32
}

// Count says how many ports are registered under a key.
func (r *Reservations) Count(key uint64) (n int) {
	for _, g := range r.registrants {
		if g.key == key {
			n++
		}
	}
	return n
}

// Holder gives the reservation. Its type is 0 if there is none.
func (r *Reservations) Holder() (key uint64, kind byte) {
	if r.holder != nil && !r.heldByAll() {
		key = r.holder.key
	}
	return key, r.kind
}

// Seize is a host outside the simulation that registers a key and preempts the victim.
func (l *LUN) Seize(key, victim uint64, kind byte) {
	g := &registrant{key: key}
	l.Reservations.generation++
	l.Reservations.registrants = append(l.Reservations.registrants, g)
	if l.preempt(g, victim, kind); l.Reservations.kind == 0 {
		l.Reservations.holder, l.Reservations.kind = g, kind
	}
}

// Forget silently removes the registrations on one target port.
func (r *Reservations) Forget(p *Port) {
	r.registrants = slices.DeleteFunc(r.registrants, func(g *registrant) bool { return g.port == p })
}

func (r *Reservations) heldByAll() bool { return r.kind >= 7 }

func (r *Reservations) holds(g *registrant) bool {
	return g != nil && r.kind != 0 && (g == r.holder || r.heldByAll())
}

func (r *Reservations) losePower() {
	r.generation = 0
	if !r.persist || r.NoFolder {
		r.registrants, r.holder, r.kind = nil, nil, 0
	}
}

func (k *task) registration() *registrant {
	for _, g := range k.lun.Reservations.registrants {
		if g.port == k.Port && g.initiator == k.channel.nexus.initiator {
			return g
		}
	}
	return nil
}

// registrant is nil on SCST until the port's older sessions have gone.
func (k *task) registrant() *registrant {
	ch, t := k.channel, k.Port.target
	if t.config.Kind == SCST && (t.fabric.sched.Now() < ch.nexus.lingersUntil ||
		slices.ContainsFunc(t.tasks, func(o *task) bool { return o.channel.nexus == ch.nexus && o.channel.conn.id < ch.conn.id })) {
		return nil
	}
	return k.registration()
}

func (k *task) conflicts() bool {
	if k.lun == nil || k.lun.Reservations.kind == 0 {
		return false
	}
	r, g := &k.lun.Reservations, k.registrant()
	switch {
	case r.holds(g), g != nil && r.kind >= 5:
		return false
	case k.Op.Modifies():
		return true
	case r.kind == 3 || r.kind == 6 || r.kind == 8:
		return k.Op.IsMedia() || k.Op == OpModeSense6
	}
	return k.Op == OpSyncCache && k.Port.target.config.Kind == SCST
}

func (l *LUN) readReservation() []byte {
	key, kind := l.Reservations.Holder()
	if kind == 0 {
		return make([]byte, 8)
	}
	return append(be.AppendUint64(be.AppendUint64(nil, 16), key), 0, 0, 0, 0, 0, kind, 0, 0)
}

func (k *task) reserveOut() (Status, Sense) {
	if len(k.data) != 24 || be.Uint32(k.CDB[5:]) != 24 {
		return StatusCheck, k.misuse("the parameter list is not 24 bytes")
	}
	l, r, g := k.lun, &k.lun.Reservations, k.registrant()
	action, kind, key, actionKey := k.CDB[1], k.CDB[2], be.Uint64(k.data), be.Uint64(k.data[8:])
	switch {
	case action > ActionPreempt:
		return StatusCheck, k.misuse("PREEMPT AND ABORT can crash SCST, and REGISTER AND IGNORE undoes a preemption")
	case action == ActionRegister && k.data[20]&1 != 0 && r.NoPersist:
		return StatusCheck, SenseBadParameter
	case action == ActionRegister && key == 0 && k.registration() == nil:
		if r.persist = k.data[20]&1 != 0; actionKey != 0 {
			r.registrants = append(r.registrants, &registrant{k.Port, k.channel.nexus.initiator, actionKey})
		}
	case g == nil || g.key != key:
		return StatusConflict, Sense{}
	case action == ActionRegister:
		if r.persist, g.key = k.data[20]&1 != 0, actionKey; actionKey == 0 {
			r.registrants = without(r.registrants, g)
			if g == r.holder && !r.heldByAll() || len(r.registrants) == 0 {
				l.release(g)
			}
		}
	case action == ActionReserve && r.kind == 0:
		r.holder, r.kind = g, kind
	case action == ActionReserve && (!r.holds(g) || kind != r.kind), action == ActionPreempt && r.Count(actionKey) == 0:
		return StatusConflict, Sense{}
	case action == ActionRelease && r.holds(g) && kind != r.kind:
		return StatusCheck, senseBadRelease
	case action == ActionRelease && r.holds(g):
		l.release(g)
	case action == ActionClear:
		l.tellOthers(g, senseCleared)
		r.registrants, r.holder, r.kind = nil, nil, 0
	case action == ActionPreempt:
		l.preempt(g, actionKey, kind)
	}
	if action != ActionReserve && action != ActionRelease {
		r.generation++
	}
	switch {
	case action == ActionRegister && r.NoFolder:
		return StatusCheck, SenseBackendFailed
	case action == ActionRegister && r.CannotStore:
		return StatusCheck, SenseHardwareError
	}
	return StatusGood, Sense{}
}

func (l *LUN) release(by *registrant) {
	r := &l.Reservations
	if r.kind >= 5 {
		l.tellOthers(by, senseReleased)
	}
	r.holder, r.kind = nil, 0
}

func (l *LUN) preempt(by *registrant, victim uint64, kind byte) {
	r := &l.Reservations
	if holder, _ := r.Holder(); holder == victim && r.kind != 0 {
		r.holder, r.kind = by, kind
	}
	r.registrants = slices.DeleteFunc(r.registrants, func(g *registrant) bool {
		gone := g.key == victim && g != by
		if gone && g.port != nil && g.port.target.config.Kind != SCST {
			g.tell(l, sensePreempted)
		}
		return gone
	})
}

func (l *LUN) tellOthers(than *registrant, s Sense) {
	for _, g := range l.Reservations.registrants {
		if g != than && g.port != nil {
			g.tell(l, s)
		}
	}
}

func (g *registrant) tell(l *LUN, s Sense) {
	for _, n := range g.port.nexuses {
		if n.initiator == g.initiator {
			n.raise(l, s)
		}
	}
}
