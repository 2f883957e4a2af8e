package durable

// What a disk must not forget when its process dies lives in a Record: the writes that were answered
// before a flush covered them, a loss, and whether a fence is due. Every change is complete after one
// aligned store, so a kill at any moment leaves a record that the next process can read.

import (
	"bytes"
	"encoding/binary"
	"sync/atomic"
	"unsafe"
)

// The layout is a stored format: a header of HeaderBytes, and then the log's segments.
const (
	// HeaderBytes is one page.
	HeaderBytes = 4096
	// SampleBytes is the room for checksums of the disk's blocks.
	SampleBytes = 192

	magic = "srpd disk 1\n"

	fenceAt     = 16
	untrackedAt = 17
	lostAt      = 18
	firstAt     = 24 // The serial of the oldest entry that is still kept.
	samplesAt   = 32
	reasonAt    = 256 // It ends at a zero byte.
	reasonBytes = 1024
	keysAt      = 1280
	keysBytes   = 1024
)

var native = binary.NativeEndian

// A File is the memory of one record.
type File interface {
	// Size is the length that has been mapped, by this process or an earlier one.
	Size() int64
	// Map returns a range, and extends the file with zeroes if need be. It returns nil if there is no room.
	Map(offset, length int64) []byte
	// Truncate unmaps and discards all from an offset on.
	Truncate(offset int64)
	// Close unmaps everything. The contents stay for the next process, unless it removes them.
	Close(remove bool)
}

// A Fence says whether a write of unknown outcome may still land on a disk.
type Fence uint8

// Each is more urgent than the one before.
const (
	FenceNotDue Fence = iota
	// FenceBeforeWrite lets reads go on.
	FenceBeforeWrite
	FenceAtOnce
)

// A Record is one disk's.
type Record struct {
	Log Log

	file   File
	header []byte
}

// Open returns the record in a file, and whether an earlier process left it. A file that is nil or
// has no room gives a record that ends with the process, and keeps no writes.
func Open(file File, limitBytes int64) (r *Record, found bool) {
	r = &Record{file: file}
	if file != nil {
		r.header = file.Map(0, HeaderBytes)
	}
	if r.header == nil {
		r.Close(true)
		return r, false
	}
	r.Log = Log{file: file, header: r.header, limit: limitBytes, next: 1}
	if bytes.HasPrefix(r.header, []byte(magic)) && r.Log.load() {
		return r, true
	}
	clear(r.header)
	r.Log = Log{file: file, header: r.header, limit: limitBytes, next: 1}
	file.Truncate(HeaderBytes)
	return r, false
}

// Seal makes a new record count for the next process. It follows the first calls that fill it.
func (r *Record) Seal() { copy(r.header, magic) }

// Close lets go of the file. Later changes are to a copy of the header, and no write is kept.
func (r *Record) Close(remove bool) {
	header := make([]byte, HeaderBytes)
	copy(header, r.header)
	if r.file != nil {
		r.file.Close(remove)
	}
	*r = Record{header: header, Log: Log{header: header}}
}

// Fence is what a process that died now would leave due.
func (r *Record) Fence() Fence { return min(Fence(r.header[fenceAt]), FenceAtOnce) }

// SetFence comes before any write is sent.
func (r *Record) SetFence(f Fence) { r.header[fenceAt] = byte(f) }

// Untracked reports whether the target's cache may hold answered writes that are not in the log.
func (r *Record) Untracked() bool { return r.header[untrackedAt] != 0 }

// SetUntracked comes before such a write is answered.
func (r *Record) SetUntracked(on bool) {
	r.header[untrackedAt] = 0
	if on {
		r.header[untrackedAt] = 1
	}
}

// Loss says why an answered write may not be stored.
func (r *Record) Loss() (reason string, lost bool) {
	if r.header[lostAt] == 0 {
		return "", false
	}
	text, _, _ := bytes.Cut(r.header[reasonAt:][:reasonBytes], []byte{0})
	return string(text), true
}

// Lost is the cheap part of Loss.
func (r *Record) Lost() bool { return r.header[lostAt] != 0 }

// RecordLoss keeps the first reason of a loss that stands, and reports whether this is it.
func (r *Record) RecordLoss(reason string) (first bool) {
	if r.Lost() {
		return false
	}
	room := r.header[reasonAt:][:reasonBytes]
	clear(room[copy(room, reason):])
	r.header[lostAt] = 1
	return true
}

// AcknowledgeLoss ends it.
func (r *Record) AcknowledgeLoss() { r.header[lostAt] = 0 }

// Samples is room that the caller may use until Close.
func (r *Record) Samples() []byte { return r.header[samplesAt:][:SampleBytes] }

// Keys is more, for what is pending about reservations.
func (r *Record) Keys() []byte { return r.header[keysAt:][:keysBytes] }

// publish is a store that neither tears nor overtakes those before it. b is aligned.
func publish(b []byte, v uint64) { (*atomic.Uint64)(unsafe.Pointer(&b[0])).Store(v) }
