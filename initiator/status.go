package initiator

import (
	"time"

	"srpd/initiator/internal/durable"
	"srpd/initiator/internal/identity"
	"srpd/initiator/internal/inspect"
	"srpd/initiator/internal/path"
	"srpd/initiator/internal/session"
)

// A SessionState says where a session stands with its target.
type SessionState = session.State

// The states of a session.
const (
	SessionConnecting, SessionUp, SessionReconnecting = session.Connecting, session.Up, session.Reconnecting
	SessionDisabled, SessionClosed                    = session.Disabled, session.Closed
)

// SessionStatus is a snapshot of a session.
type SessionStatus struct {
	session.Status
	// Paths has one entry for each LUN that is, or should be, there, in LUN order.
	Paths []PathStatus
}

// Status returns a snapshot.
func (s *Session) Status() SessionStatus {
	st := SessionStatus{Status: s.conn.Status()}
	for _, p := range s.table.Paths() {
		st.Paths = append(st.Paths, s.in.pathStatus(p))
	}
	return st
}

// A PathState says whether a session can carry a LUN's I/O.
type PathState = path.State

// The states of a LUN on a session.
const (
	PathDown, PathChecking, PathUp, PathNotReady = path.Down, path.Checking, path.Up, path.NotReady
	PathRefused, PathMissing, PathResting        = path.Refused, path.Missing, path.Resting
	// PathUnconfirmed has the name of another LUN, and waits for Disk.Accept or Session.Separate.
	PathUnconfirmed = path.Unconfirmed
)

// Access is a path's ALUA state. It is empty if the target reports none.
type Access = inspect.Access

// The ALUA states.
const (
	AccessOptimized, AccessNonOptimized, AccessStandby = inspect.Optimized, inspect.NonOptimized, inspect.Standby
	AccessUnavailable, AccessOffline                   = inspect.Unavailable, inspect.Offline
)

// PathStatus is a snapshot of one LUN on one session.
type PathStatus struct {
	Session *Session
	LUN     LUN
	Disk    *Disk // Nil until the LUN has been accepted.
	State   PathState
	Access  Access
	Reason  string // Why the path is not up.

	InFlight int
	Fences   uint64
	// Requests, Bytes and Busy count finished reads and writes: commands, their data, their time.
	Requests, Bytes uint64
	Busy            time.Duration

	// Errors counts the commands that were refused or went unanswered.
	Errors uint64
	// Oldest is the age of the oldest command in flight.
	Oldest time.Duration
	// Namesakes are the disks that an unconfirmed LUN may be.
	Namesakes []DiskID
	// Registered says that the disk's key is known to be registered by this path.
	Registered bool
}

func (in *Initiator) pathStatus(p *path.Path) PathStatus {
	t, d := &p.Traffic, in.diskOf(p)
	st := PathStatus{
		Session: in.sessions[p.Session], LUN: p.LUN, Disk: d, State: p.State(), Reason: p.Reason(), Errors: t.Errors,
		InFlight: t.Commands, Fences: t.Resets, Requests: t.Requests, Bytes: t.Bytes, Busy: t.Busy,
	}
	if p.Session.Up() {
		st.Oldest = p.Session.Channels().Oldest(p.Unit)
	}
	if st.State == PathUnconfirmed {
		st.Namesakes = in.registry.Namesakes(p)
	}
	if st.State == PathUp || st.State == PathNotReady {
		st.Access = p.Info().Access
	}
	var awaitsKey bool
	var keyProblem error
	if d != nil {
		st.Registered, awaitsKey, keyProblem = d.keys.PortStatus(p)
	}
	switch {
	case p.Unit.Stalled():
		st.State, st.Reason = PathNotReady, "it answers neither its commands nor their abort"
	case st.State != PathUp:
	case d.member.Veto(p) == path.Vetoed:
		st.State, st.Reason = PathRefused, identity.ReasonVetoed
	case awaitsKey && keyProblem != nil:
		st.State, st.Reason = PathNotReady, keyProblem.Error()
	case awaitsKey || !p.Vetted():
		st.State = PathChecking
	case p.RestCause() != nil:
		st.State, st.Reason = PathResting, "it failed a "+p.RestCause().Error()
	case p.Info().Mode.ReadOnly:
		st.Reason = "write-protected on this path"
	}
	return st
}

// A DiskState says what happens to I/O.
type DiskState string

// The states of a disk.
const (
	DiskServing DiskState = "serving"
	DiskHolding DiskState = "holding" // I/O waits for a path, a fence or a replay.
	DiskFailing DiskState = "failing" // The hold time has passed; I/O fails until the disk is back.
	DiskClosed  DiskState = "closed"
)

// DiskStatus is a snapshot of a disk.
type DiskStatus struct {
	Info
	durable.Status
	State DiskState
	// Reason says what a disk that is not serving waits for, and HeldFor since when.
	Reason  string
	HeldFor time.Duration
	Paths   []PathStatus

	// Ops is indexed by Op.
	Ops [OpZero + 1]OpStats
	// BufferBytes is all that the disk has borrowed.
	BufferBytes int64
	// Queued counts what waits for buffers or a path.
	Queued int

	Policy Policy
	// Conflicts lists the settings in force that some of its sessions ask to be otherwise.
	Conflicts string
	// Twin says that another disk has the same name.
	Twin bool
	// Aliases are the names that it has besides that of its Identity.
	Aliases     []Name
	Reservation ReservationStatus
}

// State is the cheap part of Status.
func (d *Disk) State() (state DiskState, heldFor time.Duration) {
	heldFor, _ = d.queue.HeldFor()
	switch {
	case d.g.Closed:
		return DiskClosed, 0
	case !d.queue.Held():
		return DiskServing, 0
	case d.queue.HoldError() != nil:
		return DiskFailing, heldFor
	}
	return DiskHolding, heldFor
}

// Status returns a snapshot.
func (d *Disk) Status() DiskStatus {
	st := DiskStatus{
		Info: d.g.Info, Status: d.store.Status(), Policy: d.g.Policy, Conflicts: d.g.Conflicts, Twin: d.member.IsTwin(),
		Aliases: d.member.Aliases(), Ops: d.queue.Stats(), BufferBytes: d.queue.Memory().Bytes(), Reservation: d.keys.Status(),
	}
	st.Queued = d.queue.Admitting() + d.queue.Len() + st.WaitingFlushes
	for _, p := range d.g.Paths {
		st.Paths = append(st.Paths, d.in.pathStatus(p))
	}
	st.State, st.HeldFor = d.State()
	if obstacle, since := d.store.Fence.Obstacle(); st.State == DiskServing && obstacle != "" && d.queue.HasWrites() {
		st.State, st.HeldFor = DiskHolding, d.g.Now()-since // Reads still pass.
	}
	if st.State == DiskHolding || st.State == DiskFailing {
		st.Reason = d.holdReason()
	}
	return st
}
