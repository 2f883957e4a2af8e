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

	"github.com/mdlayher/genetlink"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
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
)

// Failures that callers tell apart.
var (
	ErrNoModule = errors.New("this kernel has no NBD driver loaded: run 'modprobe nbd', or use --export socket")
	// ErrServed is a device whose socket is alive.
	ErrServed = errors.New("another process is serving the device")
	// ErrGone is a device that has been disconnected.
	ErrGone = errors.New("the device is not connected")
)

// A Device is one of the kernel's. Its methods block, and must not run on the loop that serves it.
type Device struct {
	Index int
	// Backend is set when the device is connected. The kernel refuses any change that does not
	// repeat it, so a device cannot be given the wrong disk.
	Backend string
}

// Name is the kernel's name, such as "nbd0".
func (d Device) Name() string { return "nbd" + strconv.Itoa(d.Index) }

// Path is the device node.
func (d Device) Path() string { return "/dev/" + d.Name() }

// Devices lists the connected devices that have a backend identifier.
func Devices(sysfs string) []Device {
	var all []Device
	entries, _ := os.ReadDir(filepath.Join(sysfs, "block")) // With no folder there are none.
	for _, e := range entries {
		number, isNBD := strings.CutPrefix(e.Name(), "nbd")
		if index, err := strconv.Atoi(number); isNBD && err == nil {
			if backend, err := os.ReadFile(filepath.Join(sysfs, "block", e.Name(), "backend")); err == nil {
				all = append(all, Device{index, strings.TrimSpace(string(backend))})
			}
		}
	}
	return all
}

// Available reports why this process cannot make devices, or nil if it can.
func Available() error {
	// A change that names no device does nothing, but is checked for privilege first.
	if _, err := call(commandReconfigure, func(*netlink.AttributeEncoder) {}); !errors.Is(err, unix.EINVAL) {
		return err
	}
	return nil
}

// Connect sets up a free device, with e.Name as its backend identifier, and returns the socket to
// Serve it on.
func Connect(e Export) (d Device, fd int, err error) {
	ours, theirs, err := socketPair()
	if err != nil {
		return d, -1, err
	}
	defer closeFD(theirs)
	reply, err := call(commandConnect, func(a *netlink.AttributeEncoder) {
		a.Uint64(attrSizeBytes, uint64(e.SizeBytes))
		a.Uint64(attrBlockSizeBytes, uint64(e.BlockBytes))
		a.Uint64(attrServerFlags, uint64(e.flags()))
		// Left out, it would be inherited from the index's last user. It must never be sent again.
		a.Uint64(attrTimeout, 0)
		a.Uint64(attrDeadConnTimeout, waitForServerSeconds)
		a.String(attrBackend, e.Name)
		putSocket(a, theirs)
	})
	if err == nil {
		d = Device{Backend: e.Name}
		d.Index, err = indexIn(reply)
	}
	if err != nil {
		closeFD(ours)
		return d, -1, fmt.Errorf("create an NBD device: %w", err)
	}
	return d, ours, nil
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

// Resize must be called only while requests are answered promptly. Linux 6.12 waits for all of them
// while holding the lock that Reconnect needs, so if they are stranded it waits for ever.
func (d Device) Resize(sizeBytes int64) error {
	return d.reconfigure(func(a *netlink.AttributeEncoder) { a.Uint64(attrSizeBytes, uint64(sizeBytes)) })
}

// Disconnect fails every request, with no flush and no regard for mounts.
func (d Device) Disconnect() error {
	_, err := call(commandDisconnect, func(a *netlink.AttributeEncoder) { a.Uint32(attrIndex, uint32(d.Index)) })
	return err
}

func (d Device) reconfigure(change func(*netlink.AttributeEncoder)) error {
	_, err := call(commandReconfigure, func(a *netlink.AttributeEncoder) {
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

func indexIn(reply []genetlink.Message) (int, error) {
	for _, m := range reply {
		a, err := netlink.NewAttributeDecoder(m.Data)
		if err != nil {
			return 0, err
		}
		for a.Next() {
			if a.Type() == attrIndex {
				return int(a.Uint32()), a.Err()
			}
		}
	}
	return 0, errors.New("the kernel did not say which device it chose")
}

// call uses a netlink socket of its own, so that one slow command holds up no other of ours.
func call(command uint8, attributes func(*netlink.AttributeEncoder)) ([]genetlink.Message, error) {
	conn, err := genetlink.Dial(nil)
	if err != nil {
		return nil, fmt.Errorf("open generic netlink: %w", err)
	}
	defer func() { _ = conn.Close() }()
	family, err := conn.GetFamily("nbd")
	if errors.Is(err, os.ErrNotExist) {
		return nil, ErrNoModule
	} else if err != nil {
		return nil, fmt.Errorf("look up the NBD driver: %w", err)
	}
	encoder := netlink.NewAttributeEncoder()
	attributes(encoder)
	data, err := encoder.Encode()
	if err != nil {
		return nil, err
	}
	flags := netlink.Request
	if command != commandConnect { // Which has a reply of its own.
		flags |= netlink.Acknowledge
	}
	reply, err := conn.Execute(genetlink.Message{Header: genetlink.Header{Command: command, Version: family.Version}, Data: data}, family.ID, flags)
	if errors.Is(err, os.ErrPermission) {
		return nil, fmt.Errorf("%w: NBD devices need root (CAP_SYS_ADMIN); --export socket does not", os.ErrPermission)
	}
	return reply, err
}

func socketPair() (ours, theirs int, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return -1, -1, fmt.Errorf("create a socket pair: %w", err)
	}
	Enlarge(fds[0])
	Enlarge(fds[1])
	return fds[0], fds[1], nil
}

// Enlarge lets a socket hold several large requests or replies, as far as privilege allows.
func Enlarge(fd int) {
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, socketBufferBytes) != nil {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, socketBufferBytes)
	}
}

func closeFD(fd int) { _ = unix.Close(fd) }
