package nbd

// A kernel device outlives its server. It gets one socket and no timeout, so that the kernel never
// fails or duplicates a request that the server still holds; when the socket dies, requests wait,
// and are sent again on the next one.

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/mdlayher/genetlink"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"srpd/internal/backoff"
	"srpd/internal/sysfs"
)

// From linux/nbd-netlink.h.
const (
	commandConnect     = 1
	commandDisconnect  = 2
	commandReconfigure = 3

	attrIndex           = 1
	attrSizeBytes       = 2
	attrBlockSizeBytes  = 3
	attrTimeout         = 4
	attrServerFlags     = 5
	attrSockets         = 7
	attrDeadConnTimeout = 8
	attrBackend         = 10
	attrSocketItem      = 1
	attrSocketFD        = 1
)

const (
	// waitForServerSeconds is how long a device with no socket holds requests: in effect, for ever.
	waitForServerSeconds = 1<<31 - 1
	socketBufferBytes    = 4 << 20
	// queueBufferBytes, the most that Linux takes, lets the kernel's end hold its whole queue of 128
	// requests. A sender that waits for room can be interrupted, and newer kernels fail a half-sent
	// request if the socket then dies. It is a limit, and allocates nothing.
	queueBufferBytes = 1<<30 - 1
)

// Failures that callers tell apart.
var (
	errNoModule = errors.New("this kernel has no NBD driver loaded: run 'modprobe nbd', or use --export socket")
	// ErrOldKernel is a driver without backend identifiers. Its devices could not be found again
	// after a restart, nor told from a stranger's.
	ErrOldKernel = errors.New("this kernel's NBD driver keeps no backend identifier: use Linux 5.14 or later, or --export socket")
	// ErrServed is a device whose socket is alive.
	ErrServed = errors.New("another process is serving the device")
	// ErrGone is a device that has been disconnected.
	ErrGone = errors.New("the device is not connected")
	// ErrTaken is an index that another device has, or that something holds open.
	ErrTaken = errors.New("the device is in use")
)

// A Device is one of the kernel's. Its methods block, and must not run on the loop that serves it.
type Device struct {
	Index int
	// Backend is set when the device is connected. The kernel refuses any change that does not
	// repeat it, so a device cannot be given the wrong disk.
	Backend string
	// Sysfs is where sysfs is mounted.
	Sysfs string
}

func (d Device) attribute(name string) (string, error) {
	return sysfs.Read(filepath.Join(d.Sysfs, "block", d.Name(), name))
}

// Check gives ErrGone if the device has been disconnected. Its index may then be a stranger's, and the
// kernel checks the identifier neither in a disconnect nor if the stranger has none.
func (d Device) Check() error {
	backend, err := d.attribute("backend")
	if err == nil && backend != d.Backend {
		return ErrGone
	}
	return err
}

// Taken reports whether the index is connected, to whatever.
func (d Device) Taken() (bool, error) {
	pid, err := d.attribute("pid")
	return pid != "", err
}

// Name is the kernel's name, such as "nbd1000".
func (d Device) Name() string { return "nbd" + strconv.Itoa(d.Index) }

// Path is the device node.
func (d Device) Path() string { return "/dev/" + d.Name() }

// List gives the connected devices that have a backend identifier. With an error there may be more.
func List(root string) (all []Device, err error) {
	names, err := sysfs.List(filepath.Join(root, "block"))
	for _, name := range names {
		number, isNBD := strings.CutPrefix(name, "nbd")
		index, notNumber := strconv.Atoi(number)
		if !isNBD || notNumber != nil {
			continue
		}
		d := Device{Index: index, Sysfs: root}
		if d.Backend, err = d.attribute("backend"); err != nil {
			return all, err
		}
		if d.Backend != "" {
			all = append(all, d)
		}
	}
	return all, err
}

// Available reports why there can be no devices, or nil if the driver is there.
func Available() error {
	conn, _, err := dial()
	if err != nil {
		return err
	}
	return conn.Close()
}

// Connect sets the device up, and returns the socket to Serve it on. The kernel makes the index if need be.
func (d Device) Connect(e Export) (fd int, err error) {
	ours, theirs, err := socketPair()
	if err != nil {
		return -1, err
	}
	defer closeFD(theirs)
	err = call(commandConnect, func(a *netlink.AttributeEncoder) {
		a.Uint32(attrIndex, uint32(d.Index))
		a.Uint64(attrSizeBytes, uint64(e.SizeBytes))
		a.Uint64(attrBlockSizeBytes, uint64(e.BlockBytes))
		a.Uint64(attrServerFlags, uint64(e.flags()))
		// Left out, it would be inherited from the index's last user. It must never be sent again.
		a.Uint64(attrTimeout, 0)
		a.Uint64(attrDeadConnTimeout, waitForServerSeconds)
		a.String(attrBackend, d.Backend)
		putSocket(a, theirs)
	})
	if err == nil {
		err = d.Check()
	}
	switch {
	case err == nil:
		return ours, nil
	case errors.Is(err, ErrGone): // An old kernel ignores the attribute. Its version would not tell of a backport.
		err = errors.Join(ErrOldKernel, d.disconnect())
	case errors.Is(err, unix.EBUSY):
		err = ErrTaken
	}
	closeFD(ours)
	return -1, fmt.Errorf("create %s: %w", d.Path(), err)
}

// Reconnect gives a device whose socket has died a new one. The kernel resends each unanswered
// request when its timer next fires.
func (d Device) Reconnect() (fd int, err error) {
	ours, theirs, err := socketPair()
	if err != nil {
		return -1, err
	}
	err = d.reconfigure(func(a *netlink.AttributeEncoder) { putSocket(a, theirs) })
	closeFD(theirs)
	// The kernel reports success for a socket that it has no use for, and drops it.
	poll := []unix.PollFd{{Fd: int32(ours)}}
	if n, _ := unix.Poll(poll, 0); err == nil && n > 0 {
		err = ErrServed
	}
	if err != nil {
		closeFD(ours)
		return -1, fmt.Errorf("reconnect %s: %w", d.Path(), err)
	}
	return ours, nil
}

// ReconnectWithin is Reconnect, but gives the kernel time to notice that the last server has gone.
func (d Device) ReconnectWithin(limit time.Duration) (fd int, err error) {
	retry := backoff.Schedule{First: 2 * time.Millisecond, Limit: 50 * time.Millisecond}
	for failures, began := 1, time.Now(); ; failures++ {
		if fd, err = d.Reconnect(); !errors.Is(err, ErrServed) || time.Since(began) >= limit {
			return fd, err
		}
		time.Sleep(retry.After(failures))
	}
}

// Park makes the requests of a dead socket wait in silence for Reconnect. Otherwise the kernel logs
// each of them every time its timer fires.
func (d Device) Park() error {
	ours, theirs, err := socketPair()
	if err != nil {
		return err
	}
	defer closeFD(theirs)
	closeFD(ours) // First, so that no request can be sent on it.
	return d.reconfigure(func(a *netlink.AttributeEncoder) { putSocket(a, theirs) })
}

// Resize waits for all the device's requests, while it holds the lock that every other call here needs.
// So they must be answered on the socket that the device has now, whoever is killed meanwhile.
func (d Device) Resize(sizeBytes int64) error {
	return d.reconfigure(func(a *netlink.AttributeEncoder) { a.Uint64(attrSizeBytes, uint64(sizeBytes)) })
}

// Disconnect fails every request, with no flush and no regard for mounts.
func (d Device) Disconnect() error {
	if err := d.Check(); errors.Is(err, ErrGone) {
		return nil
	} else if err != nil {
		return err
	}
	return d.disconnect()
}

func (d Device) disconnect() error {
	return call(commandDisconnect, func(a *netlink.AttributeEncoder) { a.Uint32(attrIndex, uint32(d.Index)) })
}

func (d Device) reconfigure(change func(*netlink.AttributeEncoder)) error {
	if err := d.Check(); err != nil {
		return err
	}
	err := call(commandReconfigure, func(a *netlink.AttributeEncoder) {
		a.Uint32(attrIndex, uint32(d.Index))
		a.String(attrBackend, d.Backend)
		change(a)
	})
	if errors.Is(err, unix.EINVAL) {
		return ErrGone
	}
	return err
}

func putSocket(a *netlink.AttributeEncoder, fd int) {
	a.Nested(attrSockets, func(a *netlink.AttributeEncoder) error {
		a.Nested(attrSocketItem, func(a *netlink.AttributeEncoder) error {
			a.Uint32(attrSocketFD, uint32(fd))
			return nil
		})
		return nil
	})
}

func dial() (*genetlink.Conn, genetlink.Family, error) {
	conn, err := genetlink.Dial(nil)
	if err != nil {
		return nil, genetlink.Family{}, fmt.Errorf("open generic netlink: %w", err)
	}
	family, err := conn.GetFamily("nbd")
	if err == nil {
		return conn, family, nil
	}
	if _ = conn.Close(); errors.Is(err, os.ErrNotExist) {
		return nil, family, errNoModule
	}
	return nil, family, fmt.Errorf("look up the NBD driver: %w", err)
}

// caller makes one call at a time, as the kernel does, where each that waited would take a thread. It keeps
// its netlink socket through a burst, since making one costs more than most commands.
var caller struct {
	sync.Mutex
	conn   *genetlink.Conn
	family genetlink.Family
}

// keepNetlink is short, since the family's number changes if the module is loaded again.
const keepNetlink = 500 * time.Millisecond

func call(command uint8, attributes func(*netlink.AttributeEncoder)) (err error) {
	caller.Lock()
	defer caller.Unlock()
	if caller.conn == nil {
		if caller.conn, caller.family, err = dial(); err != nil {
			return err
		}
		time.AfterFunc(keepNetlink, func() {
			caller.Lock()
			defer caller.Unlock()
			_ = caller.conn.Close()
			caller.conn = nil
		})
	}
	conn, family := caller.conn, caller.family
	encoder := netlink.NewAttributeEncoder()
	attributes(encoder)
	data, err := encoder.Encode()
	if err != nil {
		return err
	}
	flags := netlink.Request
	if command != commandConnect { // Which has a reply of its own.
		flags |= netlink.Acknowledge
	}
	_, err = conn.Execute(genetlink.Message{Header: genetlink.Header{Command: command, Version: family.Version}, Data: data}, family.ID, flags)
	if errors.Is(err, os.ErrPermission) {
		return fmt.Errorf("%w: NBD devices need root (CAP_SYS_ADMIN); --export socket does not", os.ErrPermission)
	}
	return err
}

func socketPair() (ours, theirs int, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return -1, -1, fmt.Errorf("create a socket pair: %w", err)
	}
	Enlarge(fds[0])
	_ = unix.SetsockoptInt(fds[0], unix.SOL_SOCKET, unix.SO_PEEK_OFF, 0) // Without it, Serve does not peek.
	setSendBuffer(fds[1], queueBufferBytes)
	return fds[0], fds[1], nil
}

// Enlarge lets a socket hold several large requests or replies, as far as privilege allows.
func Enlarge(fd int) { setSendBuffer(fd, socketBufferBytes) }

func setSendBuffer(fd, bytes int) {
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, bytes) != nil {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, bytes)
	}
}

func closeFD(fd int) { _ = unix.Close(fd) }
