// Package env holds what every part of the initiator shares: the loop, its clock, and a few words.
package env

import (
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/buffers"
	"srpd/reactor"
)

const (
	// TickEvery is the resolution of every deadline.
	TickEvery = 50 * time.Millisecond
	// What may pass is tried again after RetrySoon, and ever more slowly up to RetryLate.
	RetrySoon = 100 * time.Millisecond
	RetryLate = time.Second
	// StableAge is how long a connection or a path must work before its earlier faults are forgotten.
	StableAge = time.Minute
	// Forever is a time that never comes.
	Forever time.Duration = 1<<62 - 1
)

// An Env belongs to one loop.
type Env struct {
	Sched  reactor.Scheduler
	Random *rand.Rand
	Pool   *buffers.Pool
	// LastTag is the latest that any channel has sent. Tags only grow, so they order events.
	LastTag descriptors.Tag
	// Epoch is the host's uptime at which the scheduler's clock was zero.
	Epoch time.Duration
	// DiskChanged tells the caller that a disk, or one of its paths, has changed state. It may be nil.
	DiskChanged func(DiskID)
	// Unpin makes room under a memlock limit, and reports whether it could.
	Unpin func() bool
}

// Now reads the loop's clock.
func (e *Env) Now() time.Duration { return e.Sched.Now() }

// Uptime reads a clock that the next process shares.
func (e *Env) Uptime() time.Duration { return e.Epoch + e.Now() }

// A Level says how much a line of the log matters.
type Level uint8

// The levels.
const (
	Info Level = iota
	Warn
)

// A LUN is a logical unit's number as Linux counts them.
type LUN uint64

// String gives the decimal number.
func (l LUN) String() string { return strconv.FormatUint(uint64(l), 10) }

// A DiskID names a disk on every path and in every run. It is safe in a file name.
type DiskID string

// Without copies, because a caller further up may be ranging over the original.
func Without[T comparable](all []T, one T) []T {
	return slices.DeleteFunc(slices.Clone(all), func(t T) bool { return t == one })
}
