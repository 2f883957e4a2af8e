// Package queue takes a disk's requests to its paths: it lends them buffers, splits them into commands,
// keeps overlapping writes apart, retries, and holds them through an outage.
//
// Reads never wait behind a write that is held back, and neither waits behind a command that is looking
// for a path which will not fail it.
package queue

import (
	"slices"
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/buffers"
	"srpd/initiator/internal/deque"
	"srpd/initiator/internal/env"
	"srpd/initiator/internal/path"
)

// A Store decides when a write counts as stored.
type Store interface {
	// RecoveryPending reports whether a fence or a replay must come before any request's command.
	RecoveryPending() bool
	// Suspect reports whether the cache may have lost an answered write.
	Suspect() bool
	// Fenced reports whether a write may be sent.
	Fenced() bool
	// Writing says that one has been, and OutcomeUnknown that it may yet land.
	Writing(*Command)
	OutcomeUnknown(*path.Path)
	// Written hears of a round of a request that has ended well. It sets Cached if that needs a flush.
	Written(c *Command, moved int64)
	// AwaitCommit takes such a command over, and AwaitFlush a client's flush.
	AwaitCommit(*Command)
	AwaitFlush(*FlushRequest)
	// Committing reports whether some writes wait so, and Flushing whether a flush is under way.
	Committing() bool
	Flushing() bool
	// Losses counts them.
	Losses() uint64
}

// Keys is this host's standing with the LUN's reservations.
type Keys interface {
	WriteError() error
	Conflict(p *path.Path, clientRead, repeated bool) (again bool)
}

// A Disk owns the queue.
type Disk interface {
	HoldReason() string
	// HoldEnded says that I/O fails from now on.
	HoldEnded()
	// FreeQuarantine renews the sessions that keep an account's buffers.
	FreeQuarantine(*buffers.Account)
	// Overwriting says that a range is about to change; to other data, if data is set.
	Overwriting(start, end int64, data bool)
}

// A Queue is one disk's.
type Queue struct {
	g      *path.Group
	disk   Disk
	store  Store
	keys   Keys
	memory *buffers.Account
	// mostBytes is the longest read or write.
	mostBytes int64

	admission     admission
	reads, writes deque.Deque[*Command]
	retries       deque.Deque[*Command] // Those that some path has failed, or whose data is not yet verified.
	// writing holds the commands in flight that change the medium, with all their rounds to come.
	writing    []extent
	writesSent uint64
	// flushFailedAt is the last tag that was sent before a flush failed, and alone the write that is
	// being tried by itself after that.
	flushFailedAt descriptors.Tag
	alone         *Command
	// What the disk has shown: that it can flush, and that an UNMAP can take it long.
	flushed, slowUnmaps bool
	hold                hold
	stats               [env.Zero + 1]OpStats
}

type extent struct {
	start, end int64
	command    *Command
}

// New returns an empty queue for a disk that may borrow diskBytes from the pool.
func New(g *path.Group, disk Disk, store Store, keys Keys, diskBytes int64) *Queue {
	return &Queue{
		g: g, disk: disk, store: store, keys: keys, memory: g.Pool.NewAccount(g.Wake),
		mostBytes: min(MaxRequestBytes, max(diskBytes&^(buffers.ChunkBytes-1), buffers.ChunkBytes)),
	}
}

// Memory is what the disk has borrowed.
func (q *Queue) Memory() *buffers.Account { return q.memory }

// Len counts the commands that wait for a path.
func (q *Queue) Len() int { return q.reads.Len() + q.writes.Len() + q.retries.Len() }

// HasWrites reports whether some of them change the medium.
func (q *Queue) HasWrites() bool {
	return q.writes.Len() > 0 || q.retries.Any(func(c *Command) bool { return c.Op.Modifies() })
}

// Writing reports whether such a command is in flight.
func (q *Queue) Writing() bool { return len(q.writing) > 0 }

// WritingOn does so for one path.
func (q *Queue) WritingOn(p *path.Path) bool {
	return slices.ContainsFunc(q.writing, func(w extent) bool { return w.command.Path == p })
}

// WritesSent counts all that have been.
func (q *Queue) WritesSent() uint64 { return q.writesSent }

// WillChange reports whether a command that waits or is in flight writes part of a range.
func (q *Queue) WillChange(start, end int64) bool {
	changes := func(c *Command) bool { return c.Changes(start, end) }
	return slices.ContainsFunc(q.writing, func(w extent) bool { return changes(w.command) }) || q.writes.Any(changes) || q.retries.Any(changes)
}

// WaitingSince reports whether a command from before a time still waits: a write that no path has failed, or any other.
func (q *Queue) WaitingSince(before time.Duration) (write, other bool) {
	old := func(queue *deque.Deque[*Command]) bool { return queue.Len() > 0 && queue.Front().Began() < before }
	return old(&q.writes), old(&q.reads) || old(&q.retries)
}

func (q *Queue) of(c *Command) *deque.Deque[*Command] {
	switch {
	case c.Cached.Alone, c.Failing(), c.unverified > 0:
		return &q.retries
	case c.Op == env.Read:
		return &q.reads
	}
	return &q.writes
}

func (q *Queue) overlapsWriting(start, end int64) bool {
	for _, w := range q.writing {
		if start < w.end && w.start < end {
			return true
		}
	}
	return false
}

func (q *Queue) startWriting(c *Command) {
	start := c.Offset + c.done
	q.writing = append(q.writing, extent{start, c.Offset + c.Length, c})
	q.writesSent++
	q.disk.Overwriting(start, start+c.round, c.Op == env.Write)
	q.store.Writing(c)
}

func (q *Queue) endWriting(c *Command) {
	i, last := slices.IndexFunc(q.writing, func(w extent) bool { return w.command == c }), len(q.writing)-1
	q.writing[i], q.writing = q.writing[last], q.writing[:last]
}

// Fail ends the waiting requests that began before a time. Those in flight are the target's, and end
// when they come back.
func (q *Queue) Fail(before time.Duration, err error) {
	for _, queue := range [...]*deque.Deque[*Command]{&q.reads, &q.writes} {
		for n := queue.Len(); n > 0 && queue.Front().Began() < before; n-- {
			queue.Pop().Expire(err)
		}
	}
	q.takeRetries(func(c *Command) bool { return c.Began() < before }, func(c *Command) { c.Expire(err) })
	q.failWaiting(before, err)
}

// FailWrites ends the waiting commands that would change the medium.
func (q *Queue) FailWrites(err error) {
	for n := q.writes.Len(); n > 0; n-- {
		q.writes.Pop().Finish(err)
	}
	q.takeRetries(func(c *Command) bool { return c.Op.Modifies() }, func(c *Command) { c.Finish(err) })
}

func (q *Queue) takeRetries(match func(*Command) bool, visit func(*Command)) {
	for n := q.retries.Len(); n > 0; n-- {
		if c := q.retries.Pop(); match(c) {
			visit(c)
		} else {
			q.retries.PushBack(c)
		}
	}
}

// Dispatch sends the commands of requests, oldest first, until all have to wait.
func (q *Queue) Dispatch() {
	for n := q.retries.Len(); n > 0 && !q.store.RecoveryPending(); n-- {
		if c := q.retries.Pop(); !q.trySend(c) {
			q.retries.PushBack(c)
		}
	}
	reads, writes := true, true
	for !q.store.RecoveryPending() {
		reads, writes = reads && q.reads.Len() > 0, writes && q.writes.Len() > 0
		switch {
		case reads && (!writes || q.reads.Front().Began() <= q.writes.Front().Began()):
			reads = q.sendFirst(&q.reads)
		case writes:
			writes = q.sendFirst(&q.writes)
		default:
			return
		}
	}
}

func (q *Queue) sendFirst(queue *deque.Deque[*Command]) (sent bool) {
	c := queue.Pop()
	if sent = q.trySend(c); !sent {
		queue.PushFront(c)
	}
	return sent
}

// trySend reports whether c has been sent, or has ended.
func (q *Queue) trySend(c *Command) bool {
	if c.unverified > 0 {
		return c.verifyRead()
	}
	if c.OutOfPaths() {
		return true
	}
	if c.Void() {
		c.Restart()
	}
	return (!c.Op.Modifies() || q.mayWrite(c)) && c.Send(c.Pick())
}

// mayWrite holds a write back while an overlapping one is in flight: the target could apply the two
// in one order and answer in the other, and a replay would then change what reads had shown.
func (q *Queue) mayWrite(c *Command) bool {
	return q.keys.WriteError() == nil && q.store.Fenced() && !q.overlapsWriting(c.Offset+c.done, c.Offset+c.Length) && q.leavesAlone(c)
}
