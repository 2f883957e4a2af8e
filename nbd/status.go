package nbd

// Block status, and the structured replies that it needs. Every reply here is one chunk.

import (
	"encoding/binary"
	"slices"
)

const (
	opBlockStatus Op = 7

	commandOneExtent = 1 << 3

	chunkMagic = 0x668e33ef
	chunkBytes = 20
	chunkDone  = 1 << 0

	chunkData   = 1
	chunkStatus = 5
	chunkError  = 1<<15 | 1

	allocationContext = "base:allocation"
	allocationID      = 1
	stateHole         = 1 << 0
	stateZero         = 1 << 1
)

// An Extent is a run of blocks that are alike.
type Extent struct {
	Length     int64
	Hole, Zero bool
}

// A Mapper is a Backend that knows where its holes are.
type Mapper interface {
	// Extents describes a range from its start, and may stop short of its end. done is not called after
	// an error, and never from inside the call.
	Extents(offset, length int64, done func([]Extent)) Errno
}

// Terms are what a client has asked for in its handshake. The zero value is simple replies.
type Terms struct{ structured, allocation bool }

// Honor must come in the same turn as Serve, for a socket on which Negotiate has run.
func (c *Conn) Honor(t Terms) { c.terms = t }

func (s *slot) askStatus(offset, length int64, onlyOne bool) {
	answer := func(extents []Extent) {
		if onlyOne {
			extents = extents[:1]
		}
		body := binary.BigEndian.AppendUint32(nil, allocationID)
		for _, e := range extents {
			var state uint32
			if e.Hole {
				state |= stateHole
			}
			if e.Zero {
				state |= stateZero
			}
			body = binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(body, uint32(e.Length)), state)
		}
		s.buffers, s.payload = [][]byte{body}, len(body)
		s.Done(OK)
	}
	s.stage = running
	mapper, ok := s.conn.backend.(Mapper)
	switch {
	case !s.conn.terms.allocation || length == 0:
		s.Done(EINVAL)
	case !ok:
		answer([]Extent{{Length: length}})
	default:
		if errno := mapper.Extents(offset, length, answer); errno != OK {
			s.Done(errno)
		}
	}
}

// putChunk makes the reply's header that of a chunk. The cookie is at the same place in both.
func (s *slot) putChunk() {
	be, h := binary.BigEndian, s.headerSpace[:chunkBytes]
	kind, length := uint16(chunkStatus), s.payload
	switch {
	case s.errno != OK:
		h = be.AppendUint16(be.AppendUint32(h, uint32(s.errno)), 0) // With no message.
		kind, length = chunkError, 0
	case s.op == OpRead:
		h, kind = be.AppendUint64(h, s.offset), chunkData
	}
	be.PutUint32(h, chunkMagic)
	be.PutUint16(h[4:], chunkDone)
	be.PutUint16(h[6:], kind)
	be.PutUint32(h[16:], uint32(len(h)-chunkBytes+length))
	s.header = h
}

// metaContext answers a list or a choice of contexts, of which there is one.
func (h *handshake) metaContext(o option, data []byte) {
	name, queries, ok := contextQueries(data)
	choosing := o == optionSetContext
	if choosing {
		h.terms.allocation = false
	}
	switch {
	case !ok || !h.terms.structured:
		h.reply(o, replyInvalid)
		return
	case !h.knows(name):
		h.reply(o, replyUnknown)
		return
	case choosing && slices.Contains(queries, allocationContext):
		h.terms.allocation = true
		h.reply(o, replyContext, uint32(allocationID), []byte(allocationContext))
	case !choosing && (len(queries) == 0 || slices.Contains(queries, allocationContext) || slices.Contains(queries, "base:")):
		h.reply(o, replyContext, uint32(0), []byte(allocationContext))
	}
	h.reply(o, replyAck)
}

func contextQueries(data []byte) (name []byte, queries []string, ok bool) {
	name, data, ok = cutCounted(data)
	if !ok || len(data) < 4 {
		return nil, nil, false
	}
	n, data := binary.BigEndian.Uint32(data), data[4:]
	for ; n > 0 && ok; n-- {
		var query []byte
		query, data, ok = cutCounted(data)
		queries = append(queries, string(query))
	}
	return name, queries, ok && len(data) == 0
}

// cutCounted takes a string that follows its length.
func cutCounted(data []byte) (text, rest []byte, ok bool) {
	if len(data) < 4 || uint64(binary.BigEndian.Uint32(data)) > uint64(len(data)-4) {
		return nil, nil, false
	}
	n := 4 + binary.BigEndian.Uint32(data)
	return data[4:n], data[n:], true
}
