package writelog

import (
	"cmp"
	"slices"
	"sort"
	"time"
)

// A Set is writes that do not overlap, in order of offset. The zero value is empty.
type Set struct {
	writes []Write
	bytes  int64
	oldest time.Duration
}

// Writes lists them. The caller must not change the result.
func (s *Set) Writes() []Write { return s.writes }

// Empty reports whether there are none.
func (s *Set) Empty() bool { return len(s.writes) == 0 }

// Bytes is the length of their ranges.
func (s *Set) Bytes() int64 { return s.bytes }

// Oldest is the earliest At.
func (s *Set) Oldest() time.Duration { return s.oldest }

// Add takes in writes that overlap neither each other nor the set, and holds their buffers.
func (s *Set) Add(writes []Write) {
	for _, w := range writes {
		if s.Empty() || w.At < s.oldest {
			s.oldest = w.At
		}
		w.Buf.Retain()
		s.writes, s.bytes = append(s.writes, w), s.bytes+w.Length
	}
	slices.SortFunc(s.writes, func(a, b Write) int { return cmp.Compare(a.Offset, b.Offset) })
}

// Clear lets go of everything.
func (s *Set) Clear() {
	for _, w := range s.writes {
		w.Buf.Release()
	}
	*s = Set{}
}

// Overlay puts the set's bytes into p, which was read at offset.
func (s *Set) Overlay(p []byte, offset int64) {
	end := offset + int64(len(p))
	first := sort.Search(len(s.writes), func(i int) bool { return s.writes[i].End() > offset })
	for _, w := range s.writes[first:] {
		if w.Offset >= end {
			break
		}
		w = w.Part(max(w.Offset, offset), min(w.End(), end))
		if into := p[w.Offset-offset:][:w.Length]; w.Zero {
			clear(into)
		} else {
			copy(into, w.Buf.Bytes())
		}
	}
}
