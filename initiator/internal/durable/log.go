package durable

import (
	"cmp"
	"slices"
	"sort"
	"time"
)

const (
	segmentBytes = 256 << 10
	// A segment begins with the serial of its first entry, and how many bytes of entries follow.
	usedAt, entriesAt = 8, 16
	// An entry is its offset, length, time and kind, and then any data.
	entryBytes = 32
	// splitBytes is a multiple of every block size.
	splitBytes = 4096
	// maxEntries bounds the work of a replay.
	maxEntries = 8192
)

// A Kind says what a Write has put in its range.
type Kind uint8

// The kinds.
const (
	Data Kind = iota
	Zeroes
	// Superseded is a trim, or a write that is stored. It is never replayed, and hides older entries.
	Superseded
)

// A Write is a range of bytes that was changed.
type Write struct {
	Offset, Length int64
	Kind           Kind
	Data           []byte // In a log, it is valid until Forget.
	// At is when it was answered, on a clock that all processes of the host share.
	At time.Duration
}

func (w Write) end() int64 { return w.Offset + w.Length }

func (w Write) part(start, end int64) Write {
	if w.Kind == Data {
		w.Data = w.Data[start-w.Offset : end-w.Offset]
	}
	w.Offset, w.Length = start, end-start
	return w
}

type segment struct {
	mem []byte
	end uint64 // The serial after its last entry's.
}

// A Log is copies of answered writes, in the order of their answers. Which bytes are a block's
// newest is worked out only after a fault.
type Log struct {
	// MayGrow, if set, is asked before more memory is taken.
	MayGrow func() bool

	file   File
	header []byte
	limit  int64

	writes     []Write
	bytes      int64
	next       uint64 // The serial of the next entry.
	used, free []segment
}

// load reads what an earlier process left, and reports whether all of it made sense.
func (l *Log) load() bool {
	first := max(native.Uint64(l.header[firstAt:]), 1)
	var all [][]byte
	for at := int64(HeaderBytes); at+segmentBytes <= l.file.Size(); at += segmentBytes {
		mem := l.file.Map(at, segmentBytes)
		if mem == nil {
			return false
		}
		all = append(all, mem)
	}
	slices.SortFunc(all, func(a, b []byte) int { return cmp.Compare(native.Uint64(a), native.Uint64(b)) })
	l.next = first
	for _, mem := range all {
		serial, used, before := native.Uint64(mem), native.Uint64(mem[usedAt:]), l.next
		if used > segmentBytes-entriesAt {
			return false
		}
		for rest := mem[entriesAt:][:used]; len(rest) > 0; serial++ {
			w, ok := decode(rest)
			if !ok || serial > l.next {
				return false
			}
			if serial == l.next {
				l.note(w)
			}
			rest = rest[entryBytes+len(w.Data):]
		}
		if l.next > before {
			l.used = append(l.used, segment{mem, l.next})
		} else {
			l.free = append(l.free, segment{mem: mem})
		}
	}
	return true
}

func decode(b []byte) (w Write, ok bool) {
	if len(b) < entryBytes {
		return w, false
	}
	w = Write{Offset: int64(native.Uint64(b)), Length: int64(native.Uint64(b[8:])), At: time.Duration(native.Uint64(b[16:])), Kind: Kind(b[24])}
	if w.Offset < 0 || w.Length <= 0 || w.Kind > Superseded || w.Kind == Data && w.Length > int64(len(b)-entryBytes) {
		return w, false
	}
	if w.Kind == Data {
		w.Data = b[entryBytes:][:w.Length]
	}
	return w, true
}

func (l *Log) note(w Write) {
	l.writes, l.bytes, l.next = append(l.writes, w), l.bytes+w.keptBytes(), l.next+1
}

func (w Write) keptBytes() int64 {
	if w.Kind == Superseded {
		return 0
	}
	return w.Length
}

// Len counts the entries.
func (l *Log) Len() int { return len(l.writes) }

// Bytes is how much a replay would write at most.
func (l *Log) Bytes() int64 { return l.bytes }

// MemoryBytes is the room that the log has taken.
func (l *Log) MemoryBytes() int64 { return int64(len(l.used)+len(l.free)) * segmentBytes }

// FlushDue reports whether one should begin, so that it ends before the log is full. Beginning early keeps the
// log of a quick disk small, and new memory costs more than the copy into it.
func (l *Log) FlushDue() bool {
	return len(l.writes) >= maxEntries/2 || len(l.used) > 1 && int64(len(l.used))*segmentBytes > l.limit/8
}

// Oldest is the time of the first entry, which must exist.
func (l *Log) Oldest() time.Duration { return l.writes[0].At }

// Overlaps reports whether an entry touches a range.
func (l *Log) Overlaps(start, end int64) bool {
	return slices.ContainsFunc(l.writes, func(w Write) bool { return start < w.end() && w.Offset < end })
}

// Append copies a write in, and reports whether there was room. If not, its start may be kept all the same.
func (l *Log) Append(w Write) bool {
	return len(l.writes) < maxEntries && l.append(w, false)
}

// Restore is Append beyond the limits, for a write that has been answered already.
func (l *Log) Restore(w Write) bool {
	if l.file == nil {
		l.file = &Heap{}
	}
	return l.append(w, true)
}

func (l *Log) append(w Write, unlimited bool) bool {
	for w.Length > 0 {
		room := l.room(min(len(w.Data), splitBytes), unlimited)
		if room == nil {
			return false
		}
		part := w
		if fits := int64(len(room) - entryBytes); int64(len(w.Data)) > fits {
			part = w.part(w.Offset, w.Offset+fits&^(splitBytes-1))
		}
		l.put(room, part)
		w = w.part(part.end(), w.end())
	}
	return true
}

// room returns the rest of a segment that fits an entry with so much data, or nil.
func (l *Log) room(dataBytes int, unlimited bool) []byte {
	if n := len(l.used); n > 0 {
		mem := l.used[n-1].mem
		if rest := mem[entriesAt+native.Uint64(mem[usedAt:]):]; len(rest) >= entryBytes+dataBytes {
			return rest
		}
	}
	var mem []byte
	if n := len(l.free); n > 0 {
		mem, l.free = l.free[n-1].mem, l.free[:n-1]
	} else if unlimited || l.file != nil && l.MemoryBytes()+segmentBytes <= l.limit && (l.MayGrow == nil || l.MayGrow()) {
		mem = l.file.Map(HeaderBytes+l.MemoryBytes(), segmentBytes)
	}
	if mem == nil {
		return nil
	}
	publish(mem[usedAt:], 0)
	publish(mem, l.next)
	l.used = append(l.used, segment{mem, l.next})
	return mem[entriesAt:]
}

func (l *Log) put(room []byte, w Write) {
	native.PutUint64(room, uint64(w.Offset))
	native.PutUint64(room[8:], uint64(w.Length))
	native.PutUint64(room[16:], uint64(w.At))
	room[24] = byte(w.Kind)
	w.Data = room[entryBytes:][:copy(room[entryBytes:], w.Data)]
	l.note(w)
	last := &l.used[len(l.used)-1]
	last.end = l.next
	publish(last.mem[usedAt:], native.Uint64(last.mem[usedAt:])+uint64(entryBytes+len(w.Data)))
}

// Forget drops the oldest n entries.
func (l *Log) Forget(n int) {
	if n == 0 {
		return
	}
	for _, w := range l.writes[:n] {
		l.bytes -= w.keptBytes()
	}
	l.writes = slices.Delete(l.writes, 0, n)
	first := l.next - uint64(len(l.writes))
	publish(l.header[firstAt:], first)
	done := sort.Search(len(l.used), func(i int) bool { return l.used[i].end > first })
	l.free = append(l.free, l.used[:done]...)
	l.used = slices.Delete(l.used, 0, done)
}

// Shrink gives the memory of an empty log back.
func (l *Log) Shrink() {
	if len(l.writes) == 0 && l.MemoryBytes() > 0 {
		l.used, l.free = nil, nil
		l.file.Truncate(HeaderBytes)
	}
}

// Newest returns each block's newest bytes, where those are kept, in pieces that do not overlap.
func (l *Log) Newest() []Write {
	type span struct{ start, end int64 }
	var pieces []Write
	var newer []span // Sorted and apart.
	for _, w := range slices.Backward(l.writes) {
		piece := func(start, end int64) {
			if start < end && w.Kind != Superseded {
				pieces = append(pieces, w.part(start, end))
			}
		}
		at, whole := w.Offset, span{w.Offset, w.end()}
		first := sort.Search(len(newer), func(i int) bool { return newer[i].end >= w.Offset })
		last := first
		for ; last < len(newer) && newer[last].start <= w.end(); last++ {
			piece(at, newer[last].start)
			at = max(at, newer[last].end)
			whole = span{min(whole.start, newer[last].start), max(whole.end, newer[last].end)}
		}
		piece(at, w.end())
		newer = slices.Replace(newer, first, last, whole)
	}
	slices.Reverse(pieces)
	return pieces
}
