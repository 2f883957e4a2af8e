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
	"time"

	"go.uber.org/zap"

	"srpd/initiator"
	"srpd/internal/engine"
	"srpd/internal/export"
	"srpd/internal/export/blockdev"
	"srpd/internal/export/nbdbackend"
	"srpd/nbd"
)

// reconnectGap is the time that the kernel is given to notice a dead socket.
const reconnectGap = 50 * time.Millisecond

var tuning = []blockdev.Attribute{
	{File: "queue/scheduler", Value: "none"},
	{File: "queue/max_sectors_kb", Value: "1024"}, // A request then always fits the disk's reserve.
	{File: "queue/io_timeout", Value: "1000"},     // How soon a request is resent to a new daemon. It fails nothing.
}

// A Driver implements export.Driver.
type Driver struct {
	Sysfs string
	Log   *zap.Logger

	agent blockdev.Agent
}

// Available implements export.Driver.
func (*Driver) Available() error { return nbd.Available() }

// Orphans implements export.Driver.
func (dr *Driver) Orphans() map[initiator.DiskID][]export.Orphan {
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
	l, err := dr.open(info, orphans)
	if err != nil {
		return nil, err
	}
	d := &device{
		driver: dr, loop: disk.Loop(), disk: disk, log: dr.Log.With(zap.String("device", l.kernel.Path())),
		prepared: make(chan struct{}),
	}
	d.kernel.Store(&l.kernel)
	d.supervisor = newSupervisor(d, kernelState{sizeBytes: l.sizeBytes, readOnly: info.ReadOnly})
	d.loop.Call(func() {
		disk.Bind(d)
		if r.FenceOnTakeover && !l.fresh {
			disk.Fence()
		}
	})
	d.serve(l.fd)
	go func() {
		d.prepareErr = d.prepare(l.fresh, info.ReadOnly)
		close(d.prepared)
	}()
	go d.supervisor.run()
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
		l = link{kernel: kernel, sizeBytes: block(kernel).SizeBytes()}
		blockBytes := kernel.Attribute("queue/logical_block_size")
		if l.sizeBytes > info.SizeBytes || l.sizeBytes > 0 && blockBytes != strconv.Itoa(info.BlockBytes) {
			return link{}, fmt.Errorf("%s has %d bytes in blocks of %s, but its LUN now has %d in blocks of %d",
				kernel.Path(), l.sizeBytes, blockBytes, info.SizeBytes, info.BlockBytes)
		}
		// The kernel may take a moment to notice that the last server has died.
		for range time.Second / reconnectGap {
			if l.fd, err = kernel.Reconnect(); !errors.Is(err, nbd.ErrServed) {
				break
			}
			time.Sleep(reconnectGap)
		}
		if !errors.Is(err, nbd.ErrGone) {
			return l, err
		}
	}
	described := nbdbackend.Describe(backendID(info), info)
	described.ReadOnly = false // That flag could never be cleared again, so prepare sets the device's own.
	l = link{sizeBytes: info.SizeBytes, fresh: true}
	l.kernel, l.fd, err = nbd.Connect(dr.Sysfs, described)
	return l, err
}

// setReadOnly gives up waiting soon, since opening the device may need the supervisor that calls it.
func (dr *Driver) setReadOnly(kernel nbd.Device, on bool) error {
	ctx, cancel := context.WithTimeout(context.Background(), parkAfter)
	defer cancel()
	return dr.agent.SetReadOnly(ctx, block(kernel), on)
}

func backendID(info initiator.Info) string { return export.NamePrefix + string(info.ID) }

func block(kernel nbd.Device) blockdev.Device {
	return blockdev.Device{Name: kernel.Name(), Sysfs: kernel.Sysfs, Mark: blockdev.Attribute{File: "backend", Value: kernel.Backend}}
}
