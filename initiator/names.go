package initiator

// The names that callers use for what the parts define.

import (
	"errors"
	"time"

	"srpd/initiator/internal/env"
	"srpd/initiator/internal/holes"
	"srpd/initiator/internal/identity"
	"srpd/initiator/internal/path"
	"srpd/initiator/internal/policy"
	"srpd/initiator/internal/queue"
	"srpd/initiator/internal/reservation"
	"srpd/initiator/internal/session"
)

// Targets and their LUNs.
type (
	// A Target is one way to one SRP target: the kernel's add_target string as a value.
	Target = session.Target
	// A PortID names an initiator or a target port in an SRP login.
	PortID = session.PortID
	// A LUN is a logical unit's number as Linux counts them.
	LUN = env.LUN
	// A Message is one that a session has sent or received.
	Message = session.Message
)

// MaxLUNs is the most LUNs that a session uses.
const MaxLUNs = path.MaxLUNs

// Settings, whose zero values are the safe defaults.
type (
	// Settings are a session's. A disk that several sessions serve takes the safest value of each.
	Settings = policy.Settings
	// A Policy is the settings in force for a disk.
	Policy = policy.Policy
	// A Fence says how a write of unknown outcome is kept from landing on a newer one.
	Fence = policy.Fence
	// Unflushed says when a write to a caching LUN is answered.
	Unflushed = policy.Unflushed
	// Sharing says who else writes a LUN.
	Sharing = policy.Sharing
	// A PathPolicy says how a disk shares commands among its best paths.
	PathPolicy = policy.PathPolicy
)

// The values of the settings.
const (
	FenceLUNReset, FenceNone                      = policy.FenceLUNReset, policy.FenceNone
	UnflushedTrust, UnflushedReplay, UnflushedFUA = policy.UnflushedTrust, policy.UnflushedReplay, policy.UnflushedFUA
	SharingExclusive, SharingShared               = policy.SharingExclusive, policy.SharingShared
	LeastBusy, Failover                           = policy.LeastBusy, policy.Failover

	DefaultHold           = policy.DefaultHold
	DefaultCommandTimeout = policy.DefaultCommandTimeout
	DefaultPathTimeout    = policy.DefaultPathTimeout
	// Forever is a Hold that never ends.
	Forever = env.Forever
)

// Disks.
type (
	// A DiskID names a disk on every path and in every run. It is safe in a file name.
	DiskID = env.DiskID
	// Info describes a disk.
	Info = path.Info
	// Identity is what makes a disk the same disk.
	Identity = path.Identity
	// Geometry is what a LUN says about the I/O that suits it.
	Geometry = path.Geometry
	// A Name is what a disk has been seen to call itself.
	Name = identity.Name
	// A Twin records that a LUN is a disk of its own, though another has the same name.
	Twin = identity.Twin
	// An Extent is a run of blocks that are all mapped, or all unmapped.
	Extent = holes.Extent
)

// TwinCure says what to do about two disks of one name.
const TwinCure = identity.TwinCure

// I/O.
type (
	// A Request is asynchronous I/O on a disk's own buffers.
	Request = queue.Request
	// A Waiter hears about one request.
	Waiter = queue.Waiter
	// An Op is what a request does.
	Op = env.Op
	// OpStats counts a disk's finished requests of one kind.
	OpStats = queue.OpStats
)

// The operations, and their limits.
const (
	OpRead, OpWrite, OpFlush, OpTrim, OpZero = env.Read, env.Write, env.Flush, env.Trim, env.Zero

	MaxRequestBytes = queue.MaxRequestBytes
	LatencyBuckets  = queue.LatencyBuckets
)

// LatencyBound is the upper limit of a class of OpStats.Latency.
func LatencyBound(bucket int) time.Duration { return queue.LatencyBound(bucket) }

// Why a request fails, when the target has not said so itself.
var (
	ErrInvalid   = queue.ErrInvalid
	ErrReadOnly  = queue.ErrReadOnly
	ErrNoSpace   = queue.ErrNoSpace
	ErrHoldOver  = queue.ErrHoldOver
	ErrLost      = queue.ErrLost
	ErrClosed    = env.ErrClosed
	ErrPreempted = reservation.ErrPreempted
	ErrGone      = errors.New("the target no longer offers the LUN")
)

// Why the operator's word on a LUN is not taken.
var (
	ErrNothingToAccept = identity.ErrNothingToAccept
	ErrSeveralWait     = identity.ErrSeveralWait
	ErrNotUnconfirmed  = identity.ErrNotUnconfirmed
)
