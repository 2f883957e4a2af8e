package descriptors

import (
	"fmt"

	"srpd/transport"
)

// A Tag pairs a request with its response.
type Tag uint64

// A LUN is a logical unit's eight bytes on the wire, read as one big-endian number.
type LUN uint64

// A Request is whatever a send descriptor is sent for.
type Request interface{ LUN() LUN }

const (
	opCommand     = 0x02
	commandBytes  = 48 // Without additional CDB bytes and data descriptors.
	taskMgmtBytes = 48
	replyBytes    = 16
)

// A Send is a send descriptor: one IU and the work request that carries it.
type Send[R Request] struct {
	// IU is the whole segment. The caller encodes into it, tag included.
	IU      []byte
	Work    transport.Work
	Tag     Tag
	Request R

	pool       *Pool[R]
	index      int
	listed     bool
	place      uint64 // Of a reply: the connection's count of posts, with this one.
	prev, next *Send[R]
}

// Build readies the descriptor for a request. It leaves the IU's bytes alone.
func (s *Send[R]) Build(tag Tag, request R) {
	if s.listed {
		panic("descriptors: building a descriptor that is in flight")
	}
	p := s.pool
	*s = Send[R]{
		IU: s.IU, pool: p, index: s.index, Tag: tag, Request: request,
		Work: transport.Work{
			ID: transport.WorkID(s.index), Opcode: transport.OpSend,
			Addr: p.addr(s.index), Length: uint32(p.conn.iuBytes), LKey: p.region.LKey,
			Signalled: p.conn.asksForSignal(),
		},
	}
}

// length is how much of the IU goes on the wire.
func (s *Send[R]) length() int {
	iu := s.IU
	if len(iu) < commandBytes || iu[0] != opCommand {
		return taskMgmtBytes
	}
	n := commandBytes + int(iu[31]&^3)
	for _, d := range [...]struct{ format, count byte }{{iu[5] >> 4, iu[6]}, {iu[5] & 0xf, iu[7]}} {
		switch d.format {
		case 1: // Direct.
			n += 16
		case 2: // Indirect.
			n += 20 + 16*int(d.count)
		}
	}
	return n
}

// PostReply sends a CRED_RSP or an AER_RSP. No response follows, so it bypasses the sent list and
// is always signalled: the descriptor is free once it is Delivered.
func (s *Send[R]) PostReply() error {
	c := s.pool.conn
	if c.state != connected {
		return ErrNotConnected
	}
	s.Work.Length, s.Work.Signalled = replyBytes, true
	c.batch = append(c.batch[:0], s.Work)
	_, err := c.postBatch()
	s.place = c.posted
	return err
}

// Delivered reports whether a reply's send has completed.
func (s *Send[R]) Delivered() bool { return s.pool.conn.retired >= s.place }

// A Pool is a connection's send descriptors. The zero value is ready for SetUp.
type Pool[R Request] struct {
	array
	free []*Send[R]
}

// SetUp makes n descriptors of the negotiated IU size.
func (p *Pool[R]) SetUp(c *Connection, n int) error {
	const cacheLine = 64
	if err := p.setUp(c, n, (c.iuBytes+cacheLine-1)/cacheLine*cacheLine); err != nil {
		return fmt.Errorf("set up send descriptors: %w", err)
	}
	all := make([]Send[R], n)
	p.free = make([]*Send[R], n)
	for i := range all {
		all[i] = Send[R]{IU: p.bytes(i)[:c.iuBytes], pool: p, index: i}
		p.free[n-1-i] = &all[i]
	}
	return nil
}

// Free is the number of descriptors that Get can give.
func (p *Pool[R]) Free() int { return len(p.free) }

// Get takes the descriptor that was last in use, whose IU is likeliest to be in cache.
func (p *Pool[R]) Get() *Send[R] {
	s := p.free[len(p.free)-1]
	p.free = p.free[:len(p.free)-1]
	return s
}

// Put takes back a descriptor whose IU the peer is known to have received.
func (p *Pool[R]) Put(s *Send[R]) {
	if s.listed || len(p.free) == cap(p.free) {
		panic("descriptors: freeing a descriptor that is in flight or free")
	}
	var none R
	s.Request = none
	p.free = append(p.free, s)
}

// Destroy closes the connection, and frees the IUs once the queue pair is dead. It is harmless
// twice, or before SetUp.
func (p *Pool[R]) Destroy() {
	p.destroy()
	p.free = nil
}
