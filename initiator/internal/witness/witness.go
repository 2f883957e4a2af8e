// Package witness remembers a few blocks of a disk by address and checksum. They tell the disk from
// another of the same name when there is no proven path to compare with.
package witness

import (
	"hash/crc32"
	"slices"
)

const (
	// Bytes is how much of a block is summed.
	Bytes = 512
	few   = 4
)

var (
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
	// blank is the sum of zeroes, which every disk has.
	blank = Sum(make([]byte, Bytes))
)

// Sum is the checksum of the start of a block. It is stored, and must not change.
func Sum(block []byte) uint32 { return crc32.Checksum(block[:Bytes], castagnoli) }

// A Block is what was at an offset.
type Block struct {
	Offset int64
	Sum    uint32
	// Sure says that it is durable, and that this host has not begun to overwrite it.
	Sure bool
	// Old says that this host found it there and has since stored others, so a clone has it too.
	Old bool

	found bool
}

type ring struct {
	blocks  [few]Block
	n, next int
}

func (r *ring) find(offset int64) *Block {
	for i := range r.n {
		if r.blocks[i].Offset == offset {
			return &r.blocks[i]
		}
	}
	return nil
}

func (r *ring) put(b Block) {
	if same := r.find(b.Offset); same != nil {
		*same = b
		return
	}
	r.blocks[r.next] = b
	r.n, r.next = min(r.n+1, few), (r.next+1)%few
}

// A Set follows the newest writes on their way to the medium. The zero value is empty.
type Set struct {
	cached, flushing, durable ring
	// sent holds what witnesses are being overwritten with.
	sent  ring
	wrote bool // Some write has become a durable witness.
}

// Overwriting says that a range is about to change: to data, or if that is nil to zeroes or anything.
func (s *Set) Overwriting(start, end int64, data []byte) {
	for _, r := range [...]*ring{&s.cached, &s.flushing, &s.durable} {
		for i := range r.n {
			b := &r.blocks[i]
			if b.Offset < start || end <= b.Offset {
				continue
			}
			if b.Sure = false; data != nil && r == &s.durable {
				if sum := Sum(data[b.Offset-start:]); sum != blank {
					s.sent.put(Block{Offset: b.Offset, Sum: sum})
				}
			}
		}
	}
}

func (s *Set) store(b Block) {
	s.durable.put(b)
	s.wrote = true
}

// Wrote notes an acknowledged write that begins with block.
func (s *Set) Wrote(offset int64, block []byte, durable bool) {
	switch b := (Block{Offset: offset, Sum: Sum(block), Sure: true}); {
	case b.Sum == blank:
	case durable:
		s.store(b)
	default:
		s.cached.put(b)
	}
}

// HasRoom reports whether Saw would make a witness of a new block.
func (s *Set) HasRoom() bool { return s.durable.n < few }

// Saw notes what a block holds while this host has nothing unflushed. Another host may have changed it.
func (s *Set) Saw(offset int64, block []byte) {
	b := Block{Offset: offset, Sum: Sum(block), Sure: true, found: true}
	switch known := s.durable.find(offset); {
	case b.Sum != blank && known != nil:
		known.Sum, known.Sure = b.Sum, true
	case b.Sum != blank && s.HasRoom():
		s.durable.put(b)
	case known != nil:
		known.Sure = false
	}
}

// FlushStarted says that a flush covers the writes so far.
func (s *Set) FlushStarted() {
	for _, b := range s.cached.blocks[:s.cached.n] {
		s.flushing.put(b)
	}
	s.cached = ring{}
}

// Flushed says that it has succeeded.
func (s *Set) Flushed() {
	for _, b := range s.flushing.blocks[:s.flushing.n] {
		s.store(b)
	}
	s.flushing = ring{}
}

// CacheLost says that unflushed writes are not where they were put.
func (s *Set) CacheLost() { s.cached, s.flushing = ring{}, ring{} }

// Restore takes back a block that Blocks gave.
func (s *Set) Restore(b Block) { s.durable.put(b) }

// Blocks lists the witnesses, the durable ones last.
func (s *Set) Blocks() []Block {
	all := slices.Concat(s.sent.blocks[:s.sent.n], s.flushing.blocks[:s.flushing.n], s.cached.blocks[:s.cached.n])
	for i := range all {
		all[i].Sure = false
	}
	for _, b := range s.durable.blocks[:s.durable.n] {
		b.Old = b.found && s.wrote
		all = append(all, b)
	}
	return all
}

// Agree reports whether what was read from a LUN, by offset, shows it to be the disk: one witness
// at least is there, and none that must be is missing. Where other hosts write too, none must be.
func Agree(blocks []Block, read map[int64][]byte, othersWrite bool) bool {
	found := len(blocks) == 0
	for _, b := range blocks {
		switch data := read[b.Offset]; {
		case data == nil:
		case Sum(data) == b.Sum:
			found = found || !b.Old
		case b.Sure && !othersWrite:
			return false
		}
	}
	return found
}
