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
	ErrNoModule = errors.New("this kernel has no NBD driver loaded: run 'modprobe nbd', or use --export socket")
	// ErrOldKernel is a driver without backend identifiers. Its devices could not be found again
	// after a restart, nor told from a stranger's.
	ErrOldKernel = errors.New("this kernel's NBD driver keeps no backend identifier: use Linux 5.14 or later, or --export socket")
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
	// Sysfs is where sysfs is mounted.
	Sysfs string
}

// Attribute reads one of the device's sysfs files. One that is missing is empty.
func (d Device) Attribute(name string) string {
	return sysfs.Read(filepath.Join(d.Sysfs, "block", d.Name(), name))
}

// Gone reports whether the device has been disconnected. Its index may then be a stranger's, and the
// kernel checks the identifier neither in a disconnect nor if the stranger has none.
func (d Device) Gone() bool { return d.Attribute("backend") != d.Backend }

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
			d := Device{Index: index, Sysfs: sysfs}
			if d.Backend = d.Attribute("backend"); d.Backend != "" {
				all = append(all, d)
			}
		}
	}
	return all
}

// Available reports why there can be no devices, or nil if the driver is there.
func Available() error {
	conn, _, err := dial()
	if err != nil {
		return err
	}
	return conn.Close()
}

// Connect sets up a free device, with e.Name as its backend identifier, and returns the socket to
// Serve it on.
func Connect(sysfs string, e Export) (d Device, fd int, err error) {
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
		d = Device{Backend: e.Name, Sysfs: sysfs}
		d.Index, err = indexIn(reply)
	}
	// An old kernel ignores the attribute. Its version would not tell of a backport.
	if err == nil && d.Attribute("backend") == "" {
		err = errors.Join(ErrOldKernel, d.disconnect())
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

// ReconnectWithin is Reconnect, but gives the kernel time to notice that the last server has gone.
func (d Device) ReconnectWithin(limit time.Duration) (fd int, err error) {
	for waited, pause := time.Duration(0), 2*time.Millisecond; ; waited, pause = waited+pause, min(2*pause, 50*time.Millisecond) {
		if fd, err = d.Reconnect(); !errors.Is(err, ErrServed) || waited >= limit {
			return fd, err
		}
		time.Sleep(pause)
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

// Resize must be called only by a process that will answer the device's requests until it returns.
// Linux 6.12 waits for all of them while holding the lock that every other call here needs, so if they
// are stranded it waits for ever.
func (d Device) Resize(sizeBytes int64) error {
	return d.reconfigure(func(a *netlink.AttributeEncoder) { a.Uint64(attrSizeBytes, uint64(sizeBytes)) })
}

// Disconnect fails every request, with no flush and no regard for mounts.
func (d Device) Disconnect() error {
	if d.Gone() {
		return nil
	}
	return d.disconnect()
}

func (d Device) disconnect() error {
	_, err := call(commandDisconnect, func(a *netlink.AttributeEncoder) { a.Uint32(attrIndex, uint32(d.Index)) })
	return err
}

func (d Device) reconfigure(change func(*netlink.AttributeEncoder)) error {
	if d.Gone() {
		return ErrGone
	}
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
		return nil, family, ErrNoModule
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

func call(command uint8, attributes func(*netlink.AttributeEncoder)) (_ []genetlink.Message, err error) {
	caller.Lock()
	defer caller.Unlock()
	if caller.conn == nil {
		if caller.conn, caller.family, err = dial(); err != nil {
			return nil, err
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
