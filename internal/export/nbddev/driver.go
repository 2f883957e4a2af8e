// Package nbddev exports a disk as /dev/nbdX.
//
// The driver makes or takes over a kernel device (driver.go), whose socket the loop then serves
// (device.go). A supervisor goroutine makes the blocking calls that keep it alive (supervisor.go), as
// a pure function decides (action.go).
package nbddev

import (
	"context"
	"errors"
	"fmt"
	"strconv"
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

// reconnectGap is the time that the kernel is given to notice a dead socket.
const reconnectGap = 50 * time.Millisecond

// A Driver implements export.Driver.
type Driver struct {
	*blockdev.Host
	// Resizes is where resizes meet the daemon. Every netlink call goes through it.
	Resizes resize.Dir

	resizing sync.Mutex // Held while a helper of ours has a resize to make.
}

// Available implements export.Driver.
func (dr *Driver) Available() error { return dr.Resizes.Netlink(nbd.Available) }

// Orphans implements export.Driver.
func (dr *Driver) Orphans([]initiator.DiskID) map[initiator.DiskID][]export.Orphan {
	found := map[initiator.DiskID][]export.Orphan{}
	for _, kernel := range nbd.Devices(dr.Sysfs) {
		if name, ok := strings.CutPrefix(kernel.Backend, export.NamePrefix); ok {
			id := initiator.DiskID(name)
			found[id] = append(found[id], export.Orphan{Index: kernel.Index, Path: kernel.Path(), SizeBytes: block(kernel).SizeBytes()})
		}
	}
	return found
}

// Attach implements export.Driver.
func (dr *Driver) Attach(disk *engine.Disk, r export.Request) (export.Export, error) {
	var info initiator.Info
	disk.Loop().Call(func() { info = disk.Info() })
	var orphans []nbd.Device
	for _, o := range r.Orphans {
		orphans = append(orphans, nbd.Device{Index: o.Index, Backend: backendID(info), Sysfs: dr.Sysfs})
	}
	life, halt := context.WithCancel(context.Background())
	var l link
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
	d.supervisor = newSupervisor(d, kernelState{sizeBytes: l.sizeBytes})
	d.loop.Call(func() {
		disk.Bind(d)
		if r.FenceOnTakeover && !l.fresh {
			disk.Fence()
		}
	})
	d.serve(l.fd)
	go d.supervisor.run(life)
	return d, nil
}

// A link is a kernel device with a new socket.
type link struct {
	kernel    nbd.Device
	fd        int
	sizeBytes int64
	fresh     bool // The device is new too.
}

// open reconnects the first of the known devices that is still there, or else makes one.
func (dr *Driver) open(info initiator.Info, known []nbd.Device) (l link, err error) {
	for _, kernel := range known {
		if kernel.Gone() {
			continue
		}
		if l, err = dr.reconnect(kernel, info); !errors.Is(err, nbd.ErrGone) {
			return l, err
		}
	}
	described := nbdbackend.Describe(backendID(info), info)
	described.ReadOnly = false // That flag could never be cleared again, so the keeper sets the device's own.
	l = link{sizeBytes: info.SizeBytes, fresh: true}
	err = dr.Resizes.Netlink(func() (err error) {
		l.kernel, l.fd, err = nbd.Connect(dr.Sysfs, described)
		return err
	})
	return l, err
}

func (dr *Driver) reconnect(kernel nbd.Device, info initiator.Info) (l link, err error) {
	l = link{kernel: kernel}
	// A helper's device was checked by the daemon that started it, and newer kernels do not show a
	// queue's limits during a resize.
	var relayed bool
	if l.fd, relayed = dr.Resizes.Dial(kernel); relayed {
		l.sizeBytes = block(kernel).SizeBytes()
		return l, nil
	}
	err = dr.Resizes.Netlink(func() (err error) {
		l.sizeBytes = block(kernel).SizeBytes()
		blockBytes, _ := strconv.Atoi(kernel.Attribute("queue/logical_block_size"))
		if err := blockdev.CheckFit(kernel.Path(), l.sizeBytes, blockBytes, info); err != nil {
			return err
		}
		l.fd, err = kernel.ReconnectWithin(time.Second)
		return err
	})
	return l, err
}

// Release disconnects a device of srpd's that has no daemon, and so fails the I/O that waits for one.
func Release(sysfs, name string, resizes resize.Dir) error {
	for _, kernel := range nbd.Devices(sysfs) {
		if kernel.Name() != name || !strings.HasPrefix(kernel.Backend, export.NamePrefix) {
			continue
		}
		resizes.Abandon(kernel)
		err := resizes.Netlink(func() error {
			fd, err := kernel.ReconnectWithin(time.Second) // It is refused if the device is served.
			if err != nil {
				return err
			}
			defer func() { _ = unix.Close(fd) }()
			return kernel.Disconnect()
		})
		if err == nil && block(kernel).ReadOnly() {
			err = block(kernel).SetReadOnly(false) // The flag would stay for the next user of the index.
		}
		return err
	}
	return fmt.Errorf("%.40q is not a whole device of srpd's", name)
}

func backendID(info initiator.Info) string { return export.NamePrefix + string(info.ID) }

func block(kernel nbd.Device) blockdev.Device {
	return blockdev.Device{Name: kernel.Name(), Sysfs: kernel.Sysfs, Mark: blockdev.Attribute{File: "backend", Value: kernel.Backend}}
}
