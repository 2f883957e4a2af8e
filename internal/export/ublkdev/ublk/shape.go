package ublk

import (
	"math/bits"
	"unsafe"

	"srpd/initiator"
)

const (
	sectorBytes = 512
	// maxRangeBytes bounds a zeroing, and the granule of a discard.
	maxRangeBytes = 1 << 30
	// maxDiscardBytes is the most that a request of the kernel's can hold.
	maxDiscardBytes = 1<<32 - sectorBytes

	// maxShift is of the largest size that newer kernels take, 256 MiB.
	maxShift = 28

	paramsBasic   = 1 << 0
	paramsDiscard = 1 << 1

	attributeRotational = 1 << 1
	attributeCache      = 1 << 2
	attributeFUA        = 1 << 3
)

// A Shape is the disk that a device shows. Only its size can change later.
type Shape initiator.Info

type params struct {
	length, types uint32

	attributes                                              uint32
	logicalShift, physicalShift, optimalShift, minimumShift uint8
	maxSectors                                              uint32
	_                                                       uint32
	sectors                                                 uint64
	_                                                       uint64

	discardAlignment, discardGranule  uint32
	maxDiscardSectors, maxZeroSectors uint32
	maxDiscardSegments                uint16
	_                                 [3]uint16
}

// shiftOf gives the fallback for a size that ublk cannot state, which is any but a power of two.
func shiftOf(bytes int64, fallback uint8) uint8 {
	if shift := uint8(bits.TrailingZeros64(uint64(bytes))); bits.OnesCount64(uint64(bytes)) == 1 && shift > fallback && shift <= maxShift {
		return shift
	}
	return fallback
}

// params always offers flush and FUA, because they cannot be added when a target turns its cache on.
// It never says read-only, because that could not be taken back.
func (s Shape) params() params {
	g := s.Geometry
	p := params{
		types: paramsBasic | paramsDiscard, attributes: attributeCache | attributeFUA, sectors: uint64(s.SizeBytes / sectorBytes),
		maxSectors: MaxRequestBytes / sectorBytes, maxZeroSectors: maxRangeBytes / sectorBytes, maxDiscardSegments: 1,
	}
	p.length = uint32(unsafe.Sizeof(p))
	p.logicalShift = shiftOf(int64(s.BlockBytes), 0)
	p.physicalShift = shiftOf(g.PhysicalBlockBytes, p.logicalShift)
	p.minimumShift = shiftOf(g.MinimumIOBytes, p.physicalShift)
	p.optimalShift = shiftOf(g.OptimalIOBytes, p.minimumShift)
	p.discardGranule = uint32(min(max(g.TrimGranuleBytes, 1<<p.physicalShift), maxRangeBytes))
	p.discardAlignment = uint32(g.TrimAlignmentBytes % int64(p.discardGranule))
	if s.CanTrim {
		p.maxDiscardSectors = maxDiscardBytes / sectorBytes
	}
	if s.Rotational {
		p.attributes |= attributeRotational
	}
	return p
}
