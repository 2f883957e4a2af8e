// Package buffers is the memory that targets read and write.
//
// A disk's Account borrows chunks from the Pool, and lends runs of their pages as Buffers. A chunk
// is what gets registered with a connection. It is a mapping of its own, so it comes zeroed and is
// gone for good when it is given back: no target sees the bytes of another disk.
package buffers

import (
	"slices"
	"time"
)

// The units in which memory is lent and borrowed.
const (
	PageBytes  = 4096
	ChunkBytes = 1 << 20
	// starterBytes is a power of two, so that aligned runs end inside it.
	starterBytes = 32 << 10
)

// A Pool counts the chunks that all accounts have borrowed.
type Pool struct {
	now                 func() time.Duration
	limit, accountLimit int
	lent, pagesInUse    int
	short               bool

	// MemoryIsShort, if set, is asked before the pool grows. A yes holds for shortFor.
	MemoryIsShort func() bool
	askAt         time.Duration
}

const shortFor = 100 * time.Millisecond

func (p *Pool) mayGrow() bool { return p.lent < p.limit && !p.HostIsShort() }

// HostIsShort reports whether no more memory should be taken now.
func (p *Pool) HostIsShort() bool {
	if p.now() >= p.askAt && p.MemoryIsShort != nil && p.MemoryIsShort() {
		p.askAt = p.now() + shortFor
	}
	return p.now() < p.askAt
}

// NewPool returns a pool of limitBytes, of which one account may borrow accountBytes.
func NewPool(now func() time.Duration, limitBytes, accountBytes int64) *Pool {
	return &Pool{now: now, limit: int(limitBytes / ChunkBytes), accountLimit: int(accountBytes / ChunkBytes)}
}

// Outstanding counts the pages in use, and the bytes borrowed.
func (p *Pool) Outstanding() (pages int, bytes int64) {
	return p.pagesInUse, int64(p.lent) * ChunkBytes
}

// HalfLent reports whether half of the pool or more is out.
func (p *Pool) HalfLent() bool { return 2*p.lent >= p.limit }

// RanShort reports whether an account has gone without since the last call.
func (p *Pool) RanShort() (short bool) {
	short, p.short = p.short, false
	return short
}

// An Account is the buffers of one disk.
type Account struct {
	pool   *Pool
	freed  func()
	chunks []*chunk
	// reserve is outside the pool, so that the disk makes progress whatever other disks hold.
	// Nothing may stay in it for longer than its request.
	reserve *chunk
	// starter is a small chunk outside the pool, for a disk that has no other. Pinning a whole one for each
	// of hundreds of quiet disks would be much of a takeover's time, and of the daemon's memory.
	starter     *chunk
	quarantined int64
	closed      bool
	short       bool
}

// NewAccount returns an empty account. It calls freed when pages can be lent again.
func (p *Pool) NewAccount(freed func()) *Account { return &Account{pool: p, freed: freed} }

// Bytes is what the account has borrowed from the pool.
func (a *Account) Bytes() int64 { return int64(len(a.chunks)) * ChunkBytes }

// Short reports whether the pool, and not the account's own limit, last refused it a chunk.
func (a *Account) Short() bool { return a.short }

// Quarantined is the size of the account's buffers that are in quarantine.
func (a *Account) Quarantined() int64 { return a.quarantined }

// Close has every chunk given back as soon as it is empty.
func (a *Account) Close() { a.closed = true }

// Take lends at most a chunk of borrowed memory.
func (a *Account) Take(length int64) (Buffer, bool) { return a.borrow(length, false) }

// Overdraw is Take regardless of the limits.
func (a *Account) Overdraw(length int64) (Buffer, bool) { return a.borrow(length, true) }

func (a *Account) borrow(length int64, unlimited bool) (Buffer, bool) {
	for _, c := range a.chunks {
		if b, ok := c.take(length); ok {
			return b, true
		}
	}
	if b, ok := a.takeStarter(length); ok {
		return b, true
	}
	p := a.pool
	if !unlimited && len(a.chunks) >= p.accountLimit {
		a.short = false
		return Buffer{}, false
	}
	var c *chunk
	if unlimited || p.mayGrow() {
		c = newChunk(a, ChunkBytes)
	}
	if c == nil {
		p.short, a.short = true, true
		return Buffer{}, false
	}
	p.lent++
	a.short = a.short && unlimited
	a.chunks = append(a.chunks, c)
	return c.take(length)
}

func (a *Account) takeStarter(length int64) (Buffer, bool) {
	if len(a.chunks) > 0 || length > starterBytes {
		return Buffer{}, false
	}
	if a.starter == nil {
		if a.starter = newChunk(a, starterBytes); a.starter == nil {
			return Buffer{}, false
		}
	}
	return a.starter.take(length)
}

// TakeReserve lends from the account's one whole chunk outside the pool.
func (a *Account) TakeReserve(length int64) (Buffer, bool) {
	if a.reserve == nil {
		if a.reserve = newChunk(a, ChunkBytes); a.reserve == nil {
			return Buffer{}, false
		}
	}
	return a.reserve.take(length)
}

// Unpin deregisters one chunk that no target is using, and reports whether there was one.
func (a *Account) Unpin() bool {
	return slices.ContainsFunc(a.chunks, (*chunk).unpin) || a.reserve != nil && a.reserve.unpin() || a.starter != nil && a.starter.unpin()
}

// Shrink gives back the chunks that have been empty for so long.
func (a *Account) Shrink(idle time.Duration) {
	now := a.pool.now()
	unmapped := func(c *chunk) bool {
		if c.free < c.pages() || now-c.emptiedAt < idle {
			return false
		}
		c.unmap()
		return true
	}
	a.pool.lent -= len(a.chunks)
	a.chunks = slices.DeleteFunc(a.chunks, unmapped)
	a.pool.lent += len(a.chunks)
	if a.reserve != nil && unmapped(a.reserve) {
		a.reserve = nil
	}
	if a.starter != nil && unmapped(a.starter) {
		a.starter = nil
	}
}
