package simtarget

import (
	"math/bits"
	"slices"
)

const (
	// A LUN up to flatBytes is one extent, so that no write has to allocate. A larger one is sparse.
	flatBytes   = 1 << 30
	sparseBytes = 1 << 20
)

// A store holds a LUN's bytes twice: as they read now, and as they are on the medium.
type store struct {
	extentBytes, blockBytes int64
	extents                 map[int64]*extent
	dirty                   []*extent
}

type extent struct {
	start        int64
	now, durable []byte
	// cached has a bit for each block that is only in now. For those, durable holds the medium's
	// older bytes; for the rest it is stale.
	cached []uint64
	// dropped marks the cached blocks whose write-back has failed. Like Linux, the store does not try again.
	dropped []uint64
	listed  bool
}

func newStore(sizeBytes int64, blockBytes int) store {
	s := store{extentBytes: sizeBytes, blockBytes: int64(blockBytes), extents: map[int64]*extent{}}
	if sizeBytes > flatBytes {
		s.extentBytes = sparseBytes / s.blockBytes * s.blockBytes
	}
	s.add(0)
	return s
}

func (s *store) add(index int64) *extent {
	e := &extent{start: index * s.extentBytes, cached: make([]uint64, s.extentBytes/s.blockBytes/64+1)}
	e.now, e.durable, e.dropped = make([]byte, s.extentBytes), make([]byte, s.extentBytes), make([]uint64, len(e.cached))
	s.extents[index] = e
	return e
}

func (e *extent) isCached(block int64) bool { return e.cached[block/64]>>(block%64)&1 != 0 }

func (s *store) read(p []byte, offset int64, medium bool) {
	for len(p) > 0 {
		e, at := s.extents[offset/s.extentBytes], offset%s.extentBytes
		n := min(int64(len(p)), s.extentBytes-at)
		if medium {
			n = min(n, s.blockBytes-at%s.blockBytes)
		}
		switch {
		case e == nil:
			clear(p[:n])
		case medium && e.isCached(at/s.blockBytes):
			copy(p[:n], e.durable[at:])
		default:
			copy(p[:n], e.now[at:])
		}
		p, offset = p[n:], offset+n
	}
}

// write stores whole blocks from p, or zeroes if p is nil.
func (s *store) write(p []byte, offset, length int64, durable bool) {
	for length > 0 {
		e, at := s.extents[offset/s.extentBytes], offset%s.extentBytes
		n := min(length, s.extentBytes-at)
		if e == nil && p != nil {
			e = s.add(offset / s.extentBytes)
		}
		if e != nil && (e.listed || !durable) {
			s.mark(e, at, n, durable)
		}
		if p != nil {
			p = p[copy(e.now[at:at+n], p):]
		} else if e != nil {
			clear(e.now[at : at+n])
		}
		offset, length = offset+n, length-n
	}
}

func (s *store) mark(e *extent, at, n int64, durable bool) {
	for block := at / s.blockBytes; n > 0; block, at, n = block+1, at+s.blockBytes, n-s.blockBytes {
		e.dropped[block/64] &^= 1 << (block % 64)
		if durable {
			e.cached[block/64] &^= 1 << (block % 64)
		} else if !e.isCached(block) {
			e.cached[block/64] |= 1 << (block % 64)
			copy(e.durable[at:at+s.blockBytes], e.now[at:])
		}
	}
	if !e.listed {
		e.listed, s.dirty = true, append(s.dirty, e)
	}
}

// eachCached visits the blocks that are only in the cache, with the word and the bit that stand for each.
func (s *store) eachCached(visit func(e *extent, word int, bit uint64, at int64)) {
	for _, e := range s.dirty {
		for i, word := range e.cached {
			for ; word != 0; word &= word - 1 {
				visit(e, i, word&-word, int64(i*64+bits.TrailingZeros64(word))*s.blockBytes)
			}
		}
	}
}

// drop fails the write-back of some blocks, and reports whether there were any.
func (s *store) drop(fails func(offset int64) bool) (some bool) {
	s.eachCached(func(e *extent, word int, bit uint64, at int64) {
		if e.dropped[word]&bit == 0 && fails(e.start+at) {
			e.dropped[word] |= bit
			some = true
		}
	})
	return some
}

func (s *store) flush() {
	s.dirty = slices.DeleteFunc(s.dirty, func(e *extent) bool {
		copy(e.cached, e.dropped)
		e.listed = slices.Max(e.dropped) != 0
		return !e.listed
	})
}

// settle empties the cache; blocks that do not survive go back to what the medium had.
func (s *store) settle(survives func(lba int64) bool) {
	s.eachCached(func(e *extent, word int, bit uint64, at int64) {
		if e.dropped[word]&bit != 0 || survives == nil || !survives((e.start+at)/s.blockBytes) {
			copy(e.now[at:at+s.blockBytes], e.durable[at:])
		}
		e.dropped[word] &^= bit
	})
	s.flush()
}
