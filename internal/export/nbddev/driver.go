// Package nbddev exports a disk as /dev/nbdX.
//
// The driver makes or takes over a kernel device (driver.go), whose socket the loop then serves
// (device.go). A supervisor goroutine makes the blocking calls that keep it alive (supervisor.go), as
// a pure function decides (action.go).
package nbddev

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"srpd/initiator"
	"srpd/internal/engine"
	"srpd/internal/export"
	"srpd/internal/export/blockdev"
	"srpd/internal/export/nbdbackend"
	"srpd/internal/export/nbddev/resize"
	"srpd/nbd"
)

const (
	// reconnectGap is the time that the kernel is given to notice a dead socket.
	reconnectGap = 50 * time.Millisecond
	// firstIndex is far from the devices that scripts name. "qemu-nbd -d" disconnects whatever is there.
	firstIndex = 1000

	// ResizeJob is the agent's, with a resize.Job as its request.
	ResizeJob blockdev.DriverJob = "resize an NBD device"
)

// A Driver implements export.Driver.
type Driver struct {
	*blockdev.Host
	// Resizes is where resizes meet the daemon. Every netlink call goes through it.
	Resizes resize.Dir
	// Root says that the devices are the root instance's. That has no record of the last boot, so it fences a new one.
	Root bool

	resizing sync.Mutex // Held while the agent has a resize to make.

	creating sync.Mutex
	passed   int // So many indexes from firstIndex were taken, and none has been given up since.
}

// Available implements export.Driver.
func (dr *Driver) Available() error { return dr.Resizes.Netlink(nbd.Available) }

// Orphans implements export.Driver.
func (dr *Driver) Orphans(known []initiator.DiskID) map[initiator.DiskID][]export.Orphan {
	found := map[initiator.DiskID][]export.Orphan{}
	devices, err := nbd.List(dr.Sysfs)
	for _, kernel := range devices {
		if name, ok := strings.CutPrefix(kernel.Backend, dr.prefix()); ok {
			id := initiator.DiskID(name)
			sizeBytes, _ := block(kernel).SizeBytes() // A takeover reads it again.
			found[id] = append(found[id], export.Orphan{Index: kernel.Index, Path: kernel.Path(), SizeBytes: sizeBytes})
		}
	}
	export.AddUnsure(found, known, err)
	return found
}

// Attach implements export.Driver.
func (dr *Driver) Attach(disk *engine.Disk, r export.Request) (export.Export, error) {
	var info initiator.Info
	disk.Loop().Call(func() {
		info = disk.Info()
		if dr.Root && len(r.Orphans) == 0 { // Before there is a device, which a successor would take for fenced.
			disk.Fence()
		}
	})
	var orphans []nbd.Device
	for _, o := range r.Orphans {
		if o.Err != nil {
			return nil, o.Err
		}
		orphans = append(orphans, nbd.Device{Index: o.Index, Backend: dr.backendID(info), Sysfs: dr.Sysfs})
	}
	life, halt := context.WithCancel(context.Background())
	var l connection
	keeper, err := dr.Keep(life, info, r, func() (_ blockdev.Opened, err error) {
		l, err = dr.open(info, orphans)
		return blockdev.Opened{Device: block(l.kernel), Fresh: l.fresh}, err
	})
	if err != nil {
		halt()
		return nil, err
	}
	d := &device{
		Keeper: keeper, driver: dr, loop: disk.Loop(), disk: disk, log: dr.Log.With(zap.String("device", l.kernel.Path())),
		halt: halt, seen: diskView{info: info},
	}
	d.kernel.Store(&l.kernel)
	d.supervisor = newSupervisor(d, l)
	d.loop.Call(func() {
		disk.Bind(d)
		if r.FenceOnTakeover && !l.fresh {
			disk.Fence()
		}
	})
	d.serve(l)
	go d.supervisor.run(life)
	return d, nil
}

// A connection is a kernel device with a new socket.
type connection struct {
	kernel    nbd.Device
	fd        int
	sizeBytes int64
	fresh     bool          // The device is new too.
	relay     *resize.Relay // The socket is this one's, if the device is being resized.
}

// open reconnects the first of the known devices that is still there, or else makes one.
func (dr *Driver) open(info initiator.Info, known []nbd.Device) (l connection, err error) {
	for _, kernel := range known {
		if l, err = dr.reconnect(kernel, info); !errors.Is(err, nbd.ErrGone) {
			return l, err
		}
		dr.markDead(kernel)
	}
	return dr.create(info)
}

// create takes the lowest index that is free.
func (dr *Driver) create(info initiator.Info) (connection, error) {
	dr.creating.Lock()
	defer dr.creating.Unlock()
	for ; ; dr.passed++ {
		l := connection{kernel: nbd.Device{Index: firstIndex + dr.passed, Backend: dr.backendID(info), Sysfs: dr.Sysfs}, sizeBytes: info.SizeBytes, fresh: true}
		err := dr.Resizes.Netlink(func() (err error) {
			l.fd, err = dr.connect(l.kernel, info)
			return err
		})
		if !errors.Is(err, nbd.ErrTaken) {
			return l, err
		}
	}
}

func (dr *Driver) connect(kernel nbd.Device, info initiator.Info) (fd int, err error) {
	if taken, err := kernel.Taken(); taken || err != nil {
		return -1, cmp.Or(err, nbd.ErrTaken)
	}
	if err := dr.Names.SetNote(kernel.Name(), blockdev.Note{BlockBytes: info.BlockBytes}); err != nil {
		dr.Names.DropNote(kernel.Name()) // It would be of the index's last device.
	}
	described := nbdbackend.Describe(kernel.Backend, info)
	described.ReadOnly = false // That flag could never be cleared again, so the keeper sets the device's own.
	return kernel.Connect(described)
}

func (dr *Driver) reconnect(kernel nbd.Device, info initiator.Info) (l connection, err error) {
	l = connection{kernel: kernel}
	if err := kernel.Check(); err != nil {
		return l, err
	}
	note, err := dr.Names.Note(kernel.Name())
	if err != nil {
		return l, err
	}
	if l.sizeBytes, err = block(kernel).SizeBytes(); err != nil {
		return l, err
	}
	if err := blockdev.CheckFit(kernel.Path(), l.sizeBytes, note.BlockBytes, info); err != nil {
		return l, err
	}
	if l.relay, err = dr.Resizes.Resume(kernel); err != nil {
		return l, err
	} else if l.relay != nil {
		l.fd = l.relay.Socket
		return l, nil
	}
	err = dr.Resizes.Netlink(func() (err error) {
		if l.sizeBytes, err = block(kernel).SizeBytes(); err == nil { // A resize may just have ended.
			l.fd, err = kernel.ReconnectWithin(time.Second)
		}
		return err
	})
	return l, err
}

// mayResize says why a resize would not be safe, or is nil. One stops the root's device from getting a socket
// until it ends, so it must not be made by a program that is read from there.
func (dr *Driver) mayResize() error {
	devices, err := nbd.List(dr.Sysfs)
	if !dr.Root && slices.ContainsFunc(devices, func(d nbd.Device) bool { return strings.HasPrefix(d.Backend, export.RootPrefix) }) {
		return errors.New("that could deadlock with the root filesystem, which is on srpd too")
	}
	return cmp.Or(err, resize.Possible())
}

// disconnect fails every request of a device, for good.
func (dr *Driver) disconnect(kernel nbd.Device) error {
	if err := dr.Resizes.Abandon(kernel, kernel.Disconnect); err != nil {
		return fmt.Errorf("disconnect %s: %w", kernel.Path(), err)
	}
	dr.markDead(kernel)
	return nil
}

// markDead follows a disconnect. If the device is still open, udev must give the disk's links to its successor.
func (dr *Driver) markDead(kernel nbd.Device) {
	dr.creating.Lock()
	defer dr.creating.Unlock()
	dr.passed = 0
	if errors.Is(kernel.Check(), nbd.ErrGone) {
		return
	}
	err := dr.Names.SetNote(kernel.Name(), blockdev.Note{Dead: true})
	if err == nil {
		err = block(kernel).Announce()
	}
	if err != nil {
		dr.Log.Warn("a dead device may keep its disk's links", zap.String("device", kernel.Path()), zap.Error(err))
	}
}

// Release disconnects a device of srpd's that has no daemon, and so fails the I/O that waits for one.
func (dr *Driver) Release(name string) error {
	devices, err := nbd.List(dr.Sysfs)
	i := slices.IndexFunc(devices, func(d nbd.Device) bool { return d.Name() == name && strings.HasPrefix(d.Backend, export.NamePrefix) })
	if i < 0 {
		return cmp.Or(err, fmt.Errorf("%.40q is not a whole device of srpd's", name))
	}
	kernel := devices[i]
	err = dr.Resizes.Abandon(kernel, func() error {
		fd, err := kernel.ReconnectWithin(time.Second) // It is refused if the device is served.
		if err != nil {
			return err
		}
		defer func() { _ = unix.Close(fd) }()
		return kernel.Disconnect()
	})
	if err != nil {
		return err
	}
	dr.markDead(kernel)
	if readOnly, err := block(kernel).ReadOnly(); !readOnly {
		return err
	}
	return block(kernel).SetReadOnly(false) // The flag would stay for the next user of the index.
}

func (dr *Driver) prefix() string {
	if dr.Root {
		return export.RootPrefix
	}
	return export.NamePrefix
}

func (dr *Driver) backendID(info initiator.Info) string { return dr.prefix() + string(info.ID) }

func block(kernel nbd.Device) blockdev.Device {
	return blockdev.Device{Name: kernel.Name(), Sysfs: kernel.Sysfs, Mark: blockdev.Attribute{File: "backend", Value: kernel.Backend}}
}
