package engine

import (
	"time"

	"srpd/initiator"
	"srpd/reactor"
)

// A Disk is what an export may do with one open disk. Once that is closed its requests fail, even if
// the LUN is found again under the same ID. All methods but Loop belong to the loop.
type Disk struct {
	loop     *reactor.Loop
	fronts   *fronts
	disk     *initiator.Disk
	frontend Frontend
}

// A Frontend is the side of an export that the engine calls, on the loop.
type Frontend interface {
	// Path is what the log calls the disk.
	Path() string
	// Changed says that the disk's state or description may have.
	Changed()
	// Abort stops serving at once, and leaves a kernel device to the next daemon.
	Abort()
}

// Disk returns an open disk, or else initiator.ErrClosed.
func (e *Engine) Disk(id initiator.DiskID) (d *Disk, err error) {
	e.loop.Call(func() { d = e.disk(id) })
	if d == nil {
		return nil, initiator.ErrClosed
	}
	return d, nil
}

// Loop is where the disk runs.
func (d *Disk) Loop() *reactor.Loop { return d.loop }

// Bind makes f the disk's frontend for as long as the disk is open. Call it before serving a request.
func (d *Disk) Bind(f Frontend) { d.frontend = f }

// Info describes the disk as it is now.
func (d *Disk) Info() initiator.Info { return d.disk.Info() }

// State says what happens to I/O, and for how long it has been held.
func (d *Disk) State() (initiator.DiskState, time.Duration) { return d.disk.State() }

// Starved reports whether requests are waiting for buffers that other requests hold.
func (d *Disk) Starved() bool { return d.disk.Starved() }

// NewRequest returns an idle request.
func (d *Disk) NewRequest(w initiator.Waiter) *initiator.Request { return d.disk.NewRequest(w) }

// Extents says where the disk has holes, as initiator.Disk's does.
func (d *Disk) Extents(offset, length int64, done func([]initiator.Extent)) error {
	return d.disk.Extents(offset, length, done)
}

// Fence holds writes until no write of another process can land on the LUN.
func (d *Disk) Fence() { d.disk.Fence() }
