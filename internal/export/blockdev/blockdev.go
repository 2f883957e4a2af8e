// Package blockdev does what every kernel block device of srpd needs, whatever its driver: it tunes,
// write-protects and claims the device through an agent, and finds who is using it.
package blockdev

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"srpd/internal/export"
	"srpd/internal/sysfs"
)

// An Attribute is a device's sysfs file, such as "queue/scheduler", with a value.
type Attribute struct{ File, Value string }

// A Device is one of the kernel's.
type Device struct {
	Name  string // Such as "nbd0".
	Sysfs string
	// Mark holds for as long as the device is ours. After that, its name may be a stranger's.
	Mark Attribute
	// NoScan says that the kernel never reads the device's partition table, so UpdatePartitions has to.
	NoScan bool
}

// Marked takes the kernel's sequence number for the mark of a device that is ours now.
func (d Device) Marked() Device {
	d.Mark = Attribute{"diskseq", d.read("diskseq")}
	return d
}

// Path is the device node.
func (d Device) Path() string { return "/dev/" + d.Name }

func (d Device) file(name string) string { return filepath.Join(d.Sysfs, "block", d.Name, name) }

// read gives "" for a file that is missing.
func (d Device) read(name string) string { return sysfs.Read(d.file(name)) }

func (d Device) has(a Attribute) bool { return d.read(a.File) == a.Value }

// SizeBytes is the size that the kernel gives the device.
func (d Device) SizeBytes() int64 {
	sectors, _ := strconv.ParseInt(d.read("size"), 10, 64)
	return sectors * 512
}

// ReadOnly reports whether the kernel refuses writes.
func (d Device) ReadOnly() bool { return d.read("ro") == "1" }

// SetReadOnly may wait for I/O, so a daemon has its Agent call it.
func (d Device) SetReadOnly(on bool) error {
	file, err := os.Open(d.Path())
	if err != nil {
		return err
	}
	flag := 0
	if on {
		flag = 1
	}
	return errors.Join(unix.IoctlSetPointerInt(int(file.Fd()), unix.BLKROSET, flag), file.Close())
}

// Tuned reports whether Prepare has written the tuning.
func (d Device) Tuned(tuning []Attribute) bool {
	return len(tuning) == 0 || d.has(tuning[len(tuning)-1])
}

// A Setup is what Prepare does.
type Setup struct {
	// Tuning is written in order, so that the last also shows that the rest was.
	Tuning []Attribute
	// Fresh says that the device is new. Only then is ReadOnly applied, since on any other the flag may
	// be an administrator's.
	Fresh    bool
	ReadOnly bool
}

// Prepare tunes a device's queue, and gives a new device its partitions.
func (a *Agent) Prepare(ctx context.Context, d Device, s Setup) error {
	j := job{Kind: jobPrepare, Device: d, Tuning: s.Tuning}
	if s.Fresh {
		j.ReadOnly, j.Fresh = &s.ReadOnly, true
	}
	return a.do(ctx, j)
}

// SetReadOnly sets or clears a device's write protection.
func (a *Agent) SetReadOnly(ctx context.Context, d Device, on bool) error {
	return a.do(ctx, job{Kind: jobProtect, Device: d, ReadOnly: &on})
}

// InUse does export.Export's InUse for a device.
func (a *Agent) InUse(ctx context.Context, d Device) (bool, error) {
	if len(Mounts(d.Sysfs)[d.Path()]) > 0 || d.opener() != "" {
		return true, nil
	}
	err := a.do(ctx, job{Kind: jobProbe, Device: d})
	if errors.Is(err, errClaimed) {
		return true, nil
	}
	return false, err
}

// Claim does export.Export's Claim for a device.
func (a *Agent) Claim(ctx context.Context, d Device) (release func(), err error) {
	if !d.has(d.Mark) {
		return func() {}, nil
	}
	if err := d.awaitUnused(ctx); err != nil {
		return nil, err
	}
	release, err = a.hold(ctx, job{Kind: jobClaim, Device: d})
	if errors.Is(err, errClaimed) {
		err = &export.BusyError{Path: d.Path(), Use: "in use: mounted in another namespace, or held by swap, ZFS or the like"}
	}
	return release, err
}
