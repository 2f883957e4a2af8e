package ublk

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"srpd/reactor"
)

const (
	commandFetch  = 3<<30 | 16<<16 | 'u'<<8 | 0x20
	commandCommit = 3<<30 | 16<<16 | 'u'<<8 | 0x21 // And fetch the tag's next request.

	// A tag has one command at a time, so a ring with room for all its devices' tags never overflows.
	devicesPerRing = 16

	// A request's data is at this offset of the character device.
	dataOffset   = 0x80000000
	dataTagShift = 25
)

type ioEntry struct {
	entry
	_      uint16
	tag    tag
	result int32
	_      uint64
}

// A Server serves devices. The zero value is ready.
type Server struct {
	mu    sync.Mutex // Held while a queue is opened.
	rings []*ring
}

// A ring carries the commands of several devices, so that a turn's answers go in one call. It belongs
// to their owner, and stays for the life of the process.
type ring struct {
	*uring[ioEntry]
	loop       *reactor.Loop
	channels   [devicesPerRing]*channel
	due        bool
	flushLater func() // Bound once, so that deferring it does not allocate.
}

// Open asks for a device's requests, which come once it has been recovered. It waits for
// the owner. ended runs on the engine's loop when the device has gone, and the disk has finished its last request.
func (s *Server) Open(owner Owner, index Index, disk Disk, ended func()) (*Queue, error) {
	fd, err := index.open()
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	c := &channel{fd: fd}
	if c.ring, err = s.ringWithRoom(owner.Loop); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	err = errors.New("the daemon is stopping")
	c.queue = newQueue(c, owner, disk, ended)
	owner.Loop.Call(func() { err = c.start() })
	if err != nil {
		return nil, fmt.Errorf("serve /dev/%s: %w", index.Name(), err)
	}
	return c.queue, nil
}

func (s *Server) ringWithRoom(loop *reactor.Loop) (r *ring, err error) {
	loop.Call(func() {
		if i := slices.IndexFunc(s.rings, func(r *ring) bool { return r.loop == loop && slices.Contains(r.channels[:], nil) }); i >= 0 {
			r = s.rings[i]
		}
	})
	if r != nil {
		return r, nil
	}
	r = &ring{loop: loop}
	r.flushLater = func() { r.due = false; r.submit() }
	if r.uring, err = newUring[ioEntry](devicesPerRing*Depth, setupCoopTaskrun); err != nil {
		return nil, err
	}
	loop.Call(func() {
		// A request that comes while the loop sleeps interrupts it. The watch is for one just before.
		if err = loop.Watch(r.fd, reactor.Readable, nil); err == nil {
			loop.AddPoller(r)
		}
	})
	if err != nil {
		r.close()
		return nil, fmt.Errorf("set up io_uring: %w", err)
	}
	s.rings = append(s.rings, r)
	return r, nil
}

// Arm implements reactor.Poller.
func (*ring) Arm() {}

// Poll implements reactor.Poller.
func (r *ring) Poll() (found bool) {
	if found = !r.due && r.unsubmitted() > 0; found {
		r.submit()
	}
	for {
		c, ok := r.take()
		if !ok {
			return found
		}
		found = true
		r.channels[c.userData/Depth].completed(tag(c.userData%Depth), c.result)
	}
}

// A channel is a device's character node. It implements kernel.
type channel struct {
	ring        *ring
	slot        int // In the ring's channels.
	fd          int
	queue       *Queue
	mapping     []byte
	descriptors *[Depth]descriptor
	endedTags   int
	failure     error // Why the first of those ended.
}

func commandFor(command uint32, fd, slot int, t tag, result int32) ioEntry {
	return ioEntry{entry: entry{opcode: opCommand, fd: int32(fd), command: command, userData: uint64(slot*Depth) + uint64(t)}, tag: t, result: result}
}

// fetchAll makes one call, since a device that was killed with only some tags fetched cannot be recovered.
func fetchAll(r *uring[ioEntry], fd, slot int) {
	for t := range tag(Depth) {
		r.queue(commandFor(commandFetch, fd, slot, t, 0))
	}
	for r.unsubmitted() > 0 {
		r.submit()
	}
}

// start fetches before it maps. After a kill between the two in the other order, no process could map again.
func (c *channel) start() (err error) {
	r := c.ring
	c.slot = slices.Index(r.channels[:], nil)
	r.channels[c.slot] = c
	fetchAll(r.uring, c.fd, c.slot)
	pages := (int(unsafe.Sizeof(*c.descriptors))-1)/os.Getpagesize() + 1
	if c.mapping, err = unix.Mmap(c.fd, 0, pages*os.Getpagesize(), unix.PROT_READ, unix.MAP_SHARED); err == nil {
		c.descriptors = (*[Depth]descriptor)(unsafe.Pointer(&c.mapping[0]))
	}
	r.Poll()
	return cmp.Or(c.failure, err)
}

func (c *channel) completed(t tag, result int32) {
	if result >= 0 {
		if c.descriptors != nil { // Otherwise it is left to the next daemon.
			c.queue.fetched(t, c.descriptors[t])
		}
		return
	}
	if c.endedTags++; c.failure == nil {
		c.failure = unix.Errno(-result)
	}
	if c.endedTags == Depth {
		c.ring.channels[c.slot] = nil
		c.queue.fetchesEnded()
	}
}

func (c *channel) answer(t tag, result int32) {
	c.ring.queue(commandFor(commandCommit, c.fd, c.slot, t, result))
	if r := c.ring; !r.due {
		r.due = true
		r.loop.Defer(r.flushLater)
	}
}

func (c *channel) answerNow() { c.ring.submit() }

// copy never waits, so Go's scheduler need not hear of it.
func (c *channel) copy(t tag, buffers [][]byte, toKernel bool) bool {
	trap, offset := uintptr(unix.SYS_PREAD64), dataOffset+uintptr(t)<<dataTagShift
	if toKernel {
		trap = unix.SYS_PWRITE64
	}
	for _, b := range buffers {
		for len(b) > 0 {
			n, _, errno := unix.RawSyscall6(trap, uintptr(c.fd), uintptr(unsafe.Pointer(&b[0])), uintptr(len(b)), offset, 0, 0)
			if errno != 0 || n == 0 {
				return false
			}
			b, offset = b[n:], offset+n
		}
	}
	return true
}

func (c *channel) close() {
	_ = unix.Munmap(c.mapping)
	_ = unix.Close(c.fd)
}
