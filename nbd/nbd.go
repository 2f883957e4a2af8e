// Package nbd serves a block device over the NBD protocol: to the Linux kernel through a socket
// pair that generic netlink hands it, or to any client after the standard handshake.
//
// A Conn runs on a reactor.Loop. It reads many requests in a call, keeps them all in flight at
// once, and writes many replies in a call, from buffers that its Backend lends.
package nbd

// MaxPayloadBytes is the longest read or write, and the most that the kernel sends.
const MaxPayloadBytes = 32 << 20

// An Op is a request type, as on the wire.
type Op uint16

// The operations that a Backend is asked for.
const (
	OpRead  Op = 0
	OpWrite Op = 1
	OpFlush Op = 3
	OpTrim  Op = 4
	OpZero  Op = 6

	opDisconnect Op = 2
)

// An Errno is a request's outcome, as on the wire.
type Errno uint32

// The outcomes that the protocol has.
const (
	OK        Errno = 0
	EPERM     Errno = 1
	EIO       Errno = 5
	EINVAL    Errno = 22
	ENOSPC    Errno = 28
	ESHUTDOWN Errno = 108
)

// A Backend does the I/O, on the same loop.
type Backend interface {
	// NewRequest returns a request that reports to w, and is reused for the life of the Conn.
	NewRequest(w Waiter) Request
}

// A Request goes Begin, (Ready), Start, Done, Release. Release may also come before Start.
type Request interface {
	// Begin asks for buffers. If they are not ready, the Waiter hears Ready later, or Done with an
	// error. After an error from Begin itself, nothing follows.
	Begin(op Op, offset, length int64, fua bool) (ready bool, err Errno)
	// Buffers is the memory of a write before Start, and of a read after Done, until Release.
	Buffers() [][]byte
	Start()
	Release()
}

// A Puncher is a Request that can zero blocks by unmapping them.
type Puncher interface {
	// AllowHole follows the Begin of an OpZero whose client does not need the blocks to stay allocated.
	AllowHole()
}

// A Waiter hears about one Request, never from inside a call on it.
type Waiter interface {
	Ready()
	Done(err Errno)
}

// An Export describes a device to its client.
type Export struct {
	Name       string
	SizeBytes  int64
	BlockBytes int
	ReadOnly   bool
	Rotational bool
	CanTrim    bool
}

const (
	flagHasFlags   = 1 << 0
	flagReadOnly   = 1 << 1
	flagFlush      = 1 << 2
	flagFUA        = 1 << 3
	flagRotational = 1 << 4
	flagTrim       = 1 << 5
	flagZero       = 1 << 6
	flagMultiConn  = 1 << 8
)

// flags always offers FLUSH and FUA, because they cannot be added when a target turns its cache on.
func (e Export) flags() uint16 {
	flags := uint16(flagHasFlags | flagFlush | flagFUA | flagZero)
	if e.ReadOnly {
		flags |= flagReadOnly
	}
	if e.Rotational {
		flags |= flagRotational
	}
	if e.CanTrim {
		flags |= flagTrim
	}
	return flags
}
