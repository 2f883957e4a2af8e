// Package descriptors keeps the memory and the records of one connection's information units
// (IUs): the ring that receives them, and the list of those sent and not yet answered.
package descriptors

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"srpd/transport"
)

// signalEvery is how many sends share one completion.
const signalEvery = 32

// Reasons to refuse a post.
var (
	ErrNotConnected = errors.New("not connected")
	ErrTooLarge     = errors.New("IU is larger than the negotiated size")
	ErrQueueFull    = errors.New("send queue is full")
)

type state uint8

const (
	connecting state = iota
	connected
	closing
	closed
)

// A Connection is a queue pair with its negotiated sizes and its send-queue account. Like its
// transport.Conn, it belongs to one event loop.
type Connection struct {
	conn     transport.Conn
	state    state
	whenDead []func()
	iuBytes  int

	untilSignal int

	// A completion retires its send and every unsignalled one before it.
	posted, retired uint64
	marks           []uint64 // A ring of the value of posted after each signalled send.
	oldest, newest  uint64
	batch           []transport.Work
}

// NewConnection wraps a connection that is still being made, whose send queue holds sendDepth
// requests.
func NewConnection(conn transport.Conn, sendDepth int) *Connection {
	return &Connection{conn: conn, marks: make([]uint64, sendDepth), batch: make([]transport.Work, 0, sendDepth)}
}

// Established records the outcome of the login, and allows posts.
func (c *Connection) Established(iuBytes int) {
	if c.state == connecting {
		c.state, c.iuBytes = connected, iuBytes
		c.untilSignal = c.signalInterval()
	}
}

// SignalNext asks for a completion of the next descriptor that is built.
func (c *Connection) SignalNext() { c.untilSignal = 1 }

func (c *Connection) signalInterval() int { return min(signalEvery, max(len(c.marks)/2, 1)) }

func (c *Connection) asksForSignal() bool {
	if c.untilSignal--; c.untilSignal > 0 {
		return false
	}
	c.untilSignal = c.signalInterval()
	return true
}

// Room is the number of free places in the send queue.
func (c *Connection) Room() int { return len(c.marks) - int(c.posted-c.retired) }

// SendCompleted accounts for one send completion.
func (c *Connection) SendCompleted() {
	if c.oldest < c.newest {
		c.retired = c.marks[c.oldest%uint64(len(c.marks))]
		c.oldest++
	}
}

// postBatch posts c.batch, and returns how many went.
func (c *Connection) postBatch() (int, error) {
	if len(c.batch) > c.Room() {
		return 0, ErrQueueFull
	}
	n, err := c.conn.PostSend(c.batch)
	for _, w := range c.batch[:n] {
		if c.posted++; w.Signalled {
			c.marks[c.newest%uint64(len(c.marks))] = c.posted
			c.newest++
		}
	}
	return n, err
}

// Close kills the queue pair, and calls done once it is dead and its memory deregistered. It may
// be called any number of times.
func (c *Connection) Close(done func()) {
	if c.state == closed {
		done()
		return
	}
	c.whenDead = append(c.whenDead, done)
	if c.state == closing {
		return
	}
	c.state = closing
	c.conn.Close(func() {
		c.state = closed
		for _, f := range c.whenDead {
			f()
		}
		c.whenDead = nil
	})
}

// An array is equal segments of memory, registered once and out of the peer's reach.
type array struct {
	conn    *Connection
	mem     []byte
	region  transport.Region
	segment int
}

func (a *array) setUp(c *Connection, n, segment int) error {
	mem, err := unix.Mmap(-1, 0, n*segment, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return fmt.Errorf("map %d IUs of %d bytes: %w", n, segment, err)
	}
	region, err := c.conn.Register(mem, transport.LocalWrite)
	if err != nil {
		return errors.Join(err, unix.Munmap(mem))
	}
	*a = array{c, mem, region, segment}
	return nil
}

func (a *array) bytes(i int) []byte { return a.mem[i*a.segment:][:a.segment:a.segment] }
func (a *array) addr(i int) uint64  { return a.region.Addr + uint64(i*a.segment) }

// destroy closes the connection first, because posted work points into the array.
func (a *array) destroy() {
	if mem := a.mem; mem != nil {
		a.conn.Close(func() { _ = unix.Munmap(mem) })
	}
	*a = array{}
}
