// Package reservation keeps this host's key registered on every path of a disk, notices when another
// host removes it, and carries out the calls that read and change the LUN's persistent reservations.
package reservation

// A disk's key, and what follows when another host removes it.
//
//	none, withdrawn, preempted → claiming    Register is called
//	claiming                   → registered  one path is; the others follow by themselves (port.go)
//	registered                 → restoring   the LUN lacks the key, for a reason that is no host's doing
//	restoring                  → registered  one path is, and still nobody has reserved the LUN
//	registered, restoring      → preempted   the LUN lacks the key for any other reason
//	registered, preempted      → withdrawn   Unregister or Clear is called

import (
	"errors"
	"slices"
	"time"

	"srpd/initiator/internal/env"
	"srpd/initiator/internal/path"
	"srpd/initiator/internal/scsi"
)

// readEvery is how often the keys are read while this host has one, or a reservation is known to stand.
const readEvery = 5 * time.Second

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

// Status is a disk's key, with what the LUN last said.
type Status struct {
	Key   Key
	State KeyState
	Reservations
	// KeptOut says that the reservation keeps this host from writing.
	KeptOut bool
}

// An Owner is the disk.
type Owner interface {
	// RefuseWrites ends all that the disk would otherwise write when it is let back in.
	RefuseWrites(error)
	// Writing reports whether a write is in flight.
	Writing() bool
	HoldReason() string
	// PendingMemory outlives the process, and starts as zeroes. Its length is a multiple of 8.
	PendingMemory() []byte
}

// A Host is this host's standing with one disk's reservations.
type Host struct {
	Registration

	g       *path.Group
	owner   Owner
	records path.Records[port]
	// claiming says that the key may be registered although the LUN does not list it.
	claiming bool
	// neverListed says that an earlier process stored the key, and had not seen a REGISTER succeed.
	neverListed bool
	// volatile says that the target cannot keep keys through a restart.
	volatile bool

	seen Reservations
	// generation counts the changes of keys since the target started, as last read.
	generation uint32
	readAt     time.Duration // Of the next; 0 means none.
	// probeWanted says that recovery waits for the keys, which then count until freshUntil.
	probeWanted bool
	freshUntil  time.Duration
	// reservedOldStyle says that the probe met a SCSI-2 reservation.
	reservedOldStyle bool

	transaction *transaction
	calls       []*call // The first is being served.
}

// New takes what Saved gave when the disk was last open.
func New(g *path.Group, owner Owner, saved Registration) *Host {
	h := &Host{Registration: saved, g: g, owner: owner, neverListed: len(saved.Ports) == 0}
	if h.registered() || h.Preempted() {
		h.readSoon()
	}
	return h
}

func (h *Host) registered() bool { return h.State == KeyRegistered }

// Preempted reports whether another host has removed this host's key.
func (h *Host) Preempted() bool { return h.State == KeyPreempted }

// WriteError is what a write or a flush must fail with, or nil.
func (h *Host) WriteError() error {
	if h.Preempted() {
		return ErrPreempted
	}
	return nil
}

// Admits reports whether a path may carry I/O.
func (h *Host) Admits(p *path.Path) bool { return h.admitted(p) && !h.keyAwaited() }

// ownKey is zero unless this host is registered.
func (h *Host) ownKey() Key {
	if h.registered() {
		return h.Key
	}
	return 0
}

// Saved is what must be stored before anything is sent. Its key is zero if there is nothing.
func (h *Host) Saved() Registration {
	for _, c := range h.calls {
		if c.registers != 0 && !h.registered() && !h.Preempted() {
			return Registration{Key: c.registers, State: KeyRegistered}
		}
	}
	return h.Registration
}

// CallsWait reports whether some call needs a path.
func (h *Host) CallsWait() bool { return len(h.calls) > 0 }

// Close fails the calls that wait, and reports whether the target may still have the key, or has lost it.
func (h *Host) Close() (keep bool) {
	h.expireCalls()
	return h.registered() || h.Preempted()
}

func (h *Host) setRegistration(next Registration) {
	h.Registration, h.claiming, h.neverListed, h.freshUntil = next, false, false, 0
	h.pending().setRestoring(false)
	for _, p := range h.g.Paths {
		h.Recheck(p)
	}
	h.readSoon()
	h.g.Changed.Soon()
}

func (h *Host) readSoon() {
	h.readAt = max(h.g.Now(), 1)
	h.g.Wake()
}

// learnReservations takes in what a path that is known to lead to the disk has read.
func (h *Host) learnReservations(now Reservations, generation uint32) {
	// A target that has kept its keys also counts from zero, so a lower count alone shows no loss.
	before, restarted := h.seen, h.volatile && generation < h.generation || generation == 0 && len(now.Keys) == 0
	h.seen, h.generation, h.readAt = now, generation, 0
	if !now.equal(before) {
		h.g.Changed.Soon()
	}
	if h.registered() || h.Preempted() || now.Type != 0 {
		h.readAt = h.g.Now() + readEvery
	}
	switch {
	case !h.registered() || h.claiming:
	case len(now.Keys) == 0 && len(h.calls) > 0 && h.calls[0].clearSent:
		h.setRegistration(Registration{Key: h.Key, State: KeyWithdrawn})
	case h.pending().restoring():
		if now.Type != 0 { // Whoever has reserved it may have found this host absent, and taken it for fenced.
			h.notePreemption()
		}
	case now.Count(h.Key) == 0 && now.Type == 0 && (restarted || h.neverListed):
		h.restore()
	case now.Count(h.Key) == 0:
		h.notePreemption()
	case (now.Type != before.Type || now.Holder != before.Holder) && (now.Type.onePath() || before.Type.onePath()):
		for _, p := range h.g.Paths {
			h.Recheck(p)
		}
	}
}

// restore registers the key again. A fence leaves a reservation, and none stands, so any host may write.
func (h *Host) restore() {
	if !h.neverListed {
		h.g.Logf(env.Warn, "the target has lost its keys in a restart, so key %v is registered again; any reservation must be taken anew", h.Key)
	}
	h.setRegistration(Registration{Key: h.Key, State: KeyRegistered})
	h.pending().setRestoring(true)
}

func (h *Host) notePreemption() {
	h.g.Logf(env.Warn, "preempted: key %v is no longer registered (%v), so writes fail until it is registered again", h.Key, h.seen)
	h.setRegistration(Registration{Key: h.Key, State: KeyPreempted})
	h.owner.RefuseWrites(ErrPreempted)
}

// Conflict reports whether a command that met a RESERVATION CONFLICT should be sent again. A registered
// host believes one only when the reservation explains it: SCST gives them while an older session of the port lingers.
func (h *Host) Conflict(p *path.Path, clientRead, repeated bool) (again bool) {
	switch {
	case h.Preempted() && !clientRead: // It is refused where it waits.
	case !h.registered(), h.seen.keepsOut(h.ownKey()):
		h.readSoon()
		return false
	default:
		h.Recheck(p)
		if repeated {
			h.port(p).retryAt = h.g.Now() + env.RetrySoon
		}
	}
	return true
}

// Sense rechecks a path after a unit attention that may mean the end of its registration.
func (h *Host) Sense(p *path.Path, sense scsi.Sense) {
	if h.registered() && (sense.Preempted() || sense.Reset()) {
		h.Recheck(p)
	}
}

// OthersRegistered reports whether the LUN last listed another host's key.
func (h *Host) OthersRegistered() bool {
	return slices.ContainsFunc(h.seen.Keys, func(k Key) bool { return k != h.ownKey() })
}

func (h *Host) busy() bool {
	return h.readAt != 0 || len(h.calls) > 0 || h.transaction != nil || h.probeWanted
}

// Tick has the disk take a step if something is due.
func (h *Host) Tick(now time.Duration) {
	if h.busy() && (len(h.calls) > 0 || h.transaction != nil || h.probeWanted || now >= h.readAt ||
		h.g.Any(h.needsRegistering)) {
		h.g.Wake()
	}
}

// Step starts the next transaction with the target.
func (h *Host) Step() {
	if !h.busy() {
		return
	}
	if h.Preempted() {
		h.owner.RefuseWrites(ErrPreempted)
	}
	h.expireCalls()
	if x := h.transaction; x != nil && !x.connected() {
		x.end()
	}
	if h.transaction != nil || h.g.Phase == path.Fencing || h.registerNext() || h.serveCall() {
		return
	}
	if h.probeWanted {
		h.probeKeys()
	} else if h.readAt != 0 && h.g.Now() >= h.readAt {
		if x := h.begin(func(*path.Path) bool { return true }); x != nil {
			x.readKeys(func(Reservations) { x.end() })
		}
	}
}

// Status returns a snapshot.
func (h *Host) Status() Status {
	return Status{Key: h.Key, State: h.State, Reservations: h.seen, KeptOut: h.seen.keepsOut(h.ownKey())}
}
