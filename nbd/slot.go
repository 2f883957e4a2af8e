package nbd

import (
	"encoding/binary"
	"time"
)

const (
	replyMagic = 0x67446698
	replyBytes = 16
)

type stage uint8

const (
	unused   stage = iota
	waiting        // For the backend's buffers.
	filling        // The payload of a write is arriving.
	skipping       // The payload of a write that has already failed is arriving.
	running
	replying
)

// A slot is one request, from its header to the last byte of its reply.
type slot struct {
	conn    *Conn
	request Request
	stage   stage
	begun   bool // The request needs a Release.

	op          Op
	payload     int // Bytes that a read or a write carries.
	arrivedAt   time.Duration
	errno       Errno
	offset      uint64
	header      []byte // The reply's, in headerSpace.
	headerSpace [chunkBytes + 8]byte
	buffers     [][]byte
}

func (c *Conn) takeSlot() *slot {
	if n := len(c.free); n > 0 {
		s := c.free[n-1]
		c.free = c.free[:n-1]
		return s
	}
	s := &slot{conn: c}
	s.request = c.backend.NewRequest(s)
	c.slots = append(c.slots, s)
	return s
}

// Ready implements Waiter.
func (s *slot) Ready() {
	if s.op != OpWrite {
		s.start()
		return
	}
	c := s.conn
	s.stage, s.buffers, c.movedAt = filling, s.request.Buffers(), c.loop.Now()
	c.soon()
}

func (s *slot) start() {
	s.stage, s.buffers = running, nil
	s.request.Start()
}

// Done implements Waiter.
func (s *slot) Done(errno Errno) {
	c := s.conn
	s.errno = errno
	c.soon()
	if errno == OK && s.op == OpRead {
		s.buffers = s.request.Buffers()
	} else {
		s.release()
	}
	switch {
	case c.closed:
		s.abandon()
	case s == c.incoming:
		s.stage = skipping
	default:
		s.reply()
	}
}

func (s *slot) reply() {
	if s.conn.terms.structured && (s.op == OpRead || s.op == opBlockStatus) {
		s.putChunk()
	} else {
		s.header = s.headerSpace[:replyBytes]
		binary.BigEndian.PutUint32(s.header, replyMagic)
		binary.BigEndian.PutUint32(s.header[4:], uint32(s.errno))
	}
	s.stage = replying
	s.conn.replies = append(s.conn.replies, s)
	s.conn.soon()
}

func (s *slot) release() {
	if s.begun {
		s.begun, s.buffers = false, nil
		s.conn.held -= int64(s.payload)
		s.request.Release()
	}
}

func (s *slot) recycle() {
	s.release()
	s.stage, s.errno, s.buffers = unused, OK, nil
	s.conn.free = append(s.conn.free, s)
}

func (s *slot) abandon() {
	if s.errno != OK {
		s.conn.ending.Unreported = true
	}
	s.recycle()
}
