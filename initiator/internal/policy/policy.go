// Package policy turns the settings of a disk's sessions into the one value that is in force.
package policy

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"srpd/initiator/internal/env"
)

// A Fence says how a write of unknown outcome is kept from landing on a newer one.
type Fence uint8

const (
	// FenceLUNReset resets the LUN, which waits for or ends every older command.
	FenceLUNReset Fence = iota
	// FenceNone never resets the LUN, so a stuck write can land late.
	FenceNone
)

// String gives the word that the config file uses.
func (f Fence) String() string {
	if f == FenceNone {
		return "none"
	}
	return "lun-reset"
}

// Unflushed says when a write to a caching LUN is answered. The zero value leaves that to Sharing.
type Unflushed uint8

// Each is safer than the one before.
const (
	// UnflushedTrust answers early, and relies on the target to keep its cache.
	UnflushedTrust Unflushed = iota + 1
	// UnflushedReplay answers early, keeps the write until a flush covers it, and repeats it after a fault.
	UnflushedReplay
	// UnflushedFUA answers once a flush has covered the write, as if its client had asked for FUA.
	UnflushedFUA
)

// String gives the word that the config file uses.
func (u Unflushed) String() string { return [...]string{"", "trust", "replay", "fua"}[u] }

// Sharing says who else writes a LUN. The zero value counts as SharingShared.
type Sharing string

// What can be said.
const (
	SharingExclusive Sharing = "exclusive" // No other host, ever.
	SharingShared    Sharing = "shared"
)

// A PathPolicy says how a disk shares commands among its best paths.
type PathPolicy uint8

const (
	// LeastBusy uses the path with the fewest commands in flight.
	LeastBusy PathPolicy = iota
	// Failover uses the first path that works.
	Failover
)

// String gives the word that the config file uses.
func (p PathPolicy) String() string {
	if p == Failover {
		return "failover"
	}
	return "least-busy"
}

// Defaults for the durations in Settings.
const (
	DefaultHold           = 10 * time.Minute
	DefaultCommandTimeout = 30 * time.Second
	DefaultPathTimeout    = 2 * time.Second
)

// Settings are a session's policies; the zero value is the safe default. A disk that several
// sessions serve takes the safest value of each, whether or not that session is logged in.
type Settings struct {
	// Hold is how long I/O waits for a disk that cannot serve it, and how long after a write it may
	// be replayed.
	Hold time.Duration
	// CommandTimeout is how long a command may go unanswered before it is aborted.
	CommandTimeout time.Duration
	// PathTimeout is how long a path may be silent before it counts as lost. It is probed half-way.
	PathTimeout time.Duration

	Fence      Fence
	Unflushed  Unflushed
	PathPolicy PathPolicy
	ReadOnly   bool
	// LUNs lists the LUNs to use; empty means all.
	LUNs []env.LUN

	Sharing Sharing
	// TargetName is set if the operator has named the session's target. That vouches for LUNs of one name
	// on all the sessions that have it.
	TargetName string

	// ForLUN, if set, gives the settings of one LUN, whose WWID may be empty. It cannot change LUNs or the
	// timeouts, which are the session's.
	ForLUN func(lun env.LUN, wwid string) Settings
}

// PolicyFor resolves the settings of one LUN.
func (s Settings) PolicyFor(lun env.LUN, wwid string) Policy {
	if s.ForLUN != nil {
		return s.ForLUN(lun, wwid).WithDefaults().Policy()
	}
	return s.Policy()
}

// CacheRule lets a chosen Unflushed outrank Sharing.
func (s Settings) CacheRule() Unflushed {
	switch {
	case s.Unflushed != 0:
		return s.Unflushed
	case s.Sharing == SharingExclusive:
		return UnflushedReplay
	}
	return UnflushedFUA
}

// WithDefaults fills in the durations.
func (s Settings) WithDefaults() Settings {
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

// Wants reports whether a LUN is to be used.
func (s Settings) Wants(lun env.LUN) bool { return len(s.LUNs) == 0 || slices.Contains(s.LUNs, lun) }

// A Policy is the settings in force for a disk.
type Policy struct {
	Hold time.Duration
	// ReplayWithin is the shortest Hold of its sessions.
	ReplayWithin   time.Duration
	CommandTimeout time.Duration
	Sharing        Sharing
	Cache          Unflushed
	Fence          Fence
	Paths          PathPolicy
	ReadOnly       bool
}

// Policy resolves the settings of a LUN that has none of its own.
func (s Settings) Policy() Policy {
	return Policy{s.Hold, s.Hold, s.CommandTimeout, cmp.Or(s.Sharing, SharingShared), s.CacheRule(), s.Fence, s.PathPolicy, s.ReadOnly}
}

// Safer takes, of each setting, the value that protects data, does less unasked or gives up later.
func (p Policy) Safer(q Policy) Policy {
	if q.Sharing == SharingShared {
		p.Sharing = q.Sharing
	}
	p.Hold, p.ReplayWithin = max(p.Hold, q.Hold), min(p.ReplayWithin, q.ReplayWithin)
	p.CommandTimeout = max(p.CommandTimeout, q.CommandTimeout)
	p.Cache, p.Fence, p.Paths = max(p.Cache, q.Cache), min(p.Fence, q.Fence), max(p.Paths, q.Paths)
	p.ReadOnly = p.ReadOnly || q.ReadOnly
	return p
}

// Overruled names the settings in force, p, that a session asked to be otherwise.
func (p Policy) Overruled(asked Policy) (settings []string) {
	note := func(differs bool, key string, value any) {
		if differs {
			settings = append(settings, fmt.Sprint(key, " = ", value))
		}
	}
	note(p.Sharing != asked.Sharing, "sharing", p.Sharing)
	note(p.Cache != asked.Cache, "unflushed_writes", p.Cache)
	note(p.Fence != asked.Fence, "fence", p.Fence)
	note(p.ReadOnly != asked.ReadOnly, "read_only", p.ReadOnly)
	note(p.Hold != asked.Hold && p.Hold != env.Forever, "hold", p.Hold)
	note(p.Hold != asked.Hold && p.Hold == env.Forever, "hold", "forever")
	note(p.Paths != asked.Paths, "path_policy", p.Paths)
	return settings
}
