// Package writelog keeps acknowledged writes, in the buffers they came in, until a flush covers them.
package writelog

import (
	"bytes"
	"slices"
	"sort"
	"time"

	"srpd/initiator/internal/buffers"
)

// A Write is a range of bytes that was changed. One with no buffer is a durable write or a trim:
// it only cancels older entries.
type Write struct {
	Offset, Length int64
	Buf            buffers.Buffer
	// Zero says that the range is all zeroes, as is Buf, which may be shorter.
	Zero bool
	// At is when it was acknowledged.
	At time.Duration
	// Awaiter, unless it is zero, names a request that is waiting for the flush, and so has not been
	// acknowledged yet.
	Awaiter Awaiter
}

// An Awaiter tells the requests of one log apart.
type Awaiter uint64

// Awaited reports whether the write has an Awaiter.
func (w Write) Awaited() bool { return w.Awaiter != 0 }

// End is the offset after the last byte.
func (w Write) End() int64 { return w.Offset + w.Length }

// Part is the write's share of a range that lies within it. It adds no holder to the buffer.
func (w Write) Part(start, end int64) Write {
	if !w.Zero {
		w.Buf = w.Buf.Slice(start-w.Offset, end-start)
	}
	w.Offset, w.Length = start, end-start
	return w
}

// Differences returns the parts of the write that are not as in got, which was read from its range.
func (w Write) Differences(got []byte, blockBytes int64) (parts []Write) {
	for at := int64(0); at < w.Length; at += blockBytes {
		want := w.Part(w.Offset+at, w.Offset+at+blockBytes).Buf.Bytes()[:blockBytes]
		if bytes.Equal(got[at:at+blockBytes], want) {
			continue
		}
		start, last := w.Offset+at, len(parts)-1
		// Zeroes hold no memory, so only this bounds the number of their parts.
		if last >= 0 && (parts[last].End() == start || w.Zero) {
			start, parts = parts[last].Offset, parts[:last]
		}
		parts = append(parts, w.Part(start, w.Offset+at+blockBytes))
	}
	return parts
}

// A Log is writes in the order of their answers. Which bytes are a block's newest is worked out
// only after a fault, so keeping a write costs one append. The zero value is empty.
type Log struct {
	writes []Write
	bytes  int64
}

// Len counts the entries.
func (l *Log) Len() int { return len(l.writes) }

// Bytes is the size of the buffers that the log holds.
func (l *Log) Bytes() int64 { return l.bytes }

// Append adds an entry, and holds its buffer.
func (l *Log) Append(w Write) {
	l.bytes += w.Buf.Retain().Len()
	l.writes = append(l.writes, w)
}

// Disown is for a request that has failed. Its writes stay as plain ones, or else cover nothing any more:
// an older write of those blocks may still be awaited.
func (l *Log) Disown(a Awaiter, stay bool) {
	for i := range l.writes {
		w := &l.writes[i]
		if w.Awaiter != a {
			continue
		}
		if w.Awaiter = 0; !stay {
			l.bytes -= w.Buf.Len()
			w.Buf.Release()
			*w = Write{}
		}
	}
}

// Forget drops the oldest n entries.
func (l *Log) Forget(n int) {
	for _, w := range l.writes[:n] {
		l.bytes -= w.Buf.Len()
		w.Buf.Release()
	}
	l.writes = slices.Delete(l.writes, 0, n)
}

// Newest returns each block's newest bytes, where those are kept, in pieces that do not overlap.
func (l *Log) Newest() []Write {
	type span struct{ start, end int64 }
	var pieces []Write
	var newer []span // Sorted and apart.
	for _, w := range slices.Backward(l.writes) {
		piece := func(start, end int64) {
			if start < end && !w.Buf.None() {
				pieces = append(pieces, w.Part(start, end))
			}
		}
		at, whole := w.Offset, span{w.Offset, w.End()}
		first := sort.Search(len(newer), func(i int) bool { return newer[i].end >= w.Offset })
		last := first
		for ; last < len(newer) && newer[last].start <= w.End(); last++ {
			piece(at, newer[last].start)
			at = max(at, newer[last].end)
			whole = span{min(whole.start, newer[last].start), max(whole.end, newer[last].end)}
		}
		piece(at, w.End())
		newer = slices.Replace(newer, first, last, whole)
	}
	slices.Reverse(pieces)
	return pieces
}
