package seeds

// The model knows only what a client knows: when each request began and ended, and how. A block may
// hold the bytes of a write unless another one, begun after that write ended, had itself ended
// before the observer began.

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"strings"

	"srpd/initiator"
)

// A moment orders the starts and ends of requests.
type moment int

const never moment = math.MaxInt

// A change is a write, a zeroing or a trim.
type change struct {
	op         initiator.Op
	start, end moment // start is also the version that a write stamps on its blocks.
	acked      bool
	durable    bool // FUA, or covered by a flush.
	// doubted: the disk has given up keeping it, so reads may miss it, but no flush may succeed
	// without it. excused: a flush has failed for it.
	doubted, excused bool
}

// A view is a way of looking at a disk, and says which changes it must reflect.
type view func(*change) bool

func byRead(c *change) bool     { return c.acked && (c.durable || !c.doubted && !c.excused) }
func afterFlush(c *change) bool { return c.acked && (c.durable || !c.excused) }
func afterLoss(c *change) bool  { return c.durable }

type model struct {
	id         uint32
	blockBytes int
	now        moment
	anyOrder   bool
	// excusedBefore is when the last report of a failed write-back went astray.
	excusedBefore moment
	blocks        [][]*change // Each in order of start.
	volatile      []*change   // Acknowledged and not durable.
}

func newModel(id, blocks, blockBytes int) *model {
	m := &model{id: uint32(id), blockBytes: blockBytes, blocks: make([][]*change, blocks)}
	formatted := []*change{{op: initiator.OpZero, acked: true, durable: true}}
	for i := range m.blocks {
		m.blocks[i] = formatted[:1:1]
	}
	return m
}

func (m *model) tick() moment { m.now++; return m.now }

func (m *model) begin(op initiator.Op, first, count int) *change {
	c := &change{op: op, start: m.tick(), end: never}
	for i := first; i < first+count; i++ {
		m.blocks[i] = append(m.blocks[i], c)
	}
	return c
}

func (m *model) finish(c *change, acked, fua bool) {
	c.end, c.acked, c.durable = m.tick(), acked, acked && fua
	if c.start < m.excusedBefore {
		c.excused, c.durable = true, false
	} else if acked && !fua {
		m.volatile = append(m.volatile, c)
	}
}

func (m *model) flushed(start moment) {
	m.volatile = slices.DeleteFunc(m.volatile, func(c *change) bool {
		c.durable = c.end < start
		return c.durable
	})
}

func (m *model) flushFailed() {
	for _, c := range m.volatile {
		c.excused = true
	}
	m.volatile = nil
}

// excuseAll is for an error that no initiator can know of.
func (m *model) excuseAll() {
	m.flushFailed()
	m.excusedBefore = m.tick()
}

func (m *model) doubt() {
	for _, c := range m.volatile {
		c.doubted = true
	}
}

const stampBytes = 16

func (m *model) stamp(p []byte, block int, version moment) {
	binary.BigEndian.PutUint32(p, 0x5eed0000+m.id)
	binary.BigEndian.PutUint32(p[4:], uint32(block))
	binary.BigEndian.PutUint64(p[8:], uint64(version))
	for n := stampBytes; n < len(p); n *= 2 {
		copy(p[n:], p[:n])
	}
}

// check judges one block as seen by an observer that began at since.
func (m *model) check(p []byte, block int, since moment, reflects view) error {
	owner, version := binary.BigEndian.Uint64(p), moment(binary.BigEndian.Uint64(p[8:]))
	zero := owner == 0 && version == 0
	if !bytes.Equal(p[stampBytes:], p[:len(p)-stampBytes]) || !zero && owner != uint64(0x5eed0000+m.id)<<32|uint64(block) {
		return fmt.Errorf("block %d holds torn or foreign bytes: % x", block, p[:stampBytes])
	}
	history := m.blocks[block]
	var overtaken moment // Whatever ended before this is gone.
	for _, c := range slices.Backward(history) {
		if c.end < since && reflects(c) && !m.anyOrder {
			overtaken = c.start
			break
		}
	}
	for _, c := range slices.Backward(history) {
		switch {
		case c.end < overtaken:
		case c.op == initiator.OpTrim: // It leaves anything that the block has ever held.
			return nil
		case c.op == initiator.OpZero && zero, c.op == initiator.OpWrite && c.start == version:
			return nil
		}
	}
	return fmt.Errorf("block %d holds version %d, to an observer since %d; its history ends:%s", block, version, since, describe(history))
}

func describe(history []*change) string {
	var s strings.Builder
	for _, c := range history[max(0, len(history)-6):] {
		fmt.Fprintf(&s, "\n\t%s %+v", opNames[c.op], *c)
	}
	return s.String()
}

var opNames = [...]string{
	initiator.OpRead: "read", initiator.OpWrite: "write", initiator.OpFlush: "flush",
	initiator.OpTrim: "trim", initiator.OpZero: "zero",
}

// forget drops history from well before a moment, so that a long run can tell the initiator's growth from the model's.
func (m *model) forget(before moment) {
	kept := map[*change]bool{}
	for i, history := range m.blocks {
		old := 0
		for old < len(history) && history[old].end < before {
			old++
		}
		m.blocks[i] = slices.Clone(history[max(0, old-30):])
		for _, c := range m.blocks[i] {
			kept[c] = true
		}
	}
	m.volatile = slices.Clone(slices.DeleteFunc(m.volatile, func(c *change) bool { return !kept[c] }))
}
