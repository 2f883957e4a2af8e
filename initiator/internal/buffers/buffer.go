package buffers

import "srpd/transport"

// A Buffer is part of a run of pages, which is freed when its last holder lets go. It holds no
// key, since connections come and go. The zero value is no memory, and may be retained and released.
type Buffer struct {
	chunk          *chunk
	run            int32 // The run's first page.
	offset, length int32 // Within the chunk.
}

// None reports whether this is the zero value.
func (b Buffer) None() bool { return b.chunk == nil }

// Len is the length in bytes.
func (b Buffer) Len() int64 { return int64(b.length) }

// Bytes is the memory.
func (b Buffer) Bytes() []byte { return b.chunk.mem[b.offset:][:b.length:b.length] }

// Slice is a part of the buffer. It adds no holder.
func (b Buffer) Slice(from, length int64) Buffer {
	b.offset, b.length = b.offset+int32(from), int32(length)
	return b
}

// Account is the lender.
func (b Buffer) Account() *Account { return b.chunk.owner }

// Retain adds a holder: a request or a quarantine.
func (b Buffer) Retain() Buffer {
	if b.chunk != nil {
		b.chunk.runs[b.run].refs++
	}
	return b
}

// Release drops a holder, and tells the account's owner if it was the last.
func (b Buffer) Release() {
	if b.drop() {
		b.chunk.owner.freed()
	}
}

// Undo is Release for a buffer that was only just taken. Nothing is free that was not free before,
// so it wakes nobody.
func (b Buffer) Undo() { b.drop() }

// Quarantine turns a holder into a connection that may still touch the buffer.
func (b Buffer) Quarantine() {
	c, a := b.chunk, b.chunk.owner
	c.exposed++
	a.quarantined += b.runBytes()
	if c == a.reserve { // The account gets a new one.
		a.reserve, a.chunks = nil, append(a.chunks, c)
		a.pool.lent++
	}
}

// EndQuarantine releases the buffer, once that connection is dead.
func (b Buffer) EndQuarantine() {
	b.chunk.exposed--
	b.chunk.owner.quarantined -= b.runBytes()
	b.Release()
}

func (b Buffer) runBytes() int64 { return int64(b.chunk.runs[b.run].pages) * PageBytes }

func (b Buffer) drop() (freed bool) {
	c := b.chunk
	if c == nil {
		return false
	}
	r := &c.runs[b.run]
	if r.refs == 0 {
		panic("buffers: released twice")
	}
	if r.refs--; r.refs > 0 {
		return false
	}
	c.give(int(b.run), int(r.pages))
	return true
}

// Expose returns the address and key under which the peer of r reaches the buffer, until Withdraw.
// It registers the buffer's chunk if need be.
func (b Buffer) Expose(r Registrar) (addr uint64, key transport.RKey, err error) {
	region, err := b.chunk.region(r)
	if err == nil {
		b.chunk.exposed++
	}
	return region.Addr + uint64(b.offset), region.RKey, err
}

// Withdraw says that the peer has done with the buffer.
func (b Buffer) Withdraw() {
	if b.chunk != nil {
		b.chunk.exposed--
	}
}
