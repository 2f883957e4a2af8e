package ublk

import (
	"errors"

	"golang.org/x/sys/unix"

	"srpd/initiator"
)

// A tag names one of a device's requests, from its arrival to its answer.
type tag uint16

// A descriptor is a request as the kernel gives it.
type descriptor struct {
	opAndFlags, sectors uint32
	firstSector         uint64
	_                   uint64
}

const (
	opMask      = 0xff
	flagFUA     = 1 << 13
	flagNoUnmap = 1 << 15

	// noOp is one that the disk refuses.
	noOp = initiator.OpZero + 1
)

var ops = [...]initiator.Op{initiator.OpRead, initiator.OpWrite, initiator.OpFlush, initiator.OpTrim, noOp, initiator.OpZero}

// A Disk does the I/O, on the same loop.
type Disk interface {
	NewRequest(initiator.Waiter) *initiator.Request
}

// kernel is the driver's side of a Queue. All but close belong to the owner's loop.
type kernel interface {
	// answer takes a length, or a negative errno. It is sent later in the turn, or by answerNow.
	answer(t tag, result int32)
	answerNow()
	copy(t tag, buffers [][]byte, toKernel bool) (ok bool)
	close()
}

// A mode says what becomes of requests.
type mode uint8

const (
	serving  mode = iota
	draining      // New ones are left unanswered, so the kernel sends them to the next daemon.
	aborted       // So are those in hand.
	failing
	gone
)

// A Queue serves one device's requests. Its methods belong to the engine's loop.
type Queue struct {
	kernel kernel
	disk   Disk
	mode   mode
	slots  [Depth]*slot
	busy   int // Slots that are not idle.
	// left marks the requests that are being left to the next daemon.
	left [Depth]bool

	whenIdle, ended func()

	owner    Owner
	messages *[Depth]messages // Only with a front loop.
	copying  int              // Slots that it has.
}

type stage uint8

const (
	idle    stage = iota
	waiting       // For the disk's buffers.
	copying       // On a front loop.
	running
)

// A slot is a tag's request. It implements initiator.Waiter.
type slot struct {
	queue   *Queue
	tag     tag
	request *initiator.Request
	stage   stage
	op      initiator.Op
	payload int32 // Bytes that a read or a write carries.
	// answered says that the request runs on, although the kernel has been told that it failed.
	answered bool
	transfer transfer
}

func newQueue(k kernel, owner Owner, disk Disk, ended func()) *Queue {
	q := &Queue{kernel: k, owner: owner, disk: disk, ended: ended}
	if owner.Front != nil {
		q.bindMessages()
	}
	return q
}

// Drain starts no more requests, and calls idle when those in hand have been answered.
func (q *Queue) Drain(idle func()) {
	q.mode, q.whenIdle = max(q.mode, draining), idle
	q.settle()
}

// Abort answers nothing more. Requests that the disk has started run on.
func (q *Queue) Abort() {
	q.mode = max(q.mode, aborted)
	q.answerNow() // Or a flush could fail unheard.
	q.dropWaiting()
}

// Fail answers every request with an error, now and from now on, so that the device can be deleted.
func (q *Queue) Fail() {
	q.mode = max(q.mode, failing)
	q.dropWaiting()
	for t, s := range q.slots {
		if q.left[t] {
			q.refuse(tag(t))
		} else if s != nil && s.stage == running {
			s.answer(initiator.ErrClosed)
		}
	}
}

// refuse is for a request that the disk is not to be given.
func (q *Queue) refuse(t tag) {
	if q.left[t] = q.mode != failing; !q.left[t] {
		q.answer(t, -int32(unix.EIO))
	}
}

// Ended reports whether the device has gone, and the disk has finished its last request.
func (q *Queue) Ended() bool { return q.mode == gone && q.busy == 0 }

func (q *Queue) dropWaiting() {
	for _, s := range q.slots {
		if s != nil && s.stage == waiting {
			s.finish(initiator.ErrClosed)
		}
	}
}

func (q *Queue) deviceGone() {
	q.mode = gone
	q.dropWaiting()
	q.settle()
}

// settle tells whoever waits for requests to end.
func (q *Queue) settle() {
	if q.mode == gone && q.copying == 0 && q.kernel != (noKernel{}) {
		q.kernel.close()
		q.kernel = noKernel{}
	}
	if q.busy > 0 {
		return
	}
	if idle := q.whenIdle; idle != nil {
		q.whenIdle = nil
		idle()
	}
	if ended := q.ended; q.mode == gone && ended != nil {
		q.ended = nil
		ended()
	}
}

// noKernel stands for a device that has been closed.
type noKernel struct{}

func (noKernel) answer(tag, int32)             {}
func (noKernel) answerNow()                    {}
func (noKernel) copy(tag, [][]byte, bool) bool { return false }
func (noKernel) close()                        {}

func (q *Queue) arrived(t tag, d descriptor) {
	if q.mode != serving {
		q.refuse(t)
		return
	}
	s := q.slots[t]
	if s == nil {
		s = &slot{queue: q, tag: t}
		s.request, q.slots[t] = q.disk.NewRequest(s), s
	}
	q.busy++
	s.stage, s.op, s.payload, s.answered = waiting, noOp, 0, false
	if op := int(d.opAndFlags & opMask); op < len(ops) {
		s.op = ops[op]
	}
	length := int64(d.sectors) * sectorBytes
	if s.op <= initiator.OpWrite {
		s.payload = int32(length)
	}
	ready, err := s.request.Begin(s.op, int64(d.firstSector)*sectorBytes, length, d.opAndFlags&flagFUA != 0)
	if err != nil {
		s.finish(err)
		return
	}
	if s.op == initiator.OpZero && d.opAndFlags&flagNoUnmap == 0 {
		s.request.AllowHole()
	}
	if ready {
		s.Ready()
	}
}

// Ready implements initiator.Waiter.
func (s *slot) Ready() {
	if s.op == initiator.OpWrite {
		s.copy()
	} else {
		s.start()
	}
}

func (s *slot) start() {
	s.stage = running
	s.request.Start()
}

// Done implements initiator.Waiter.
func (s *slot) Done(err error) {
	if err == nil && s.op == initiator.OpRead && s.queue.mode <= draining {
		s.copy()
	} else {
		s.finish(err)
	}
}

var errCopy = errors.New("the kernel did not copy a request's data")

// copied follows the copy of a write's data from the kernel, or of a read's to it.
func (s *slot) copied(ok bool) {
	switch {
	case !ok:
		s.finish(errCopy)
	case s.op == initiator.OpRead:
		s.answered = true
		s.finish(nil)
	case s.queue.mode <= draining:
		s.start()
	default:
		s.finish(initiator.ErrClosed)
	}
}

func (s *slot) finish(err error) {
	q := s.queue
	s.answer(err)
	s.request.Release()
	s.stage = idle
	if q.busy--; q.mode != serving {
		q.settle()
	}
}

func (s *slot) answer(err error) {
	q := s.queue
	if s.answered {
		return
	}
	if s.answered = true; q.mode == aborted || q.mode == gone {
		q.refuse(s.tag)
		return
	}
	result := s.payload
	switch {
	case err == nil:
	case errors.Is(err, initiator.ErrNoSpace):
		result = -int32(unix.ENOSPC)
	default:
		result = -int32(unix.EIO)
	}
	q.answer(s.tag, result)
}
