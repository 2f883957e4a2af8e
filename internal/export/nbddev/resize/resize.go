// Package resize grows an NBD device in a way that survives the daemon's death.
//
// Linux 6.12 resizes a device by waiting for all its requests, and meanwhile holds the lock of generic
// netlink. If nobody answers them, no device of the host can be given a new socket until a reboot. So a
// helper process makes the call (helper.go). For that moment it holds the kernel's socket, and passes
// the requests on to whichever daemon is running (relay.go). A file lock keeps the daemon from making a
// call meanwhile, since a process that waits for the kernel's lock cannot be killed (lock.go).
//
// This file is the daemon's side.
package resize

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"srpd/nbd"
)

// abandonTimeout covers requests of an earlier socket, which reach the helper when their timers fire.
const abandonTimeout = 5 * time.Second

// A Dir is the folder where daemons and helpers find each other. It must outlive a daemon.
type Dir string

// A job is what a helper is asked to do.
type job struct {
	Dir       Dir
	Device    nbd.Device
	SizeBytes int64
}

// A report comes once when the helper is ready, and once when the kernel has answered.
type report struct{ Error string }

// Start returns when a helper is ready. The caller then ends the device's socket, and serves the one
// from Dial until the helper closes it. wait gives the outcome, and must be called.
func (d Dir) Start(ctx context.Context, device nbd.Device, sizeBytes int64) (wait func() error, err error) {
	// This name holds even when an upgrade has replaced the file.
	cmd := exec.Command("/proc/self/exe", Command)
	cmd.Args[0] = "srpd-resize"
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true} // Out of reach of signals to the daemon's group.
	stdin, inErr := cmd.StdinPipe()
	stdout, outErr := cmd.StdoutPipe()
	if err = errors.Join(inErr, outErr); err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return nil, fmt.Errorf("start a helper process: %w", err)
	}
	reports := json.NewDecoder(stdout)
	next := func() error {
		var r report
		if reports.Decode(&r) != nil {
			return errors.New("the helper process ended early")
		} else if r.Error != "" {
			return errors.New(r.Error)
		}
		return nil
	}
	reap := func() {
		_ = stdin.Close()
		go func() { _ = cmd.Wait() }()
	}
	defer context.AfterFunc(ctx, func() { _ = stdin.Close() })()
	if err = json.NewEncoder(stdin).Encode(job{d, device, sizeBytes}); err == nil {
		err = next()
	}
	if err != nil {
		reap()
		return nil, err
	}
	return func() error { defer reap(); return next() }, nil
}

// Dial returns the socket on which a device's helper sends its requests, if it has one.
func (d Dir) Dial(device nbd.Device) (fd int, ok bool) {
	if unix.Access(filepath.Join(string(d), socketName(device)), unix.F_OK) != nil {
		return -1, false
	}
	err := d.withAddress(device, func(address string) (err error) {
		if fd, err = unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0); err != nil {
			return err
		}
		if err = unix.Connect(fd, &unix.SockaddrUnix{Name: address}); err != nil {
			_ = unix.Close(fd)
		}
		return err
	})
	if err != nil {
		return -1, false
	}
	nbd.Enlarge(fd)
	return fd, true
}

// Abandon has a device's helper, if it has one, fail the requests that its resize waits for.
func (d Dir) Abandon(device nbd.Device) {
	fd, ok := d.Dial(device)
	if !ok {
		return
	}
	defer func() { _ = unix.Close(fd) }()
	helper, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	// The ID is 0 for a process in another namespace.
	if err == nil && helper.Pid > 0 && unix.Kill(int(helper.Pid), abandonSignal) == nil {
		// It may hang this socket up before it is done, so only the lock tells.
		for end := time.Now().Add(abandonTimeout); d.Netlink(func() error { return nil }) != nil && time.Now().Before(end); {
			time.Sleep(lockPoll)
		}
	}
}

// socketName includes the disk's identity, so that requests never reach another disk.
func socketName(device nbd.Device) string {
	sum := sha256.Sum256([]byte(device.Backend))
	return fmt.Sprintf("%s-%x.sock", device.Name(), sum[:16])
}

// withAddress goes through a descriptor, since the folder's path may be too long for an address.
func (d Dir) withAddress(device nbd.Device, use func(address string) error) error {
	dir, err := unix.Open(string(d), unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(dir) }()
	return use(fmt.Sprintf("/proc/self/fd/%d/%s", dir, socketName(device)))
}
