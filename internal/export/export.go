// Package export says how a disk is put where programs can use it. Each way is a Driver in a package
// below: nbddev for /dev/nbdX, ublkdev for /dev/ublkbN, and socket for a unix socket. blockdev has what
// any kernel device needs.
//
// Every method here may block, so none may be called on the loop. What runs there is engine.Frontend.
package export

import (
	"context"
	"fmt"

	"srpd/initiator"
	"srpd/internal/engine"
)

// A Driver makes one kind of export.
type Driver interface {
	// Available reports why this host can have no such export, or nil if it can.
	Available() error
	// Orphans finds, by disk, the devices that outlive a daemon, whether or not they are served now. A
	// disk has several only if all but one were disconnected while something held them open. If the
	// driver cannot look at every device, each known disk has a last one with the error.
	Orphans(known []initiator.DiskID) map[initiator.DiskID][]Orphan
	// Attach serves a disk on one of its orphans, or else on something new.
	Attach(disk *engine.Disk, r Request) (Export, error)
}

// An Orphan is a kernel device that a daemon has made.
type Orphan struct {
	Index     int // The kernel's number for it.
	Path      string
	SizeBytes int64
	// Err says that there may be such a device, and why nothing is known of it. Attach then fails.
	Err error
}

// AddUnsure gives each disk the Orphan that stands for an error, unless that is nil.
func AddUnsure(found map[initiator.DiskID][]Orphan, disks []initiator.DiskID, err error) {
	if err == nil {
		return
	}
	for _, id := range disks {
		found[id] = append(found[id], Orphan{Path: "its device", Err: fmt.Errorf("cannot look for the disk's device: %w", err)})
	}
}

// A Request says how to attach a disk.
type Request struct {
	Settings
	Orphans []Orphan
	// FenceOnTakeover has the disk fenced before it serves the first request of an orphan.
	FenceOnTakeover bool
	// WasReadOnly says that the last daemon had the disk read-only, and so set an orphan's flag.
	WasReadOnly bool
}

// Settings can change while an export lives. A driver ignores those that mean nothing to it.
type Settings struct {
	// SocketGroup may connect, besides root. It is -1 for none.
	SocketGroup int
	// Alias is a second name for the device or the socket, or is empty. It is safe in a file name.
	Alias string
}

// An Export serves one disk.
type Export interface {
	// Path is the device node or the URI.
	Path() string
	// Ready waits until the export shows the disk as it now is, unless the disk is in an outage.
	Ready(ctx context.Context) error
	// Health says what is wrong with the export itself. It does not wait for the loop.
	Health() Health
	// Configure replaces the settings.
	Configure(Settings) error

	// InUse reports whether anything has the export open, under any name and in any namespace. When
	// that is unsure it is true, and so it is with every error.
	InUse(ctx context.Context) (bool, error)
	// Claim keeps new users away until release is called. It returns a BusyError if there are any.
	Claim(ctx context.Context) (release func(), err error)
	// Remove takes the export away for good, and fails whatever is in flight.
	Remove() error
	// Drain takes no more requests, and waits for those in hand to be answered.
	Drain(ctx context.Context)
}

// A Provisional export can be made from a disk's record, for clients that come back after a restart.
type Provisional interface {
	// Provisional reports whether the disk has yet to be reached.
	Provisional() bool
}

// Health is what an export has not been able to repair. The zero value is nothing.
type Health struct {
	Warning string
	// Unserved says that requests do not reach the disk.
	Unserved bool
}

// A BusyError says who is using an export.
type BusyError struct{ Path, Use string }

func (e *BusyError) Error() string { return e.Path + " is " + e.Use }

// NamePrefix comes before a disk's ID in the stable name of its device, and carries the version of
// that name. The udev rules know it too.
const NamePrefix = "srpd1-"

// RootPrefix takes its place on the device of a root filesystem. So whatever releases srpd's devices, or takes
// them over, passes that one by.
const RootPrefix = "srpdroot1-"

// URIScheme begins the Path of an export that has no device node.
const URIScheme = "nbd+unix:"

// AliasDir is where udev puts the link that an alias names.
const AliasDir = "/dev/srpd/"

// Link is the path that udev gives a disk's device.
func Link(id initiator.DiskID) string { return "/dev/disk/by-id/" + NamePrefix + string(id) }
