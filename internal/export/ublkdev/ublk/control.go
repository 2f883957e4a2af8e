// Package ublk serves a disk through the kernel's ublk driver, as /dev/ublkbN.
//
// A Control makes, recovers and deletes devices, and blocks. A Server's rings carry their requests, each
// on the loop that owns it.
// A Queue turns one device's requests into the disk's. The layouts are those of linux/ublk_cmd.h.
package ublk

import (
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"srpd/internal/sysfs"
)

const (
	// Depth is the number of requests that a device has at once.
	Depth = 128
	// MaxRequestBytes is the longest read or write.
	MaxRequestBytes = 1 << 20
)

// A command's number says, as an ioctl's does, which way its argument goes and how long that is.
const (
	controlRead      = 2<<30 | 32<<16 | 'u'<<8
	controlReadWrite = 3<<30 | 32<<16 | 'u'<<8

	commandGetInfo       = controlRead | 0x02
	commandAdd           = controlReadWrite | 0x04
	commandStart         = controlReadWrite | 0x06
	commandStop          = controlReadWrite | 0x07
	commandSetParams     = controlReadWrite | 0x08
	commandGetParams     = controlRead | 0x09
	commandStartRecovery = controlReadWrite | 0x10
	commandEndRecovery   = controlReadWrite | 0x11
	commandDeleteAsync   = controlRead | 0x14
	commandUpdateSize    = controlReadWrite | 0x15
)

const (
	featureRecovery   = 1 << 3
	featureReissue    = 1 << 4
	featureUserCopy   = 1 << 7
	featureUpdateSize = 1 << 10
	featureNoAutoScan = 1 << 18

	stateDead = 0
)

// An Index is the N of /dev/ublkbN.
type Index uint32

const (
	anyIndex Index = math.MaxUint32

	charClass = "class/ublk-char"
	// noServer is given to the kernel as the server's process ID until there is one. No process has it.
	noServer = math.MaxInt32
)

// Name is the block device's, such as "ublkb0".
func (i Index) Name() string { return fmt.Sprint("ublkb", uint32(i)) }

// Indexes lists the devices of every ublk user of the host.
func Indexes(root string) (all []Index, err error) {
	names, err := sysfs.List(filepath.Join(root, charClass))
	for _, name := range names {
		if n, err := strconv.ParseUint(strings.TrimPrefix(name, "ublkc"), 10, 32); err == nil {
			all = append(all, Index(n))
		}
	}
	return all, err
}

// A Label is eight bytes that the kernel keeps with a device for whoever made it.
type Label uint64

// Info is what the kernel says of a device.
type Info struct {
	queues, depth, state uint16
	_                    uint16
	maxRequestBytes      uint32
	Index                Index
	server               int32
	_                    uint32
	features             uint64
	Label                Label
	_                    [3]uint64
}

// Stopped reports whether there is no block device.
func (i Info) Stopped() bool { return i.state == stateDead }

// Started reports whether the block device exists, and has had a server. One that has had none may have
// been left unusable by a kill.
func (i Info) Started() bool { return !i.Stopped() && i.server != noServer }

// StartsItself reports whether Start is safe with a Queue as the server, and leaves the kernel able to
// read the partition table when it is asked. Otherwise the device needs StartUnserved.
func (i Info) StartsItself() bool { return i.features&featureNoAutoScan != 0 }

// CanGrow reports whether Resize works.
func (i Info) CanGrow() bool { return i.features&featureUpdateSize != 0 }

type controlEntry struct {
	entry
	index         Index
	queue, length uint16
	address, data uint64
	_             [56]byte
}

// A Control gives the driver one command at a time.
type Control struct {
	fd   int
	ring *uring[controlEntry]
}

// OpenControl says why, if this host cannot have a device.
func OpenControl() (*Control, error) {
	if release := sysfs.KernelRelease(); release.Before(6, 12) {
		return nil, fmt.Errorf(`ublk devices need Linux 6.12 or later, and this is %s; use export = "device"`, release)
	}
	fd, err := sysfs.Open("/sys/class/misc/ublk-control", sysfs.Character, unix.O_RDWR)
	if errors.Is(err, unix.ENOENT) {
		return nil, errors.New(`the kernel has no ublk driver; run "modprobe ublk_drv", or use export = "device"`)
	} else if err != nil {
		return nil, err
	}
	ring, err := newUring[controlEntry](1, 0)
	if err != nil {
		if _ = unix.Close(fd); errors.Is(err, unix.EPERM) || errors.Is(err, unix.ENOSYS) {
			err = fmt.Errorf(`ublk needs io_uring, which is switched off (%w); see "sysctl kernel.io_uring_disabled" and `+
				`any seccomp filter, or use export = "device"`, err)
		}
		return nil, err
	}
	return &Control{fd, ring}, nil
}

// Close leaves every device as it is.
func (c *Control) Close() {
	c.ring.close()
	_ = unix.Close(c.fd)
}

func (c *Control) do(command uint32, e controlEntry) error {
	e.entry, e.queue = entry{opcode: opCommand, fd: int32(c.fd), command: command}, math.MaxUint16
	for {
		result, err := c.ring.call(e)
		if err != nil || result >= 0 {
			return err
		}
		if errno := unix.Errno(-result); errno != unix.EINTR {
			return errno
		}
	}
}

// exchange is do for a command that reads or fills in a structure.
func exchange[T any](c *Control, command uint32, index Index, argument *T) error {
	var pin runtime.Pinner
	pin.Pin(argument)
	defer pin.Unpin()
	return c.do(command, controlEntry{index: index, length: uint16(unsafe.Sizeof(*argument)), address: uint64(uintptr(unsafe.Pointer(argument)))})
}

// Info takes no lock in the kernel, so it answers whatever the device is doing.
func (c *Control) Info(index Index) (info Info, err error) {
	err = exchange(c, commandGetInfo, index, &info)
	return info, err
}

// Add makes a device whose requests outlive their server. It has no block device until Start.
func (c *Control) Add(label Label, shape Shape) (Info, error) {
	info := Info{
		queues: 1, depth: Depth, maxRequestBytes: MaxRequestBytes, Index: anyIndex, Label: label,
		features: featureRecovery | featureReissue | featureUserCopy | featureUpdateSize | featureNoAutoScan, // The kernel clears what it lacks.
	}
	if err := exchange(c, commandAdd, anyIndex, &info); errors.Is(err, unix.EACCES) {
		return info, errors.New("the host has its limit of ublk devices; raise /sys/module/ublk_drv/parameters/ublks_max")
	} else if err != nil {
		return info, fmt.Errorf("add a ublk device: %w", err)
	}
	p := shape.params()
	if err := exchange(c, commandSetParams, info.Index, &p); err != nil {
		return info, errors.Join(fmt.Errorf("describe the LUN to ublk: %w", err), c.Delete(info.Index))
	}
	return info, nil
}

// Size is what a device was given, in bytes.
func (c *Control) Size(index Index) (size int64, block int, err error) {
	p := Shape{}.params()
	err = exchange(c, commandGetParams, index, &p)
	return int64(p.sectors) * sectorBytes, 1 << p.logicalShift, err
}

// Start makes the block device of one that StartsItself, once its Queue is open.
func (c *Control) Start(index Index) error {
	return c.do(commandStart, controlEntry{index: index, data: uint64(os.Getpid())})
}

// IsGone reports whether an error means that there is no such device.
func IsGone(err error) bool { return errors.Is(err, unix.ENODEV) || errors.Is(err, unix.ENOENT) }

// BeginRecovery comes before a device's Queue is opened. Either may give an error that IsHeld.
func (c *Control) BeginRecovery(index Index) error {
	err := c.do(commandStartRecovery, controlEntry{index: index})
	if errors.Is(err, unix.EINVAL) { // A server that has since died had got this far.
		return nil
	}
	return err
}

// EndRecovery has the kernel send every unanswered request again.
func (c *Control) EndRecovery(index Index) error {
	return c.do(commandEndRecovery, controlEntry{index: index, data: uint64(os.Getpid())})
}

// Resize is for a device that CanGrow.
func (c *Control) Resize(index Index, sizeBytes int64) error {
	return c.do(commandUpdateSize, controlEntry{index: index, data: uint64(sizeBytes / sectorBytes)})
}

// Delete waits for the requests that a Queue holds, fails the others, and does not wait for the
// device's users.
func (c *Control) Delete(index Index) error {
	// A deletion would stop it too, but under a lock that every device of the host needs.
	if err := c.do(commandStop, controlEntry{index: index}); err != nil {
		return err
	}
	return c.do(commandDeleteAsync, controlEntry{index: index})
}
