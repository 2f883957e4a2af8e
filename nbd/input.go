package nbd

// Requests arrive in a staging buffer, many to a read. Payload that came with them is copied out;
// the rest of a payload is read straight into the backend's buffers.

import (
	"encoding/binary"
	"fmt"
	"math"
)

const (
	requestMagic = 0x25609513
	requestBytes = 28

	commandFUA    = 1 << 0
	commandNoHole = 1 << 1

	// stagingBytes takes a queue of 32 small writes in one read.
	stagingBytes = 33 * (requestBytes + 4096)
	// After a write of largeBytes another is likely, and staging its payload would copy it twice.
	largeBytes = 64 << 10
)

type input struct {
	staging    []byte
	start, end int   // What is unparsed.
	incoming   *slot // A write whose payload is still due.
	received   int   // Of that payload.
	lastLarge  bool
}

func (c *Conn) wantsInput() bool {
	switch {
	case c.closed || c.draining:
		return false
	case c.incoming != nil:
		return c.incoming.stage != waiting
	}
	return len(c.slots)-len(c.free) < maxRequests && c.held < c.heldLimit && !c.clients.pauses(c)
}

// read makes one system call, so that a busy client cannot keep the loop from the others.
func (c *Conn) read() {
	if c.parse(); !c.wantsInput() {
		c.peek.stop()
		return
	}
	direct, room := c.gatherInput()
	switch n := c.receive(room); {
	case n == 0:
		c.close(ErrHungUp)
	case n > 0:
		c.arrived(n, direct)
	}
}

// gatherInput lays out c.iovecs for so many new bytes, of which the first go direct to a write's buffers.
func (c *Conn) gatherInput() (direct, room int) {
	c.start, c.end = 0, copy(c.staging, c.staging[c.start:c.end])
	c.iovecs = c.iovecs[:0]
	c.gather(c.peek.stale(), 0)
	staging := c.staging
	if s := c.incoming; s != nil && s.stage == filling {
		skip := c.received
		for _, b := range s.buffers {
			skip = c.gather(b, skip)
		}
		direct = s.payload - c.received
	}
	if c.lastLarge && (c.incoming == nil || direct > 0) {
		staging = staging[:2*requestBytes]
	}
	c.gather(staging, c.end)
	return direct, direct + len(staging) - c.end
}

func (c *Conn) arrived(n, direct int) {
	if direct = min(direct, n); direct > 0 {
		c.received += direct
		c.movedAt = c.loop.Now()
	}
	c.end += n - direct
	c.clients.received()
	c.parse()
}

func (c *Conn) parse() {
	for c.wantsInput() {
		if s := c.incoming; s != nil {
			if c.takePayload(s); c.received < s.payload {
				return
			}
			if c.incoming = nil; s.stage == filling {
				s.start()
			} else {
				s.reply()
			}
		} else if c.end-c.start >= requestBytes {
			c.start += requestBytes
			c.begin((*[requestBytes]byte)(c.staging[c.start-requestBytes:]))
		} else {
			return
		}
	}
}

func (c *Conn) takePayload(s *slot) {
	data := c.staging[c.start:min(c.end, c.start+s.payload-c.received)]
	skip := c.received
	c.start += len(data)
	c.received += len(data)
	for _, b := range s.buffers {
		if skip < len(b) {
			data = data[copyUnaligned(b[skip:], data):]
		}
		skip = max(skip-len(b), 0)
	}
}

// copyUnaligned is copy, in pieces. Every other staged payload is off an 8-byte boundary, and without
// AVX Go moves more than 2 KiB of that a byte at a time.
func copyUnaligned(to, from []byte) (n int) {
	for length := min(len(to), len(from)); n < length; {
		n += copy(to[n:], from[n:min(n+2048, length)])
	}
	return n
}

func (c *Conn) begin(h *[requestBytes]byte) {
	be := binary.BigEndian
	flags, op := be.Uint16(h[4:]), Op(be.Uint16(h[6:]))
	offset, length := be.Uint64(h[16:]), int64(be.Uint32(h[24:]))
	switch magic := be.Uint32(h[:]); {
	case magic != requestMagic:
		c.close(fmt.Errorf("an NBD request begins with %#08x, not the magic number", magic))
		return
	case op == OpWrite && length > MaxPayloadBytes:
		c.close(fmt.Errorf("an NBD write of %d bytes is over the limit of %d", length, MaxPayloadBytes))
		return
	case op == opDisconnect:
		c.ending.Goodbye = true
		c.Drain()
		return
	}

	lone := len(c.free) == len(c.slots)
	if c.usage.Requests++; !lone {
		c.usage.Overlapped++
	}
	c.peek.note(lone && (op != OpWrite || length <= peekWriteBytes))
	s := c.takeSlot()
	s.op, s.offset, s.payload, s.arrivedAt, s.stage = op, offset, 0, c.loop.Now(), waiting
	copy(s.headerSpace[8:], h[8:16]) // The cookie is opaque.
	if op <= OpWrite {
		s.payload = int(length)
	}
	c.lastLarge = op == OpWrite && length >= largeBytes
	if op == OpWrite {
		c.incoming, c.received = s, 0
	}
	if op == opBlockStatus && flags&^commandOneExtent == 0 && offset <= math.MaxInt64 {
		s.askStatus(int64(offset), length, flags != 0)
		return
	}
	known := op <= OpWrite || op == OpFlush || op == OpTrim || op == OpZero
	if !known || flags&^(commandFUA|commandNoHole) != 0 || offset > math.MaxInt64 || s.payload > MaxPayloadBytes {
		s.Done(EINVAL)
		return
	}
	ready, errno := s.request.Begin(op, int64(offset), length, flags&commandFUA != 0)
	if errno != OK {
		s.Done(errno)
		return
	}
	if op == OpZero && flags&commandNoHole == 0 {
		if p, ok := s.request.(Puncher); ok {
			p.AllowHole()
		}
	}
	s.begun = true
	c.held += int64(s.payload)
	if ready {
		s.Ready()
	}
}

// dropIncoming forgets a write whose payload will not be read. Its client gets no reply.
func (c *Conn) dropIncoming() {
	if s := c.incoming; s != nil {
		c.incoming = nil
		s.recycle()
	}
}
