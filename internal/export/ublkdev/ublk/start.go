package ublk

import (
	"errors"
	"fmt"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"srpd/internal/sysfs"
)

func (i Index) open() (fd int, err error) {
	return sysfs.Open(fmt.Sprint("/sys/", charClass, "/ublkc", uint32(i)), sysfs.Character, unix.O_RDWR)
}

// Hold keeps every server away from a device, until release is called.
func (i Index) Hold() (release func(), err error) {
	fd, err := i.open()
	return func() { _ = unix.Close(fd) }, err
}

// IsHeld reports whether an error means that the kernel has not seen a device's last server go.
func IsHeld(err error) bool { return errors.Is(err, unix.EBUSY) }

// StartUnserved makes the block device of one that has been added, and leaves it to be recovered. Its
// server for that moment is a thread that answers nothing. The thread lacks CAP_SYS_ADMIN, or the kernel
// would wait for the partition table, under a lock that recovery needs.
//
// A kill in the middle can leave a device that must get no I/O. So it counts as Started only after that
// recovery: udev keeps off it until then, and the next daemon deletes it.
func (c *Control) StartUnserved(index Index, label Label) error {
	fd, err := index.open()
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(fd) }()
	if info, err := c.Info(index); err != nil || info.Label != label || !info.Stopped() {
		return errors.Join(errors.New("the device is no longer the one that was added"), err)
	}
	ring, err := newUring[ioEntry](Depth, 0)
	if err != nil {
		return err
	}
	defer ring.close()
	fetched, started := make(chan error), make(chan struct{})
	awaitEnd := onThreadThatEnds(func() {
		err := dropSysAdmin()
		if err == nil {
			fetchAll(ring, fd, 0)
			if refusal, ok := ring.take(); ok {
				err = unix.Errno(-refusal.result)
			}
		}
		fetched <- err
		<-started
	})
	defer awaitEnd() // The kernel warns of a recovery while the last server lives.
	defer close(started)
	if err := <-fetched; err != nil {
		return err
	}
	return c.do(commandStart, controlEntry{index: index, data: noServer})
}

// dropSysAdmin acts on the calling thread alone.
func dropSysAdmin() error {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var caps [2]unix.CapUserData
	if err := unix.Capget(&header, &caps[0]); err != nil {
		return err
	}
	caps[0].Effective &^= 1 << unix.CAP_SYS_ADMIN
	return unix.Capset(&header, &caps[0])
}

func onThreadThatEnds(f func()) (awaitEnd func()) {
	begun := make(chan func())
	go func() {
		runtime.LockOSThread()
		thread := unix.Gettid()
		if thread == unix.Getpid() { // Go never ends the main thread.
			defer runtime.UnlockOSThread()
			begun <- onThreadThatEnds(f)
			return
		}
		begun <- func() {
			for unix.Tgkill(unix.Getpid(), thread, 0) == nil {
				time.Sleep(time.Millisecond)
			}
		}
		f()
	}()
	return <-begun
}
