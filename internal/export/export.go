// Package export puts disks where programs can use them: on kernel NBD devices, or on unix sockets.
package export

import (
	"context"

	"go.uber.org/zap"

	"srpd/reactor"
)

// An Export serves one disk. Changed and Abort run on the loop; the other methods must not.
type Export interface {
	// Path is the device node or the URI.
	Path() string
	// Ready waits until the export shows the disk as it now is, unless the disk is in an outage.
	Ready(ctx context.Context) error
	// Changed says that the disk's state or description may have.
	Changed()

	// Claim keeps new users away until release is called. It returns a BusyError if there are any.
	Claim(ctx context.Context) (release func(), err error)
	// Remove takes the export away for good, and fails whatever is in flight.
	Remove() error

	// Drain takes no more requests, and waits for those in hand to be answered.
	Drain(ctx context.Context)
	// Abort stops serving at once, and leaves a kernel device to the next daemon.
	Abort()
}

// A BusyError says who is using an export.
type BusyError struct{ Path, Use string }

func (e *BusyError) Error() string { return e.Path + " is " + e.Use }

// A Host is what all exports share.
type Host struct {
	Loop  *reactor.Loop
	Log   *zap.Logger
	Sysfs string
	// SocketDir holds the sockets.
	SocketDir string

	agent agent
}
