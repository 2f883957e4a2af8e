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
	// probeWanted says that recovery waits for the keys, which then count until freshUntil.
	probeWanted bool
	freshUntil  time.Duration
	// reservedOldStyle says that the probe met a SCSI-2 reservation.
	reservedOldStyle bool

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
	r.Registration, r.claiming, r.freshUntil = next, false, 0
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
	d.refuseWrites(ErrPreempted)
}

// refuseWrites ends all that the disk would otherwise write when it is let back in, over another host's data.
func (d *Disk) refuseWrites(err error) {
	if d.record.Log.Len() > 0 || d.kept.suspect || d.recovery.phase == replaying {
		d.dropKept(err.Error())
	}
	q := &d.queues
	for n := q.writes.Len(); n > 0; n-- {
		q.writes.Pop().finish(err)
	}
	for n := q.retries.Len(); n > 0; n-- {
		if c := q.retries.Pop(); c.modifies() {
			c.finish(err)
		} else {
			q.retries.PushBack(c)
		}
	}
	d.failCommits(Forever, err)
	if d.preempted() {
		d.failFlushes(Forever, err)
	}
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

// keysAreFresh reports whether the keys have just been read, and if not has that done.
func (d *Disk) keysAreFresh() bool {
	r := &d.reservation
	if d.in.now() < r.freshUntil {
		r.freshUntil = 0
		return true
	}
	if !r.probeWanted {
		r.probeWanted = true
		d.work.Soon()
	}
	return false
}

// keptOut reports whether, at the latest probe, a reservation kept this host from writing.
func (d *Disk) keptOut() bool {
	return d.reservation.reservedOldStyle || d.reservation.seen.keepsOut(d.ownKey())
}

func (d *Disk) probeKeys() {
	r, began := &d.reservation, d.in.now()
	x := d.newExchange(func(*lunPath) bool { return true })
	if x == nil && !slices.ContainsFunc(d.paths, (*lunPath).responsive) {
		if p := d.stalledPath(); p != nil && began >= p.enrolment.quietUntil {
			x = d.exchangeOn(p)
		}
	}
	if x == nil {
		return
	}
	// The time that it took is added, or a slow target's answer would always be too old.
	probed := func(conflict bool) {
		r.probeWanted, r.reservedOldStyle, r.freshUntil = false, conflict, 3*d.in.now()-2*began+retrySoon
		x.end()
	}
	x.path.query(scsi.TestUnitReady(), 0, func(_ []byte, result scsi.Result) {
		if !x.live() || result.Action() != scsi.Done && !definite(result) {
			x.fail(result, false)
			return
		}
		// A SCSI-2 reservation refuses PERSISTENT RESERVE IN too.
		x.failed = func(_ error, final bool) {
			if final && !d.registered() {
				r.seen = Reservations{}
				probed(result.Status == scsi.ReservationConflict)
			}
		}
		x.survey(func(Reservations) { probed(false) })
	})
}

func (d *Disk) reservationsBusy() bool {
	r := &d.reservation
	return r.surveyAt != 0 || len(r.calls) > 0 || r.exchange != nil || r.probeWanted
}

func (d *Disk) tickReservations(now time.Duration) {
	r := &d.reservation
	if d.reservationsBusy() && (len(r.calls) > 0 || r.exchange != nil || r.probeWanted || now >= r.surveyAt ||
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
		d.refuseWrites(ErrPreempted)
	}
	d.expireCalls()
	if x := r.exchange; x != nil && !x.connected() {
		x.end()
	}
	if r.exchange != nil || d.recovery.phase == fencing || d.enrolNext() || d.serveCall() {
		return
	}
	if r.probeWanted {
		d.probeKeys()
	} else if r.surveyAt != 0 && d.in.now() >= r.surveyAt {
		if x := d.newExchange(func(*lunPath) bool { return true }); x != nil {
			x.survey(func(Reservations) { x.end() })
		}
	}
}

func (d *Disk) reservationStatus() ReservationStatus {
	r := &d.reservation
	return ReservationStatus{Key: r.Key, State: r.State, Reservations: r.seen, KeptOut: r.seen.keepsOut(d.ownKey())}
}
