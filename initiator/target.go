package initiator

import (
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"slices"
	"strconv"
	"time"

	"srpd/transport"
)

// A Target is one way to one SRP target: the kernel's add_target string as a value.
type Target struct {
	Address        transport.Address
	IDExt, IOCGUID transport.GUID
	InitiatorExt   transport.GUID
	// OldIOClass selects the port ID layout of targets that report I/O class ff00.
	OldIOClass bool

	// Optional limits; zero leaves each to the target.
	MaxIUBytes       int // Largest information unit to ask for.
	QueueSize        int // Commands in flight on the session.
	MaxPerLUN        int // Commands in flight on each LUN.
	MaxTransferBytes int // Largest read or write command.
}

// A PortID names an initiator or a target port in an SRP login.
type PortID [16]byte

// String gives 32 hex digits.
func (p PortID) String() string { return hex.EncodeToString(p[:]) }

// TargetID is the name by which the login asks for the target.
func (t Target) TargetID() PortID { return t.portID(t.IDExt, t.IOCGUID) }

// InitiatorID is the name under which the target sees a login from the given port.
func (t Target) InitiatorID(local transport.Endpoint) PortID {
	if oui := t.IOCGUID >> 40; oui == 0x0005ad || oui == 0x001b0d {
		// Topspin and Cisco targets accept only this form.
		return PortID(transport.NewGID(0, local.NodeGUID))
	}
	return t.portID(t.InitiatorExt, local.GID.GUID())
}

func (t Target) portID(ext, guid transport.GUID) PortID {
	if t.OldIOClass {
		ext, guid = guid, ext
	}
	return PortID(transport.NewGID(uint64(ext), guid))
}

// An ACLName is what one kind of target calls this initiator.
type ACLName struct {
	Target string // The target software, and when this name applies.
	Name   string
}

// ACLNames lists what to enter in a target's access list to admit a login from the given port.
func (t Target) ACLNames(local transport.Endpoint) []ACLName {
	id := t.InitiatorID(local)
	lio := ACLName{"LIO, target named by GID", "0x" + id.String()}
	if t.Address.Native() {
		return []ACLName{
			lio,
			{"LIO, target named by port GUID", local.GID.GUID().Colons()},
			{"SCST", local.GID.Colons()},
			{"illumos", fmt.Sprintf("eui.%016X", binary.BigEndian.Uint64(id[8:]))},
		}
	}
	// Both targets look up the address that was dialled, not the caller's.
	dialled := t.Address.Dest.Addr().WithZone("").StringExpanded()
	return []ACLName{lio, {"LIO, target named by port GUID", dialled}, {"SCST", dialled}}
}

// A LUN is a logical unit's number as Linux counts them.
type LUN uint64

// String gives the decimal number.
func (l LUN) String() string { return strconv.FormatUint(uint64(l), 10) }

// A Fence says how a write of unknown outcome is kept from landing on a newer one.
type Fence uint8

const (
	// FenceLUNReset resets the LUN, which waits for or ends every older command.
	FenceLUNReset Fence = iota
	// FenceNone never resets the LUN, for one that other hosts use too.
	FenceNone
)

// Unflushed says how acknowledged writes survive a target that loses its write cache.
type Unflushed uint8

const (
	// UnflushedReplay keeps writes until a flush covers them, and repeats them after a fault.
	UnflushedReplay Unflushed = iota
	// UnflushedFUA makes every write durable before it is acknowledged.
	UnflushedFUA
	// UnflushedTrust relies on the target to keep its cache.
	UnflushedTrust
)

// A PathPolicy says how a disk shares commands among its best paths.
type PathPolicy uint8

const (
	// LeastBusy uses the path with the fewest commands in flight.
	LeastBusy PathPolicy = iota
	// Failover uses the first path that works.
	Failover
)

// Forever is a Hold that never ends.
const Forever time.Duration = 1<<62 - 1

// Defaults for the durations in Settings.
const (
	DefaultHold           = 10 * time.Minute
	DefaultCommandTimeout = 30 * time.Second
	DefaultPathTimeout    = 2 * time.Second
)

// Settings are a session's policies; the zero value is the safe default. A disk that several
// sessions serve follows the first of them, and is read-only if any says so.
type Settings struct {
	// Hold is how long I/O waits for a disk that cannot serve it.
	Hold time.Duration
	// CommandTimeout is how long a command may go unanswered before it is aborted.
	CommandTimeout time.Duration
	// PathTimeout is how long a path may be silent before it counts as lost. It is probed half-way.
	PathTimeout time.Duration

	Fence      Fence
	Unflushed  Unflushed
	PathPolicy PathPolicy
	ReadOnly   bool
	// ResumeUnidentified lets a LUN with no identity carry on after a new login, unproven.
	ResumeUnidentified bool
	// LUNs lists the LUNs to use; empty means all.
	LUNs []LUN
}

func (s Settings) withDefaults() Settings {
	if s.Hold <= 0 {
		s.Hold = DefaultHold
	}
	if s.CommandTimeout <= 0 {
		s.CommandTimeout = DefaultCommandTimeout
	}
	if s.PathTimeout <= 0 {
		s.PathTimeout = DefaultPathTimeout
	}
	return s
}

func (s Settings) wants(lun LUN) bool { return len(s.LUNs) == 0 || slices.Contains(s.LUNs, lun) }
