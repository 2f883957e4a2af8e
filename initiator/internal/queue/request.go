package queue

import (
	"errors"
	"slices"
	"time"

	"srpd/initiator/internal/buffers"
	"srpd/initiator/internal/env"
	"srpd/initiator/internal/policy"
)

const (
	// MaxRequestBytes is the longest read or write.
	MaxRequestBytes = 32 << 20
	// ZeroBytes is the buffer of a zeroing, for a LUN that has to be sent its zeroes.
	ZeroBytes = 128 << 10
)

// Why a request fails, when the target has not said so itself.
var (
	ErrInvalid  = errors.New("request is misaligned, too large or past the end")
	ErrReadOnly = errors.New("disk is read-only")
	ErrNoSpace  = errors.New("target is out of space")
	ErrHoldOver = errors.New("disk was unreachable for longer than the hold time")
	ErrLost     = errors.New("acknowledged writes may have been lost")
)

// A Waiter hears about one request, never from inside a call on that request.
type Waiter interface {
	// Ready says that the buffers which Begin could not lend at once are there.
	Ready()
	// Done ends the request. It comes with an error in place of Ready if the wait was in vain.
	Done(err error)
}

type stage uint8

const (
	idle stage = iota
	awaitingBuffers
	lent
	started
	ended
)

// A Request is asynchronous I/O on the disk's own buffers, and is meant to be reused:
// Begin, (Ready), fill Buffers for a write, Start, Done, read Buffers for a read, Release.
type Request struct {
	q      *Queue
	waiter Waiter
	stage  stage
	// own marks a flush that no user of the disk has asked for.
	own bool

	op             env.Op
	offset, length int64
	durable        bool // It may not be answered from a cache.
	mayUnmap       bool
	began          time.Duration
	early          bool   // Part of it needed no flush, and is only in the target's cache.
	losses         uint64 // The disk's count of them at that time.
	delayed        bool   // It has been counted as retried for long.

	commands []Command
	buffers  [][]byte
	pending  int
	err      error
}

// NewRequest returns an idle request. It needs no closing.
func (q *Queue) NewRequest(w Waiter) *Request { return &Request{q: q, waiter: w} }

// Begin describes the request and asks for its buffers. Offset and length are whole blocks, and
// ignored for a flush. After an error the request is idle.
func (r *Request) Begin(op env.Op, offset, length int64, fua bool) (ready bool, err error) {
	if r.stage != idle {
		panic("initiator: Begin of a request that is in use")
	}
	q := r.q
	if op == env.Flush {
		offset, length = 0, 0
	}
	if err := q.check(op, offset, length); err != nil {
		if q.hold.err != nil {
			q.hold.refusedAt = q.g.Now()
		}
		q.countRefusal(op, offset, err)
		return false, err
	}
	r.op, r.offset, r.length, r.began = op, offset, length, q.g.Now()
	r.durable, r.mayUnmap = op != env.Read && (fua || q.g.Policy.Cache == policy.UnflushedFUA), false
	r.early, r.delayed, r.err, r.stage = false, false, nil, awaitingBuffers
	if op == env.Flush || q.admit(r) {
		r.stage = lent
	}
	return r.stage == lent, nil
}

// AllowHole lets an OpZero unmap its blocks, if the LUN reads zeroes afterwards. It comes between Begin and Start.
func (r *Request) AllowHole() { r.mayUnmap = true }

func (q *Queue) check(op env.Op, offset, length int64) error {
	switch {
	case q.g.Closed:
		return env.ErrClosed
	case op > env.Zero, op != env.Flush && !q.g.HoldsBlocks(offset, length), op <= env.Write && length > q.mostBytes:
		return ErrInvalid
	case !op.Modifies():
	case q.g.Info.ReadOnly:
		return ErrReadOnly
	case q.keys.WriteError() != nil:
		return q.keys.WriteError()
	}
	return q.hold.err
}

func (r *Request) ready() {
	r.stage = lent
	r.waiter.Ready()
}

// split makes one command for each segment, with all their buffers or none. The commands of a trim or
// a zeroing have many rounds.
func (r *Request) split(take func(length int64) (buffers.Buffer, bool)) bool {
	q := r.q
	for at := int64(0); at < r.length; {
		length := min(r.length-at, q.g.SegmentBytes)
		size := length
		switch r.op {
		case env.Trim:
			length, size = q.trimPart(r.offset+at, r.length-at, r.length), buffers.PageBytes
		case env.Zero:
			length, size = r.length, min(r.length, ZeroBytes)
		}
		buf, ok := take(size)
		if !ok {
			for i := range r.commands {
				r.commands[i].buf.Undo()
			}
			r.commands = r.commands[:0]
			return false
		}
		if r.op > env.Write {
			clear(buf.Bytes())
		}
		r.commands = append(r.commands, Command{q: q, owner: parts{}, request: r, Op: r.op, Offset: r.offset + at, Length: length, buf: buf})
		at += length
	}
	q.admission.lent++
	return true
}

// Buffers returns the memory of a read or a write, in order. A read's may move before Done.
// The caller may change the slice of slices, and may keep the memory until Release.
func (r *Request) Buffers() [][]byte {
	r.buffers = r.buffers[:0]
	if r.op <= env.Write {
		for i := range r.commands {
			r.buffers = append(r.buffers, r.commands[i].buf.Bytes())
		}
	}
	return r.buffers
}

// Start hands the buffers to the disk until Done.
func (r *Request) Start() {
	if r.stage != lent {
		panic("initiator: Start of a request that has no buffers")
	}
	q := r.q
	r.stage, r.pending = started, len(r.commands)
	if r.op == env.Flush {
		q.store.AwaitFlush((*FlushRequest)(r))
	}
	for i := range r.commands {
		q.of(&r.commands[i]).PushBack(&r.commands[i])
	}
	q.g.Wake()
}

func (r *Request) finish(err error) {
	q := r.q
	if err == nil && r.early && r.losses != q.store.Losses() {
		err = ErrLost
	}
	if !r.own {
		q.count(r, err)
	}
	r.stage = ended
	r.waiter.Done(err)
}

// Release gives the buffers back and makes the request idle. It may come at any time but between
// Start and Done.
func (r *Request) Release() {
	switch r.stage {
	case started:
		panic("initiator: Release of a request that is in flight")
	case awaitingBuffers:
		r.q.withdraw(r)
	case idle, lent, ended:
	}
	if len(r.commands) > 0 {
		r.q.admission.lent--
	}
	for i := range r.commands {
		r.commands[i].buf.Release()
	}
	r.commands, r.stage = slices.Delete(r.commands, 0, len(r.commands)), idle
}
