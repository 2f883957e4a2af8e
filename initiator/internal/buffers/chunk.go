package buffers

import (
	"math/bits"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"srpd/transport"
)

const pagesPerChunk = ChunkBytes / PageBytes

// A Registrar is a connection. Once it is no longer up, it deregisters everything itself.
type Registrar interface {
	Up() bool
	Register(mem []byte) (transport.Region, error)
	Deregister(transport.Region)
}

type chunk struct {
	owner         *Account
	mem           []byte
	used          [pagesPerChunk / 64]uint64
	free          int
	runs          [pagesPerChunk]run // By first page.
	registrations []registration
	exposed       int // Buffers that a target may touch.
	emptiedAt     time.Duration
}

type run struct {
	pages uint16
	refs  uint32
}

type registration struct {
	with   Registrar
	region transport.Region
}

func newChunk(owner *Account, bytes int) *chunk {
	mem, err := unix.Mmap(-1, 0, bytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil
	}
	return &chunk{owner: owner, mem: mem, free: bytes / PageBytes}
}

func (c *chunk) pages() int { return len(c.mem) / PageBytes }

func (c *chunk) unpin() (did bool) {
	if c.exposed > 0 {
		return false
	}
	for _, r := range c.registrations {
		if r.with.Up() {
			r.with.Deregister(r.region)
			did = true
		}
	}
	c.registrations = nil
	return did
}

func (c *chunk) unmap() {
	c.unpin()
	_ = unix.Munmap(c.mem) // Fails only for a range that is not a mapping.
}

func (c *chunk) region(with Registrar) (transport.Region, error) {
	for _, r := range c.registrations {
		if r.with == with {
			return r.region, nil
		}
	}
	region, err := with.Register(c.mem)
	if err == nil {
		live := slices.DeleteFunc(c.registrations, func(r registration) bool { return !r.with.Up() })
		c.registrations = append(live, registration{with, region})
	}
	return region, err
}

// take aligns a run to the next power of two, which keeps small runs from breaking up large ones.
func (c *chunk) take(length int64) (Buffer, bool) {
	pages := int((length + PageBytes - 1) / PageBytes)
	if pages > c.free {
		return Buffer{}, false
	}
	align := 1 << bits.Len(uint(pages-1))
	for first := 0; first < c.pages(); {
		word := c.used[first/64] >> (first % 64)
		if skip := bits.TrailingZeros64(^word); skip > 0 {
			first += (skip + align - 1) &^ (align - 1)
		} else if !c.isFree(first, pages) {
			first += align
		} else {
			c.flip(first, pages)
			c.free -= pages
			c.runs[first] = run{uint16(pages), 1}
			c.owner.pool.pagesInUse += pages
			return Buffer{c, int32(first), int32(first * PageBytes), int32(length)}, true
		}
	}
	return Buffer{}, false
}

func (c *chunk) give(first, pages int) {
	a := c.owner
	c.flip(first, pages)
	c.free += pages
	a.pool.pagesInUse -= pages
	if c.free == c.pages() {
		c.emptiedAt = a.pool.now()
		if a.closed {
			a.Shrink(0)
		}
	}
}

// mask selects the part of an aligned run that lies in the bitmap word of its first page.
func mask(first, pages int) uint64 { return ^uint64(0) >> max(64-pages, 0) << (first % 64) }

func (c *chunk) isFree(first, pages int) bool {
	for ; pages > 0; first, pages = first+64, pages-64 {
		if c.used[first/64]&mask(first, pages) != 0 {
			return false
		}
	}
	return true
}

func (c *chunk) flip(first, pages int) {
	for ; pages > 0; first, pages = first+64, pages-64 {
		c.used[first/64] ^= mask(first, pages)
	}
}
