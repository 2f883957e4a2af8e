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
	// Found says that this host has only read it, so that a clone of any age may have it too.
	Found bool
}

type ring struct {
	blocks  [few]Block
	n, next int
}

func (r *ring) list() []Block { return r.blocks[:r.n] }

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
	sent                      ring // What witnesses are being overwritten with.
	found                     ring
	wrote                     bool // A write of this process has become durable.
}

// Overwriting says that a range is about to change: to data, or if that is nil to zeroes or anything.
func (s *Set) Overwriting(start, end int64, data []byte) {
	for _, r := range [...]*ring{&s.cached, &s.flushing, &s.durable, &s.found} {
		for i := range r.n {
			b := &r.blocks[i]
			if b.Offset < start || end <= b.Offset {
				continue
			}
			if b.Sure = false; data != nil && (r == &s.durable || r == &s.found) {
				if sum := Sum(data[b.Offset-start:]); sum != blank {
					s.sent.put(Block{Offset: b.Offset, Sum: sum})
				}
			}
		}
	}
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

func (s *Set) store(b Block) {
	s.durable.put(b)
	s.wrote = true
}

func (r *ring) firstBlank() *Block {
	for i := range r.n {
		if r.blocks[i].Sum == blank {
			return &r.blocks[i]
		}
	}
	return nil
}

// HasRoom reports whether Saw would make a witness of a new block.
func (s *Set) HasRoom() bool { return s.found.n < few || s.found.firstBlank() != nil }

// Saw notes what a block holds while this host has nothing unflushed. Another host may have changed it.
func (s *Set) Saw(offset int64, block []byte) {
	b := Block{Offset: offset, Sum: Sum(block), Sure: true, Found: true}
	written := s.durable.find(offset)
	if written != nil {
		written.Sum, written.Sure = b.Sum, true
	}
	switch spare := s.found.firstBlank(); {
	case s.found.find(offset) != nil, written == nil && s.found.n < few:
		s.found.put(b)
	case written == nil && spare != nil && b.Sum != blank:
		*spare = b
	}
}

// FlushStarted says that a flush covers the writes so far.
func (s *Set) FlushStarted() {
	for _, b := range s.cached.list() {
		s.flushing.put(b)
	}
	s.cached = ring{}
}

// Flushed says that it has succeeded.
func (s *Set) Flushed() {
	for _, b := range s.flushing.list() {
		s.store(b)
	}
	s.flushing = ring{}
}

// CacheLost says that unflushed writes are not where they were put.
func (s *Set) CacheLost() { s.cached, s.flushing = ring{}, ring{} }

// A Stage says how much a set has to go by.
type Stage uint8

// The stages.
const (
	Nothing Stage = iota
	Known
	Written // By this process.
)

// Stage is cheap enough to ask at every step.
func (s *Set) Stage() Stage {
	switch {
	case s.wrote:
		return Written
	case s.found.n+s.durable.n > 0:
		return Known
	}
	return Nothing
}

// Restore takes back a block that Blocks gave.
func (s *Set) Restore(b Block) {
	if b.Found {
		s.found.put(b)
	} else {
		s.durable.put(b)
	}
}

// Blocks lists the witnesses, the durable ones last.
func (s *Set) Blocks() []Block {
	all := slices.Concat(s.sent.list(), s.flushing.list(), s.cached.list())
	for i := range all {
		all[i].Sure = false
	}
	return slices.Concat(all, s.found.list(), s.durable.list())
}

// A Verdict is what the witnesses make of a LUN.
type Verdict uint8

// The verdicts.
const (
	Against Verdict = iota
	// Silent is for a disk of which nothing is known but zeroes.
	Silent
	// Alike rests on blocks that this host has only read.
	Alike
	// Same rests on a block that it has written.
	Same
)

// Judge weighs what was read from a LUN, by offset. No sure witness may differ, unless other hosts
// write too. Blocks that were only found decide while no durable write has left anything to go by.
func (s *Set) Judge(read map[int64][]byte, othersWrite bool) Verdict {
	var same, alike, unlike int
	var sameAtStart bool
	for _, b := range s.Blocks() {
		data := read[b.Offset]
		match := data != nil && Sum(data) == b.Sum
		switch {
		case data != nil && !match && b.Sure && !othersWrite:
			return Against
		case b.Sum == blank:
		case b.Found && match:
			alike++
		case b.Found:
			unlike++
		case b.Offset == 0: // Many disks begin alike.
			sameAtStart = sameAtStart || match
		case match:
			same++
		}
	}
	writtenElsewhere := slices.ContainsFunc(s.durable.list(), func(b Block) bool { return b.Sum != blank && b.Offset != 0 })
	switch {
	case same > 0, sameAtStart && !writtenElsewhere:
		return Same
	case slices.ContainsFunc(s.durable.list(), func(b Block) bool { return b.Sum != blank }):
		return Against
	case alike > 0 && alike >= unlike:
		return Alike
	case alike+unlike == 0 && s.durable.n == 0:
		return Silent
	}
	return Against
}
