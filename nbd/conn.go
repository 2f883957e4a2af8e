package nbd

import (
	"errors"
	"fmt"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"srpd/reactor"
)

const (
	maxRequests = 256  // Twice the kernel's queue.
	maxIovecs   = 1024 // The most in one system call.
)

// An Ending says how a Conn ended.
type Ending struct {
	// Err is nil after Drain, Abort or a client's orderly goodbye.
	Err error
	// Goodbye says that the client asked for the end.
	Goodbye bool
	// Unreported says that a request failed and the client was never told.
	Unreported bool
}

// ErrHungUp ends a Conn whose client left without saying so.
var ErrHungUp = errors.New("the client hung up")

// A Conn serves requests from one socket. Its methods belong to the loop.
type Conn struct {
	loop      reactor.Dispatcher
	fd        int
	backend   Backend
	heldLimit int64
	ended     func(Ending)
	terms     Terms
	clients   *Clients // Nil for a device's only one.

	slots []*slot
	free  []*slot
	held  int64 // Bytes of the reads and writes in the busy slots.

	input
	output
	peek   peeker
	relay  relay
	iovecs []unix.Iovec
	usage  Usage
	timed  bool

	watching reactor.Events
	movedAt  time.Duration // When the client last took or gave a byte that was due.
	draining bool
	hungUp   bool // As far as clients has seen.
	closed   bool
	ending   Ending
	advance  func() // Bound once, so that deferring it does not allocate.
	due      bool
}

// Serve takes over a connected stream socket that is past any handshake. It stops reading while
// the client's requests hold heldLimit bytes of buffers. ended runs once the socket is closed and
// the backend has finished every request, so that none can still change the device.
func Serve(loop *reactor.Loop, fd int, backend Backend, heldLimit int64, ended func(Ending)) *Conn {
	return serve(loop, fd, backend, heldLimit, ended)
}

func serve(loop reactor.Dispatcher, fd int, backend Backend, heldLimit int64, ended func(Ending)) *Conn {
	c := &Conn{loop: loop, fd: fd, backend: backend, heldLimit: heldLimit, ended: ended, watching: reactor.Readable}
	c.staging, c.advance = make([]byte, stagingBytes), c.step
	c.peek.setUp(fd)
	if err := errors.Join(unix.SetNonblock(fd, true), loop.Watch(fd, c.watching, c.event)); err != nil {
		c.close(err)
	}
	return c
}

// Drain reads no more requests, and closes the socket when those in hand have been answered.
func (c *Conn) Drain() {
	c.draining = true
	c.relay.pin()
	if !c.relay.receive.lent {
		c.dropIncoming()
	}
	c.soon()
}

// Abort closes the socket now. Requests that the backend has started run on, unanswered.
func (c *Conn) Abort() { c.close(nil) }

// Oldest is the age of the oldest unanswered request, or 0 if there is none.
func (c *Conn) Oldest() (age time.Duration) {
	for _, s := range c.slots {
		if s.stage != unused {
			age = max(age, c.loop.Now()-s.arrivedAt, 1)
		}
	}
	return age
}

// StalledFor is how long the client has kept buffers waiting, by not taking a reply or not sending
// the rest of a write.
func (c *Conn) StalledFor() time.Duration {
	if !c.closed && (c.blocked || c.relay.send.lent) || c.incoming != nil && c.incoming.stage == filling {
		return c.loop.Now() - c.movedAt
	}
	return 0
}

func (c *Conn) event(events reactor.Events) {
	if c.relay.away() {
		if events&reactor.Closed != 0 {
			c.relay.pin()
		}
		return
	}
	if events&reactor.Writable != 0 {
		c.blocked = false
	}
	if events != reactor.Readable || !c.wantsInput() {
		c.peek.stop() // This event will not empty the socket, so it must come again.
	}
	if events&reactor.Readable != 0 && c.wantsInput() {
		c.read()
	} else if events&reactor.Closed != 0 {
		c.close(ErrHungUp)
	}
	c.soon()
}

func (c *Conn) soon() {
	if !c.due {
		c.due = true
		c.loop.Defer(c.advance)
	}
}

// step sends the turn's replies, and takes up input that had to wait.
func (c *Conn) step() {
	if c.relay.move(); !c.relay.away() {
		c.write()
	}
	c.clients.resume()
	c.due = false
	c.parse()
	idle := len(c.free) == len(c.slots) && !c.relay.away()
	if idle && c.draining {
		c.close(nil)
	}
	if c.closed {
		if ended := c.ended; idle && ended != nil {
			c.ended = nil
			c.clients.remove(c)
			ended(c.ending)
		}
		return
	}
	if c.relay.away() {
		c.lend()
	}
	if want := c.awaited(); want != c.watching {
		c.watching = want
		if err := c.loop.Rewatch(c.fd, want); err != nil {
			c.close(err)
		}
	}
}

func (c *Conn) awaited() (want reactor.Events) {
	if c.relay.away() {
		return reactor.OnChange
	}
	if c.wantsInput() {
		want |= reactor.Readable
	}
	if c.blocked {
		want |= reactor.Writable
	}
	if want == reactor.Readable && c.peek.on() {
		want |= reactor.OnChange | reactor.InputEnded
	}
	return want
}

func (c *Conn) close(err error) {
	if c.closed {
		return
	}
	c.closed, c.ending.Err, c.incoming = true, err, nil
	c.loop.Forget(c.fd)
	// The peer must see the end even if a child process holds a copy for a moment.
	_ = unix.Shutdown(c.fd, unix.SHUT_RDWR)
	for _, s := range c.slots {
		if s.stage == waiting { // Or its buffers might come, and start it.
			s.abandon()
		}
	}
	if c.relay.pin(); !c.relay.away() {
		c.release()
	}
	c.soon()
}

// release gives up the descriptor and the buffers of a closed Conn, once no front loop can use them.
func (c *Conn) release() {
	_ = unix.Close(c.fd)
	c.replies, c.blocked = nil, false
	for _, s := range c.slots {
		if s.stage != unused && s.stage != running {
			s.abandon()
		}
	}
}

// transfer receives into c.iovecs or sends them; n is -1 if it would block.
func (c *Conn) transfer(trap, flags uintptr) int {
	var began time.Time
	if c.timed {
		began = time.Now()
	}
	n, errno := transfer(trap, c.fd, c.iovecs, flags)
	if c.timed {
		c.usage.SocketTime += time.Since(began)
	}
	switch errno {
	case 0:
		return n
	case unix.EAGAIN:
	case unix.EPIPE, unix.ECONNRESET:
		c.close(ErrHungUp)
	default:
		c.close(fmt.Errorf("NBD socket: %w", errno))
	}
	return -1
}

// transfer gives 0 with an error. The socket never blocks, so Go's scheduler need not hear of the call.
func transfer(trap uintptr, fd int, iovecs []unix.Iovec, flags uintptr) (int, unix.Errno) {
	message := unix.Msghdr{Iov: &iovecs[0]}
	message.SetIovlen(min(len(iovecs), maxIovecs))
	for {
		switch n, _, errno := unix.RawSyscall(trap, uintptr(fd), uintptr(unsafe.Pointer(&message)), flags); errno {
		case 0:
			return int(n), 0
		case unix.EINTR:
		default:
			return 0, errno
		}
	}
}

// gather appends what is left of b after skip bytes to c.iovecs, and returns what is left of skip.
func (c *Conn) gather(b []byte, skip int) int {
	if skip >= len(b) {
		return skip - len(b)
	}
	v := unix.Iovec{Base: &b[skip]}
	v.SetLen(len(b) - skip)
	c.iovecs = append(c.iovecs, v)
	return 0
}
