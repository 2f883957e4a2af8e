package initiator

import (
	"errors"
	"slices"
	"time"

	"srpd/initiator/internal/buffers"
)

// An Op is what a request does.
type Op uint8

// The operations.
const (
	OpRead Op = iota
	OpWrite
	OpFlush // Makes every write that has been answered durable.
	OpTrim  // A hint; afterwards the blocks may read as anything they have held, or zeroes.
	OpZero
)

const (
	// MaxRequestBytes is the longest read or write.
	MaxRequestBytes = 32 << 20
	// zeroBytes is the buffer of an OpZero, for a LUN that has to be sent its zeroes.
	zeroBytes = 128 << 10
)

// Why a request fails, when the target has not said so itself.
var (
	ErrInvalid  = errors.New("request is misaligned, too large or past the end")
	ErrReadOnly = errors.New("disk is read-only")
	ErrNoSpace  = errors.New("target is out of space")
	ErrHoldOver = errors.New("disk was unreachable for longer than the hold time")
	ErrLost     = errors.New("acknowledged writes may have been lost")
	ErrClosed   = errors.New("disk is closed")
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
	disk   *Disk
	waiter Waiter
	stage  stage
	// own marks a flush that no user of the disk has asked for.
	own bool

	op             Op
	offset, length int64
	durable        bool // It may not be answered from a cache.
	mayUnmap       bool
	began          time.Duration
	early          bool   // Part of it needed no flush, and is only in the target's cache.
	losses         uint64 // The disk's count of them at that time.
	delayed        bool   // It has been counted as retried for long.

	commands []command
	buffers  [][]byte
	pending  int
	err      error
}

// NewRequest returns an idle request. It needs no closing.
func (d *Disk) NewRequest(w Waiter) *Request { return &Request{disk: d, waiter: w} }

// Begin describes the request and asks for its buffers. Offset and length are whole blocks, and
// ignored for a flush. After an error the request is idle.
func (r *Request) Begin(op Op, offset, length int64, fua bool) (ready bool, err error) {
	if r.stage != idle {
		panic("initiator: Begin of a request that is in use")
	}
	d := r.disk
	if op == OpFlush {
		offset, length = 0, 0
	}
	if err := d.check(op, offset, length); err != nil {
		d.countRefusal(op, offset, err)
		return false, err
	}
	r.op, r.offset, r.length, r.began = op, offset, length, d.in.now()
	r.durable, r.mayUnmap = op != OpRead && (fua || d.policy.Cache == UnflushedFUA), false
	r.early, r.delayed, r.err, r.stage = false, false, nil, awaitingBuffers
	if op == OpFlush || d.admit(r) {
		r.stage = lent
	}
	return r.stage == lent, nil
}

// AllowHole lets an OpZero unmap its blocks, if the LUN reads zeroes afterwards. It comes between Begin and Start.
func (r *Request) AllowHole() { r.mayUnmap = true }

func (d *Disk) check(op Op, offset, length int64) error {
	switch {
	case d.closed:
		return ErrClosed
	case op > OpZero, op != OpFlush && !d.holdsBlocks(offset, length),
		op <= OpWrite && length > min(MaxRequestBytes, max(d.in.opts.DiskBytes&^(buffers.ChunkBytes-1), buffers.ChunkBytes)):
		return ErrInvalid
	case d.info.ReadOnly && op != OpRead && op != OpFlush:
		return ErrReadOnly
	case d.preempted() && op != OpRead && op != OpFlush:
		return ErrPreempted
	case d.hold.over():
		return d.hold.err
	}
	return nil
}

func (d *Disk) holdsBlocks(offset, length int64) bool {
	return length > 0 && offset >= 0 && offset <= d.info.SizeBytes-length && (offset|length)&int64(d.info.BlockBytes-1) == 0
}

func (r *Request) ready() {
	r.stage = lent
	r.waiter.Ready()
}

// split makes one command for each segment, with all their buffers or none. A trim or zeroing is
// one command of many rounds.
func (r *Request) split(take func(length int64) (buffers.Buffer, bool)) bool {
	d := r.disk
	for at := int64(0); at < r.length; {
		length := min(r.length-at, d.segmentBytes)
		size := length
		switch r.op {
		case OpTrim:
			length, size = r.length, buffers.PageBytes
		case OpZero:
			length, size = r.length, min(r.length, zeroBytes)
		}
		buf, ok := take(size)
		if !ok {
			for i := range r.commands {
				r.commands[i].buf.Undo()
			}
			r.commands = r.commands[:0]
			return false
		}
		if r.op > OpWrite {
			clear(buf.Bytes())
		}
		r.commands = append(r.commands, command{disk: d, request: r, op: r.op, offset: r.offset + at, length: length, buf: buf})
		at += length
	}
	d.buffersLent()
	return true
}

// Buffers returns the memory of a read or a write, in order. A read's may move before Done.
// The caller may change the slice of slices, and may keep the memory until Release.
func (r *Request) Buffers() [][]byte {
	r.buffers = r.buffers[:0]
	if r.op <= OpWrite {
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
	d := r.disk
	r.stage, r.pending = started, len(r.commands)
	if r.op == OpFlush {
		d.awaitFlush(r)
	}
	for i := range r.commands {
		d.enqueue(&r.commands[i])
	}
}

func (r *Request) commandEnded(err error) {
	if r.err == nil {
		r.err = err
	}
	if r.pending--; r.pending > 0 {
		return
	}
	r.finish(r.err)
}

func (r *Request) finish(err error) {
	d := r.disk
	if err == nil && r.early && r.losses != d.loss.count {
		err = ErrLost
	}
	if !r.own {
		d.count(r, err)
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
		r.disk.withdraw(r)
	case idle, lent, ended:
	}
	if len(r.commands) > 0 {
		r.disk.buffersReturned()
	}
	for i := range r.commands {
		r.commands[i].buf.Release()
	}
	r.commands, r.stage = slices.Delete(r.commands, 0, len(r.commands)), idle
}
