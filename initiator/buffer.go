package initiator

import (
	"math/bits"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"srpd/transport"
)

// Memory is borrowed in chunks, which are what gets registered, and lent in runs of pages. A chunk
// is a mapping of its own, so it comes zeroed and is gone for good when it is given back.
const (
	pageBytes     = 4096
	chunkBytes    = 1 << 20
	pagesPerChunk = chunkBytes / pageBytes

	// keepIdleChunk is how long a disk keeps an empty chunk, and with it the registrations.
	keepIdleChunk = 30 * time.Second
)

// A pool counts the chunks that all disks have borrowed.
type pool struct {
	limit, lent int
	pagesInUse  int
	short       bool // A disk went without since the last tick.
}

// A memory is the buffers of one disk.
type memory struct {
	in     *Initiator
	chunks []*chunk
	// reserve is outside the pool, so that the disk makes progress whatever other disks hold.
	// Nothing may stay in it for longer than its request.
	reserve *chunk
	closed  bool
	short   bool // The pool, and not the disk's own limit, last refused it a chunk.
	freed   *step
}

type chunk struct {
	owner     *memory
	mem       []byte
	used      [pagesPerChunk / 64]uint64
	free      int
	runs      [pagesPerChunk]run // By first page.
	grants    []grant
	emptiedAt time.Duration
}

type run struct{ pages, refs uint16 }

// A grant is a chunk's registration with one channel.
type grant struct {
	ch     *channel
	region transport.Region
}

// A buffer is part of a run. It holds no key, since channels come and go.
type buffer struct {
	chunk          *chunk
	run            int32 // The run's first page.
	offset, length int32 // Within the chunk.
}

func (b buffer) bytes() []byte { return b.chunk.mem[b.offset:][:b.length:b.length] }

func (b buffer) slice(from, length int64) buffer {
	b.offset, b.length = b.offset+int32(from), int32(length)
	return b
}

func (b buffer) inReserve() bool { return b.chunk != nil && b.chunk == b.chunk.owner.reserve }

// retain adds a holder: a request, a kept write, a replay or a quarantine.
func (b buffer) retain() buffer {
	if b.chunk != nil {
		b.chunk.runs[b.run].refs++
	}
	return b
}

// release drops a holder, and asks the disk to lend the pages again if it was the last.
func (b buffer) release() {
	if b.drop() {
		b.chunk.owner.freed.soon()
	}
}

func (b buffer) drop() (freed bool) {
	c := b.chunk
	if c == nil {
		return false
	}
	r := &c.runs[b.run]
	if r.refs == 0 {
		panic("initiator: buffer released twice")
	}
	if r.refs--; r.refs > 0 {
		return false
	}
	m := c.owner
	c.flip(int(b.run), int(r.pages))
	c.free += int(r.pages)
	m.in.pool.pagesInUse -= int(r.pages)
	if c.free == pagesPerChunk {
		c.emptiedAt = m.in.now()
		if m.closed {
			m.shrink(0)
		}
	}
	return true
}

// take lends at most a chunk of borrowed memory.
func (m *memory) take(length int64) (buffer, bool) { return m.borrow(length, false) }

// overdraw is take regardless of the limits, for bytes that have nowhere else to be.
func (m *memory) overdraw(length int64) (buffer, bool) { return m.borrow(length, true) }

func (m *memory) borrow(length int64, unlimited bool) (buffer, bool) {
	for _, c := range m.chunks {
		if b, ok := c.take(length); ok {
			return b, true
		}
	}
	p := &m.in.pool
	if !unlimited && int64(len(m.chunks)+1)*chunkBytes > m.in.opts.DiskBytes {
		m.short = false
		return buffer{}, false
	}
	var c *chunk
	if unlimited || p.lent < p.limit {
		c = m.newChunk()
	}
	if c == nil {
		p.short, m.short = true, true
		return buffer{}, false
	}
	p.lent++
	m.chunks = append(m.chunks, c)
	return c.take(length)
}

func (m *memory) takeReserve(length int64) (buffer, bool) {
	if m.reserve == nil {
		if m.reserve = m.newChunk(); m.reserve == nil {
			return buffer{}, false
		}
	}
	return m.reserve.take(length)
}

func (m *memory) newChunk() *chunk {
	mem, err := unix.Mmap(-1, 0, chunkBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil
	}
	return &chunk{owner: m, mem: mem, free: pagesPerChunk}
}

// shrink gives back the chunks that have been empty for so long.
func (m *memory) shrink(idle time.Duration) {
	now := m.in.now()
	unmapped := func(c *chunk) bool {
		if c.free < pagesPerChunk || now-c.emptiedAt < idle {
			return false
		}
		c.unmap()
		return true
	}
	m.in.pool.lent -= len(m.chunks)
	m.chunks = slices.DeleteFunc(m.chunks, unmapped)
	m.in.pool.lent += len(m.chunks)
	if m.reserve != nil && unmapped(m.reserve) {
		m.reserve = nil
	}
}

func (c *chunk) unmap() {
	for _, g := range c.grants {
		// A channel that has failed deregisters everything itself.
		if g.ch.up {
			if err := g.ch.conn.Deregister(g.region); err != nil {
				g.ch.fail(err)
			}
		}
	}
	_ = unix.Munmap(c.mem) // Fails only for a range that is not a mapping.
}

// take aligns a run to the next power of two, which keeps small runs from breaking up large ones.
func (c *chunk) take(length int64) (buffer, bool) {
	pages := int((length + pageBytes - 1) / pageBytes)
	if pages > c.free {
		return buffer{}, false
	}
	align := 1 << bits.Len(uint(pages-1))
	for first := 0; first < pagesPerChunk; {
		word := c.used[first/64] >> (first % 64)
		if skip := bits.TrailingZeros64(^word); skip > 0 {
			first += (skip + align - 1) &^ (align - 1)
		} else if !c.isFree(first, pages) {
			first += align
		} else {
			c.flip(first, pages)
			c.free -= pages
			c.runs[first] = run{uint16(pages), 1}
			c.owner.in.pool.pagesInUse += pages
			return buffer{c, int32(first), int32(first * pageBytes), int32(length)}, true
		}
	}
	return buffer{}, false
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

// region returns the chunk's keys on a channel, registering it the first time.
func (c *chunk) region(ch *channel) (transport.Region, error) {
	for _, g := range c.grants {
		if g.ch == ch {
			return g.region, nil
		}
	}
	region, err := ch.conn.Register(c.mem, transport.RemoteReadWrite)
	if err == nil {
		c.grants = append(slices.DeleteFunc(c.grants, func(g grant) bool { return !g.ch.up }), grant{ch, region})
	}
	return region, err
}
