// Package durable decides when a write counts as stored. By default it waits for a flush (commit.go,
// flush.go). If it is answered early, a copy is kept and replayed (kept.go, replay.go). If its outcome is
// unknown, the LUN is reset before any other write (fence.go).
package durable

import (
	"slices"
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/env"
	"srpd/initiator/internal/path"
	"srpd/initiator/internal/queue"
	"srpd/initiator/internal/scsi"
)

// Keys is this host's standing with the LUN's reservations.
type Keys interface {
	Preempted() bool
	// KeysAreFresh reports whether the keys have just been read, and if not has that done.
	KeysAreFresh() bool
	KeptOut() bool
	OthersRegistered() bool
	// AwaitsReset reports whether a preemption needs a LUN RESET, and ResetDone says that there has been one.
	AwaitsReset() bool
	ResetDone(descriptors.Tag)
}

// A Budget is the memory that the logs of all disks share.
type Budget struct {
	LimitBytes int64
	usedBytes  int64
}

// A Config is what a Store needs.
type Config struct {
	Group  *path.Group
	Keys   Keys
	File   File // May be nil.
	Budget *Budget
	// LogBytes is the most that this disk keeps.
	LogBytes int64
	// InUse says whether anything has the disk open, once that is known.
	InUse func() (inUse, known bool)
}

// A Store is one disk's.
type Store struct {
	Fence  Fencer
	Replay Replayer

	g      *path.Group
	q      *queue.Queue
	keys   Keys
	budget *Budget
	inUse  func() (inUse, known bool)
	record *Record
	found  bool // An earlier process has left the record.

	commits commits
	flush   flusher
	kept    kept

	lostAt time.Duration
	losses uint64
}

// New opens the record. newQueue is given the store, since each needs the other. Call Resume once the disk has its paths.
func New(c Config, newQueue func(queue.Store) *queue.Queue) *Store {
	s := &Store{g: c.Group, keys: c.Keys, budget: c.Budget, inUse: c.InUse}
	s.q = newQueue(s)
	s.Fence = Fencer{g: s.g, q: s.q, keys: s.keys, store: s}
	s.Replay.store = s
	s.flush.command = s.newFlush()
	s.record, s.found = Open(c.File, c.LogBytes)
	s.record.Log.MayGrow = func() bool { return s.budget.usedBytes < s.budget.LimitBytes && !s.g.Pool.HostIsShort() }
	s.countLogMemory()
	return s
}

// SampleMemory is room in the record that the caller may use until CloseRecord.
func (s *Store) SampleMemory() []byte { return s.record.Samples() }

// KeyMemory is more, which moves at CloseRecord.
func (s *Store) KeyMemory() []byte { return s.record.Keys() }

// RecoveryPending implements queue.Store.
func (s *Store) RecoveryPending() bool { return s.Fence.Wanted() || s.kept.suspect }

// Fenced implements queue.Store.
func (s *Store) Fenced() bool { return s.Fence.due == FenceNotDue }

// OutcomeUnknown implements queue.Store.
func (s *Store) OutcomeUnknown(p *path.Path) { s.Fence.Owe(FenceAtOnce, p) }

// Writing implements queue.Store.
func (s *Store) Writing(c *queue.Command) {
	s.record.SetFence(FenceAtOnce)
	s.flush.forWrites = s.flush.forWrites || c.IntoCache
}

// Settle believes a flush that has been answered, and sends the writes again that none can cover.
func (s *Store) Settle() {
	s.LinkPaths()
	s.endFlush()
	if s.commits.voided {
		s.resendVoid()
	}
}

// Tick reports whether the disk should take a step.
func (s *Store) Tick(now time.Duration) (due bool) {
	s.resendVoid()
	s.tickKept(now)
	if f := &s.flush; f.state == flushSent {
		f.timedOut = f.timedOut || s.flushTooSlow(now)
	}
	return s.RecoveryPending() || s.flushDue() || s.flush.state == flushAnswered || s.Fence.cache.tries > 0
}

// Fail ends the writes and flushes that wait here, and began before a time.
func (s *Store) Fail(before time.Duration, err error) {
	s.failCommits(before, err)
	for waiting, n := &s.flush.waiting, s.flush.waiting.Len(); n > 0 && waiting.Front().Began() < before; n-- {
		waiting.Pop().Finish(err)
	}
}

// RefuseWrites ends all that the disk would otherwise write when it is let back in, over another host's data.
func (s *Store) RefuseWrites(err error) {
	if s.record.Log.Len() > 0 || s.kept.suspect || s.g.Phase == path.Replaying {
		s.DropKept(err.Error())
	}
	s.q.FailWrites(err)
	if s.keys.Preempted() {
		s.Fail(env.Forever, err)
	} else {
		s.failCommits(env.Forever, err)
	}
}

// Sense acts on what a LUN says about earlier writes.
func (s *Store) Sense(p *path.Path, sense scsi.Sense) {
	switch {
	case sense.Deferred && sense.Key > scsi.RecoveredError:
		if p.Vetted() {
			s.earlierWriteFailed(sense)
		}
	case sense.Key == scsi.UnitAttention && sense.PowerOn():
		s.CacheMayBeLost(p)
	}
}

// Unstored reports whether a read of a range may show bytes that are not on the medium, or are about to change.
func (s *Store) Unstored(start, end int64) bool {
	return s.Fence.due == FenceAtOnce || s.record.Untracked() || s.flush.wanted || s.flush.covers.incidental || s.flush.covers.fenced ||
		s.record.Log.Overlaps(start, end) || s.q.WillChange(start, end) ||
		slices.ContainsFunc(s.commits.waiting, func(c *queue.Command) bool { return c.Changes(start, end) })
}

// AllStored reports whether all that this host has written is on the medium, so that a read shows what is.
func (s *Store) AllStored() bool {
	return !s.Fence.Unfenced() && !s.Committing() && s.record.Log.Len() == 0 && !s.record.Untracked() &&
		!s.record.Lost() && !s.Flushing() && !s.flush.wanted
}

// Lose records a loss: an answered write that may not be stored. It fails every flush until it is acknowledged.
func (s *Store) Lose(reason string) {
	s.losses++
	if s.record.RecordLoss(reason) {
		s.lostAt = s.g.Now()
		if !s.g.Closed {
			s.g.Logf(env.Warn, "%v, so flushes fail until 'srpd acknowledge': %s", queue.ErrLost, reason)
		}
	}
	s.g.Changed.Soon()
}

// AcknowledgeLoss lets flushes succeed again.
func (s *Store) AcknowledgeLoss() {
	s.record.AcknowledgeLoss()
	s.g.Changed.Soon()
}

// Losses implements queue.Store.
func (s *Store) Losses() uint64 { return s.losses }
