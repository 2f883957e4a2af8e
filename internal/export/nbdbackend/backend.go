// Package nbdbackend joins the NBD server to a disk, for the drivers that speak NBD.
package nbdbackend

import (
	"errors"

	"srpd/initiator"
	"srpd/nbd"
)

// A Disk makes requests.
type Disk interface {
	NewRequest(initiator.Waiter) *initiator.Request
	Extents(offset, length int64, done func([]initiator.Extent)) error
}

// Backend lets an NBD server use a disk.
type Backend struct{ Disk Disk }

// NewRequest implements nbd.Backend.
func (b Backend) NewRequest(w nbd.Waiter) nbd.Request {
	return request{b.Disk.NewRequest(waiter{w})}
}

// Extents implements nbd.Mapper.
func (b Backend) Extents(offset, length int64, done func([]nbd.Extent)) nbd.Errno {
	return errno(b.Disk.Extents(offset, length, func(found []initiator.Extent) {
		extents := make([]nbd.Extent, len(found))
		for i, e := range found {
			extents[i] = nbd.Extent(e)
		}
		done(extents)
	}))
}

type request struct{ *initiator.Request }

var ops = [...]initiator.Op{
	nbd.OpRead: initiator.OpRead, nbd.OpWrite: initiator.OpWrite, nbd.OpFlush: initiator.OpFlush,
	nbd.OpTrim: initiator.OpTrim, nbd.OpZero: initiator.OpZero,
}

func (r request) Begin(op nbd.Op, offset, length int64, fua bool) (bool, nbd.Errno) {
	ready, err := r.Request.Begin(ops[op], offset, length, fua)
	return ready, errno(err)
}

type waiter struct{ nbd.Waiter }

func (w waiter) Done(err error) { w.Waiter.Done(errno(err)) }

func errno(err error) nbd.Errno {
	switch {
	case err == nil:
		return nbd.OK
	case errors.Is(err, initiator.ErrInvalid):
		return nbd.EINVAL
	case errors.Is(err, initiator.ErrReadOnly):
		return nbd.EPERM
	case errors.Is(err, initiator.ErrNoSpace):
		return nbd.ENOSPC
	case errors.Is(err, initiator.ErrClosed):
		return nbd.ESHUTDOWN
	}
	return nbd.EIO
}

// Describe says what a client is told of a disk.
func Describe(name string, info initiator.Info) nbd.Export {
	return nbd.Export{
		Name: name, SizeBytes: info.SizeBytes, BlockBytes: info.BlockBytes,
		ReadOnly: info.ReadOnly, Rotational: info.Rotational, CanTrim: info.CanTrim,
	}
}
