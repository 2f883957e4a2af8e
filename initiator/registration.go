package initiator

// A disk's key, and what follows when another host removes it.
//
//	none, withdrawn, preempted → claiming    Register is called
//	claiming                   → registered  one path is; the others follow by themselves (enrol.go)
//	registered                 → preempted   the LUN no longer lists the key
//	registered, preempted      → withdrawn   Unregister or Clear is called
//
// A target that has lost its registrations cannot be told from one on which they were cleared, so
// that too is a preemption.

import (
	"errors"
	"maps"
	"slices"
	"time"

	"srpd/initiator/internal/scsi"
)

// surveyEvery is how often the keys are read while this host has one, or a reservation is known to stand.
const surveyEvery = 5 * time.Second

// ErrPreempted fails the writes and flushes of a disk whose key another host has removed.
var ErrPreempted = errors.New("another host has removed this host's key")

// A KeyState says how a disk stands with its key. It is empty if the disk has never had one.
type KeyState string

// The states of a key.
const (
	KeyRegistered KeyState = "registered"
	KeyPreempted  KeyState = "preempted" // Writes fail until Register or Unregister is called.
	KeyWithdrawn  KeyState = "withdrawn" // This host has removed it.
)

// A Registration is what must be remembered of a disk's key from one run to the next.
type Registration struct {
	Key   Key
	State KeyState
	// Ports names the pairs of initiator and target port that are known to have been registered.
	Ports []string
}

// ReservationStatus is a disk's key, with what the LUN last said.
type ReservationStatus struct {
	Key   Key
	State KeyState
	Reservations
	// KeptOut says that the reservation keeps this host from writing.
	KeptOut bool
}

type reservation struct {
	Registration
	// claiming says that the key may be registered although the LUN does not list it.
	claiming bool
	// unsure names the ports that may have been registered just after a preemption.
	unsure []string

	seen     Reservations
	surveyAt time.Duration // Of the next; 0 means none.
	// A reset may go until resetBy, after keys that were read for it.
	resetAwaits bool
	resetBy     time.Duration

	exchange *exchange
	calls    []*reservationCall // The first is being served.
}

func (d *Disk) registered() bool { return d.reservation.State == KeyRegistered }
func (d *Disk) preempted() bool  { return d.reservation.State == KeyPreempted }

// ownKey is zero unless this host is registered.
func (d *Disk) ownKey() Key {
	if d.registered() {
		return d.reservation.Key
	}
	return 0
}

// Registrations returns what Options.Registrations should be in the next run. It includes the disks
// that have been closed, since their targets still have the keys.
func (in *Initiator) Registrations() map[DiskID]Registration {
	all := map[DiskID]Registration{}
	maps.Copy(all, in.registrations)
	for _, d := range in.disks {
		if r := d.reservation.Registration; r.Key != 0 {
			all[d.info.ID] = r
		}
		for _, c := range d.reservation.calls {
			if c.registers != 0 && !d.registered() {
				all[d.info.ID] = Registration{Key: c.registers, State: KeyRegistered}
			}
		}
	}
	return all
}

func (d *Disk) inheritKey() {
	d.reservation.Registration = d.in.registrations[d.info.ID]
	if delete(d.in.registrations, d.info.ID); d.registered() || d.preempted() {
		d.surveySoon()
	}
}

func (d *Disk) bequeathKey() {
	if d.registered() || d.preempted() {
		d.in.registrations[d.info.ID] = d.reservation.Registration
	}
}

func (d *Disk) setRegistration(next Registration) {
	r := &d.reservation
	r.Registration, r.claiming, r.resetAwaits, r.resetBy = next, false, false, 0
	for _, p := range d.paths {
		p.doubtRegistration()
	}
	d.surveySoon()
	d.in.changed.Soon()
}

func (d *Disk) surveySoon() {
	d.reservation.surveyAt = max(d.in.now(), 1)
	d.work.Soon()
}

// learnReservations takes in what a path that is known to lead to the disk has read.
func (d *Disk) learnReservations(now Reservations) {
	r := &d.reservation
	before := r.seen
	if r.seen, r.surveyAt = now, 0; !now.equal(before) {
		d.in.changed.Soon()
	}
	if d.registered() || d.preempted() || now.Type != 0 {
		r.surveyAt = d.in.now() + surveyEvery
	}
	switch {
	case !d.registered() || r.claiming:
	case len(now.Keys) == 0 && len(r.calls) > 0 && r.calls[0].clearSent:
		d.setRegistration(Registration{Key: r.Key, State: KeyWithdrawn})
	case now.Count(r.Key) == 0:
		d.notePreemption()
	case (now.Type != before.Type || now.Holder != before.Holder) && (now.Type.onePath() || before.Type.onePath()):
		for _, p := range d.paths {
			p.doubtRegistration()
		}
	}
}

func (d *Disk) notePreemption() {
	r := &d.reservation
	d.in.logf(LevelWarn, nil, d, "preempted: key %v is no longer registered (%v), so writes fail until it is registered again", r.Key, r.seen)
	d.setRegistration(Registration{Key: r.Key, State: KeyPreempted})
	d.refuseWrites()
}

// refuseWrites ends all that a preempted disk would otherwise write, now or when it is let back in.
func (d *Disk) refuseWrites() {
	if d.cache.kept.Len() > 0 || !d.cache.missing.Empty() || d.recovery.phase >= verifying {
		d.dropKept("this host was preempted")
	}
	q := &d.queues
	for n := q.writes.Len(); n > 0; n-- {
		q.writes.Pop().finish(ErrPreempted)
	}
	for n := q.retries.Len(); n > 0; n-- {
		if c := q.retries.Pop(); c.modifies() {
			c.finish(ErrPreempted)
		} else {
			q.retries.PushBack(c)
		}
	}
	if d.loss.stands() && d.flush.waiting.Any(func(r *Request) bool { return r.op == OpFlush && !r.own }) {
		d.lossReported()
	}
	d.failFlushes(Forever, ErrPreempted)
}

// conflicted reports whether it has dealt with a RESERVATION CONFLICT. A registered host believes one
// only when the reservation explains it: SCST gives them while an older session of the port lingers.
func (c *command) conflicted() bool {
	d, t := c.disk, c.trouble
	again := t.conflicted
	t.conflicted = true
	switch {
	case d.preempted() && (c.op != OpRead || c.request == nil):
	case !d.registered(), d.reservation.seen.keepsOut(d.ownKey()):
		d.surveySoon()
		return false
	default:
		if c.path.doubtRegistration(); again {
			c.path.enrolment.retryAt = d.in.now() + retrySoon
		}
	}
	c.again()
	return true
}

// noticeSense doubts the registration after a unit attention that may mean its end.
func (p *lunPath) noticeSense(sense scsi.Sense) {
	if d := p.disk; d != nil && d.registered() && (sense.Preempted() || sense.Reset()) {
		p.doubtRegistration()
	}
}

// mayReset has the keys read first, so that a host which has been fenced does not disturb its successor.
func (d *Disk) mayReset() bool {
	r := &d.reservation
	if !d.registered() {
		return true
	}
	allowed := d.in.now() < r.resetBy
	if r.resetBy = 0; !allowed && !r.resetAwaits {
		r.resetAwaits = true
		d.surveySoon()
	}
	return allowed
}

func (d *Disk) othersAmong(keys []uint64) bool {
	return slices.ContainsFunc(keys, func(k uint64) bool { return d.ownKey() == 0 || Key(k) != d.ownKey() })
}

func (d *Disk) reservationsBusy() bool {
	r := &d.reservation
	return r.surveyAt != 0 || len(r.calls) > 0 || r.exchange != nil
}

func (d *Disk) tickReservations(now time.Duration) {
	r := &d.reservation
	if d.reservationsBusy() && (len(r.calls) > 0 || r.exchange != nil || now >= r.surveyAt ||
		slices.ContainsFunc(d.paths, (*lunPath).needsEnrolling)) {
		d.work.Soon()
	}
}

// tendReservations starts the next exchange with the target.
func (d *Disk) tendReservations() {
	r := &d.reservation
	if !d.reservationsBusy() {
		return
	}
	if d.preempted() {
		d.refuseWrites()
	}
	d.expireCalls()
	if x := r.exchange; x != nil && !x.connected() {
		x.end()
	}
	if r.exchange != nil || d.recovery.phase == fencing || d.enrolNext() || d.serveCall() {
		return
	}
	if r.resetAwaits || r.surveyAt != 0 && d.in.now() >= r.surveyAt {
		if x := d.newExchange((*lunPath).knownToBeDisk); x != nil {
			forReset := r.resetAwaits
			x.survey(func(Reservations) {
				if forReset {
					r.resetAwaits, r.resetBy = false, d.in.now()+retrySoon
				}
				x.end()
			})
		}
	}
}

func (d *Disk) reservationStatus() ReservationStatus {
	r := &d.reservation
	return ReservationStatus{Key: r.Key, State: r.State, Reservations: r.seen, KeptOut: r.seen.keepsOut(d.ownKey())}
}
