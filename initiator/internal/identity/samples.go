package identity

// A disk is cut into zones, and has at most one sample in each. That keeps them scattered, so that
// another host's honest work does not change them all.

import (
	"encoding/binary"
	"hash/crc32"
	"slices"
)

const (
	// ReadBytes is the most that is read in search of a block that is not zero.
	ReadBytes = 4096
	// vetoAt is how many samples must be known, and all differ, for a veto.
	vetoAt = 4

	sumBytes    = 512
	evenZones   = 8
	zones       = evenZones + len(headZones)
	storedBytes = 12
)

// headZones cut the first zone further, since a young disk has all its data there.
var headZones = [...]int64{4 << 10, 64 << 10, 1 << 20, 16 << 20}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// A Sample is the checksum of the start of a block.
type Sample struct {
	Offset int64
	Sum    uint32
}

// Matches reports whether data that was read at the offset is the same.
func (s Sample) Matches(data []byte) bool {
	return crc32.Checksum(data[:sumBytes], castagnoli) == s.Sum
}

type slotState uint8

const (
	settled slotState = iota
	due               // It is to be read.
	reading           // No write has been sent to it since the read was.
)

type slot struct {
	Sample // Its offset is where to look next, if it is not known.
	known  bool
	state  slotState
}

// Samples are what a disk held when this host last looked.
type Samples struct {
	size, block int64
	slots       [zones]slot
	stored      []byte
}

// Open takes the samples that are in stored, and keeps that up to date.
func (s *Samples) Open(stored []byte, sizeBytes int64, blockBytes int) {
	*s = Samples{size: sizeBytes, block: int64(blockBytes), stored: stored}
	for i := range s.slots {
		b := stored[i*storedBytes:]
		end := int64(binary.NativeEndian.Uint64(b)) // The offset plus one, so that zero is none.
		if end > 0 && end <= s.size && (end-1)%s.block == 0 {
			s.slots[i] = slot{Sample: Sample{end - 1, binary.NativeEndian.Uint32(b[8:])}, known: true}
		} else {
			s.slots[i].Offset = s.start(i)
		}
	}
}

// Resize is for a disk that has grown. Samples move to their new zones as they are read again.
func (s *Samples) Resize(sizeBytes int64) { s.size = sizeBytes }

// Close stops the use of what Open was given.
func (s *Samples) Close() { s.stored = make([]byte, zones*storedBytes) }

func (s *Samples) zoneBytes() int64 { return max(s.size/evenZones&^(s.block-1), s.block) }

func (s *Samples) start(zone int) int64 {
	if zone < evenZones {
		return int64(zone) * s.zoneBytes()
	}
	return headZones[zone-evenZones]
}

func (s *Samples) zoneOf(offset int64) int {
	if width := s.zoneBytes(); offset >= width {
		return int(min(offset/width, evenZones-1))
	}
	zone := 0
	for i, start := range headZones {
		if offset >= start {
			zone = evenZones + i
		}
	}
	return zone
}

func (s *Samples) set(zone int, sample Sample, known bool) {
	s.slots[zone].Sample, s.slots[zone].known = sample, known
	b := s.stored[zone*storedBytes:]
	binary.NativeEndian.PutUint64(b, 0)
	if known {
		binary.NativeEndian.PutUint32(b[8:], sample.Sum)
		binary.NativeEndian.PutUint64(b, uint64(sample.Offset+1))
	}
}

// Overwrite forgets what a range held, before a write is sent to it. data says that it is not being
// zeroed or trimmed, and so is a good place for a sample.
func (s *Samples) Overwrite(start, end int64, data bool) {
	for i := range s.slots {
		if o := &s.slots[i]; o.Offset < end && start < o.Offset+ReadBytes {
			if o.known && start <= o.Offset {
				s.set(i, o.Sample, false)
			}
			o.state = due
		}
	}
	if o := &s.slots[s.zoneOf(start)]; data && !o.known && o.state == settled {
		o.Offset, o.state = start, due
	}
}

// Forget drops them all.
func (s *Samples) Forget() {
	for i := range s.slots {
		s.set(i, s.slots[i].Sample, false)
	}
	s.Refresh()
}

// Refresh makes them all due.
func (s *Samples) Refresh() {
	for i := range s.slots {
		s.slots[i].state = due
	}
}

// Next finds a zone from this one on that is due, and where to read it. It passes over the ranges that
// have writes which may not be stored. The read's outcome goes to Saw.
func (s *Samples) Next(from int, unstored func(start, end int64) bool) (zone int, offset int64, found bool) {
	for i := from; i < zones; i++ {
		o := &s.slots[i]
		if o.state != settled && s.zoneOf(o.Offset) != i {
			s.set(i, Sample{Offset: s.start(i)}, false)
		}
		if o.Offset >= s.size || s.zoneOf(o.Offset) != i { // A small disk has no such zone.
			o.state = settled
		}
		if o.state != settled && !unstored(o.Offset, o.Offset+ReadBytes) {
			o.state = reading
			return i, o.Offset, true
		}
	}
	return 0, 0, false
}

// Saw takes what was read for a zone, or nil if it cannot be read.
func (s *Samples) Saw(zone int, data []byte) {
	o := &s.slots[zone]
	if o.state != reading {
		return
	}
	o.state = settled
	for at := o.Offset; int64(len(data)) >= s.block && s.zoneOf(at) == zone; at, data = at+s.block, data[s.block:] {
		if slices.Max(data[:sumBytes]) != 0 {
			s.set(zone, Sample{at, crc32.Checksum(data[:sumBytes], castagnoli)}, true)
			return
		}
	}
	s.set(zone, o.Sample, false)
}

// Known lists the samples.
func (s *Samples) Known() (all []Sample) {
	for _, o := range s.slots {
		if o.known && !slices.Contains(all, o.Sample) {
			all = append(all, o.Sample)
		}
	}
	return all
}
