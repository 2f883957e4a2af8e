package env

import (
	"errors"
	"fmt"
)

// An Op is what a request does.
type Op uint8

// The operations.
const (
	Read Op = iota
	Write
	Flush // Makes every write that has been answered durable.
	Trim  // A hint; afterwards the blocks may read as anything they have held, or zeroes.
	Zero
)

// Modifies reports whether the operation changes the medium.
func (op Op) Modifies() bool { return op != Read && op != Flush }

// ErrClosed fails whatever is asked of a disk that has been closed.
var ErrClosed = errors.New("disk is closed")

// An OpError says what failed, and where.
type OpError struct {
	Op    Op
	Block int64
	Cause error
}

func (e *OpError) Unwrap() error { return e.Cause }

func (e *OpError) Error() string {
	if e.Op == Flush {
		return "flush: " + e.Cause.Error()
	}
	name := [...]string{Read: "read", Write: "write", Trim: "trim", Zero: "zeroing"}[e.Op]
	return fmt.Sprintf("%s at block %d: %v", name, e.Block, e.Cause)
}
