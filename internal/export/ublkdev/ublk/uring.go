package ublk

// As much of io_uring as ublk's commands need. The layouts are those of linux/io_uring.h.

import (
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	setupSubmitAll   = 1 << 7
	setupCoopTaskrun = 1 << 8
	setupWideEntries = 1 << 10 // IORING_SETUP_SQE128
	setupNoArray     = 1 << 16

	enterGetEvents = 1 << 0
	opCommand      = 46 // IORING_OP_URING_CMD

	entriesOffset = 0x10000000
)

type uringParams struct {
	sqEntries, cqEntries, flags uint32
	_                           [7]uint32
	sqHead, sqTail              uint32
	_                           [8]uint32
	cqHead, cqTail              uint32
	_                           [3]uint32
	completions                 uint32
	_                           [4]uint32
}

// An entry is the head of a submission. The command's own bytes follow it.
type entry struct {
	opcode   uint8
	_        [3]uint8
	fd       int32
	command  uint32
	_        [5]uint32
	userData uint64
	_        uint64
}

type completion struct {
	userData uint64
	result   int32
	_        uint32
}

// A uring takes submissions of type E, which begins with an entry.
type uring[E any] struct {
	fd                             int
	rings, entriesMemory           []byte
	sqHead, sqTail, cqHead, cqTail *atomic.Uint32
	entries                        []E
	completions                    []completion
	queued                         uint32 // The tail, with the entries that the kernel has not been shown.
}

// newUring makes one of size entries, which must be a power of two.
func newUring[E any](size, flags uint32) (*uring[E], error) {
	var e E
	if unsafe.Sizeof(e) > 64 {
		flags |= setupWideEntries
	}
	p := uringParams{flags: flags | setupSubmitAll | setupNoArray}
	fd, _, errno := unix.Syscall(unix.SYS_IO_URING_SETUP, uintptr(size), uintptr(unsafe.Pointer(&p)), 0)
	if errno != 0 {
		return nil, fmt.Errorf("set up io_uring: %w", errno)
	}
	r := &uring[E]{fd: int(fd)}
	mmap := func(offset int64, length uintptr) ([]byte, error) {
		return unix.Mmap(r.fd, offset, int(length), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE)
	}
	var ringsErr, entriesErr error
	r.rings, ringsErr = mmap(0, uintptr(p.completions)+uintptr(p.cqEntries)*unsafe.Sizeof(completion{}))
	r.entriesMemory, entriesErr = mmap(entriesOffset, uintptr(p.sqEntries)*unsafe.Sizeof(e))
	if err := errors.Join(ringsErr, entriesErr); err != nil {
		r.close()
		return nil, fmt.Errorf("map io_uring: %w", err)
	}
	counter := func(offset uint32) *atomic.Uint32 { return (*atomic.Uint32)(unsafe.Pointer(&r.rings[offset])) }
	r.sqHead, r.sqTail, r.cqHead, r.cqTail = counter(p.sqHead), counter(p.sqTail), counter(p.cqHead), counter(p.cqTail)
	r.entries = unsafe.Slice((*E)(unsafe.Pointer(&r.entriesMemory[0])), p.sqEntries)
	r.completions = unsafe.Slice((*completion)(unsafe.Pointer(&r.rings[p.completions])), p.cqEntries)
	return r, nil
}

func (r *uring[E]) close() {
	_ = unix.Munmap(r.rings)
	_ = unix.Munmap(r.entriesMemory)
	_ = unix.Close(r.fd)
}

// queue adds a submission. The caller sees to it that there is room.
func (r *uring[E]) queue(e E) {
	r.entries[r.queued&uint32(len(r.entries)-1)] = e
	r.queued++
}

func (r *uring[E]) unsubmitted() uint32 { return r.queued - r.sqHead.Load() }

// submit does not wait, so Go's scheduler need not hear of it. What the kernel lacks the memory to
// take stays unsubmitted.
func (r *uring[E]) submit() {
	if n := r.unsubmitted(); n > 0 {
		r.sqTail.Store(r.queued)
		_, _, _ = unix.RawSyscall6(unix.SYS_IO_URING_ENTER, uintptr(r.fd), uintptr(n), 0, 0, 0, 0)
	}
}

func (r *uring[E]) take() (c completion, ok bool) {
	head := r.cqHead.Load()
	if head == r.cqTail.Load() {
		return c, false
	}
	c = r.completions[head&uint32(len(r.completions)-1)]
	r.cqHead.Store(head + 1)
	return c, true
}

// call submits e and waits for it. Nothing else may be under way.
func (r *uring[E]) call(e E) (result int32, err error) {
	runtime.LockOSThread() // The completion is delivered through the thread that submitted.
	defer runtime.UnlockOSThread()
	r.queue(e)
	r.sqTail.Store(r.queued)
	for {
		_, _, errno := unix.Syscall6(unix.SYS_IO_URING_ENTER, uintptr(r.fd), uintptr(r.unsubmitted()), 1, enterGetEvents, 0, 0)
		if c, ok := r.take(); ok {
			return c.result, nil
		}
		if errno != 0 && errno != unix.EINTR && errno != unix.EAGAIN {
			return 0, errno
		}
	}
}
