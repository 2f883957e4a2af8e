package initiator

import (
	"time"

	"srpd/transport"
)

// A SessionState says where a session stands with its target.
type SessionState string

// The states of a session.
const (
	SessionConnecting   SessionState = "connecting" // It has never logged in.
	SessionUp           SessionState = "up"
	SessionReconnecting SessionState = "reconnecting"
	SessionDisabled     SessionState = "disabled"
	SessionClosed       SessionState = "closed"
)

// SessionStatus is a snapshot of a session.
type SessionStatus struct {
	State SessionState
	// Local is the port of the latest attempt that found a route.
	Local transport.Endpoint
	// Err is the latest failure. It stays after the session has recovered.
	Err    error
	ErrAge time.Duration
	// Scanned says that every LUN on this connection has been examined.
	Scanned bool
	// Paths has one entry for each LUN that is, or should be, there, in LUN order.
	Paths []PathStatus

	Credits, InFlight int
	// RoundTrip is that of the latest probe, which the target answers without its disks. A busy session sends none.
	RoundTrip  time.Duration
	Reconnects uint64
	// Failures counts attempts to log in that have failed since the last one that worked.
	Failures int
	// Evictions counts the connections in a row that the target has ended within a minute, while taking
	// every login. It does so when another host logs in under the same name.
	Evictions int
	// Unused says that this port of the target has only ever refused logins, while another serves.
	Unused bool
}

// A PathState says whether a session can carry a LUN's I/O.
type PathState string

// The states of a path.
const (
	PathDown     PathState = "down"     // The session is not logged in.
	PathChecking PathState = "checking" // The LUN has yet to show its name.
	PathUp       PathState = "up"
	PathNotReady PathState = "not-ready" // The LUN answers but takes no I/O here; see Access and Reason.
	PathRefused  PathState = "refused"   // The LUN is not the disk that was expected; see Reason.
	PathMissing  PathState = "missing"   // The target no longer offers the LUN.
	PathResting  PathState = "resting"   // It has failed I/O, and is used only as a last resort; see Reason.
	// PathUnconfirmed has the name of another LUN, and waits for Disk.Accept or Session.Separate.
	PathUnconfirmed PathState = "unconfirmed"
)

// Access is a path's ALUA state. It is empty if the target reports none.
type Access string

// The ALUA states.
const (
	AccessOptimized     Access = "optimized"
	AccessNonOptimized  Access = "non-optimized"
	AccessStandby       Access = "standby"
	AccessUnavailable   Access = "unavailable"
	AccessTransitioning Access = "transitioning"
	AccessOffline       Access = "offline"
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
	State DiskState
	// Reason says what a disk that is not serving waits for, and HeldFor since when.
	Reason  string
	HeldFor time.Duration
	Paths   []PathStatus
	// Lost says that flushes fail, and Unfenced that a write may yet land on the LUN.
	Lost, Unfenced bool

	// Ops is indexed by Op.
	Ops [OpZero + 1]OpStats
	// Flushes counts the SYNCHRONIZE CACHE commands, and FlushWait the writes that waited for one.
	Flushes, FlushWait OpStats
	// UnflushedBytes is what is kept for replay; BufferBytes is all the disk has borrowed.
	UnflushedBytes, BufferBytes int64
	Replays                     uint64

	// Queued counts what waits for buffers or a path.
	Queued int

	Policy Policy
	// Conflicts lists the settings in force that some of its sessions ask to be otherwise.
	Conflicts string
	// Twin says that another disk has the same name.
	Twin bool
	// Aliases are the names that it has besides that of its Identity.
	Aliases []Name
	Loss    LossStatus
	// LostFor is how long this process has known of it.
	LostFor time.Duration
	// AtRisk says that the disk's record may hold answered writes, which would be lost with it.
	AtRisk bool
	// Stored says that all that this host has written is known to be on the medium.
	Stored      bool
	Reservation ReservationStatus
}

// Info describes a disk.
type Info struct {
	Identity
	SizeBytes  int64
	ReadOnly   bool
	WriteCache bool
	Rotational bool
	CanTrim    bool
	Geometry   Geometry
}

// A DiskID names a disk on every path and in every run. It is safe in a file name.
type DiskID string

// Identity is what makes a disk the same disk. Its texts come from the target, with anything
// unprintable replaced.
type Identity struct {
	ID DiskID
	// Fingerprint digests the LUN's designators and serial. It is empty if the LUN has neither.
	Fingerprint string
	BlockBytes  int

	WWID, Vendor, Model, Serial string
}

// LatencyBuckets is the number of bounded latency classes.
const LatencyBuckets = 22

// LatencyBound is the upper limit of a latency class: 16 µs for the first, doubling with each.
func LatencyBound(bucket int) time.Duration { return 16 * time.Microsecond << bucket }

// OpStats counts a disk's finished requests of one kind.
type OpStats struct {
	Requests, Bytes, Errors uint64
	Time                    time.Duration
	// Latency counts requests by class; the last entry has no upper limit.
	Latency [LatencyBuckets + 1]uint64
	// Retries counts commands that were sent again, and Delayed the requests for which that went on for 2 s.
	Retries, Delayed uint64
}
