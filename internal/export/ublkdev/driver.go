// Package ublkdev exports a disk as /dev/ublkbN.
//
// The driver makes or takes over a kernel device (driver.go), which it knows by a label (label.go).
// The loop serves its requests, and a goroutine resizes or replaces it (device.go). The daemon's agent
// starts and deletes it (job.go). The package ublk below speaks to the kernel.
package ublkdev

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"go.uber.org/zap"

	"srpd/initiator"
	"srpd/internal/engine"
	"srpd/internal/export"
	"srpd/internal/export/blockdev"
	"srpd/internal/export/ublkdev/ublk"
	"srpd/internal/wake"
)

const (
	// If the last daemon held every request, the kernel sees that it has gone only when one times out.
	releaseTimeout = 5 * time.Second
	releaseGap     = 10 * time.Millisecond
)

// A Driver implements export.Driver.
type Driver struct {
	host     *blockdev.Host
	server   ublk.Server
	controls *controlPool

	mu     sync.Mutex
	served map[ublk.Index]ublk.Info // So that a status need not ask the kernel about each.
}

// NewDriver touches nothing in the kernel.
func NewDriver(host *blockdev.Host) *Driver {
	return &Driver{host: host, controls: newControlPool(), served: map[ublk.Index]ublk.Info{}}
}

func withControl(use func(*ublk.Control) error) error {
	c, err := ublk.OpenControl()
	if err != nil {
		return err
	}
	defer c.Close()
	return use(c)
}

// Available implements export.Driver.
func (*Driver) Available() error { return withControl(func(*ublk.Control) error { return nil }) }

// devices describes those that any srpd has made. With an error there may be more.
func (dr *Driver) devices() (ours []ublk.Info, err error) {
	var others []ublk.Index
	indexes, err := ublk.Indexes(dr.host.Sysfs)
	if err != nil {
		return nil, err
	}
	dr.mu.Lock()
	for _, index := range indexes {
		if info, ok := dr.served[index]; ok {
			ours = append(ours, info)
		} else {
			others = append(others, index)
		}
	}
	dr.mu.Unlock()
	if len(others) > 0 {
		err = withControl(func(c *ublk.Control) error {
			for _, index := range others {
				info, err := c.Info(index)
				if err != nil && !ublk.IsGone(err) {
					return err
				}
				if err == nil && isOurs(info.Label) {
					ours = append(ours, info)
				}
			}
			return nil
		})
	}
	return ours, err
}

// Orphans implements export.Driver.
func (dr *Driver) Orphans(known []initiator.DiskID) map[initiator.DiskID][]export.Orphan {
	found, names := map[initiator.DiskID][]export.Orphan{}, labels{known: known, names: dr.host.Names}
	all, err := dr.devices()
	for _, info := range all {
		if info.Started() {
			id, _ := names.disk(info.Label) // Only one that is not known needs the folder.
			block := blockdev.Device{Name: info.Index.Name(), Sysfs: dr.host.Sysfs}
			sizeBytes, _ := block.SizeBytes() // A takeover reads it again.
			found[id] = append(found[id], export.Orphan{Index: int(info.Index), Path: block.Path(), SizeBytes: sizeBytes})
		}
	}
	export.AddUnsure(found, known, err)
	return found
}

// Attach implements export.Driver.
func (dr *Driver) Attach(disk *engine.Disk, r export.Request) (export.Export, error) {
	for _, o := range r.Orphans {
		if o.Err != nil {
			return nil, o.Err
		}
	}
	var info initiator.Info
	disk.Loop().Call(func() { info = disk.Info() })
	life, halt := context.WithCancel(context.Background())
	d := &device{driver: dr, disk: disk, loop: disk.Loop(), halt: halt, wake: wake.New(), done: make(chan struct{}), seen: info}
	var err error
	d.Keeper, err = dr.host.Keep(life, info, r, func() (blockdev.Opened, error) { return d.open(info, r) })
	if err != nil {
		halt()
		return nil, err
	}
	d.log = dr.host.Log.With(zap.String("device", d.Path()))
	d.loop.Call(func() { disk.Bind(d); d.Changed() })
	go d.supervise(life)
	return d, nil
}

// A served is a kernel device with its server.
type served struct {
	ublk.Info
	sizeBytes int64
}

type openQueue func(ublk.Info) error

// add makes a device that is not started.
func (dr *Driver) add(info initiator.Info) (added ublk.Info, err error) {
	label := labelOf(info.ID)
	left, err := dr.devices()
	if err != nil {
		return added, err
	}
	err = withControl(func(c *ublk.Control) (err error) {
		for _, old := range left {
			if old.Label != label {
				continue
			}
			// Its daemon was killed while it made or removed it, and that daemon's agent may yet finish.
			if err := deleteUnstarted(c, old); err != nil {
				return err
			}
		}
		added, err = c.Add(label, ublk.Shape(info))
		return err
	})
	return added, err
}

func deleteUnstarted(c *ublk.Control, device ublk.Info) error {
	return deleteUnserved(c, device.Index, func(now ublk.Info) bool { return now.Label == device.Label && !now.Started() })
}

// create makes a device, and has open serve it.
func (dr *Driver) create(info initiator.Info, open openQueue) (l served, err error) {
	added, err := dr.add(info)
	if err != nil {
		return l, err
	}
	if added.StartsItself() {
		l.sizeBytes = info.SizeBytes
		err = withControl(func(c *ublk.Control) (err error) {
			if err = open(added); err == nil {
				err = c.Start(added.Index)
			}
			if err == nil {
				l.Info, err = c.Info(added.Index)
			}
			return err
		})
	} else if err = dr.host.Delegate(ControlJob, Job{jobStart, added.Index, added.Label}); err == nil {
		l, err = dr.takeOver(added.Index, info, open)
	}
	if err != nil {
		return l, errors.Join(fmt.Errorf("start /dev/%s: %w", added.Index.Name(), err), dr.delete(added))
	}
	return l, nil
}

// delete is for a device whose queue fails its requests, or that has none.
func (dr *Driver) delete(device ublk.Info) error {
	defer dr.noteGone(device)
	for try := 1; ; try++ {
		// The agent may die. A job that it had done does nothing when repeated.
		err := dr.host.Delegate(ControlJob, Job{jobDelete, device.Index, device.Label})
		if err == nil {
			return nil
		} else if try == deleteTries {
			return fmt.Errorf("delete /dev/%s: %w", device.Index.Name(), err)
		}
		time.Sleep(retryFailed)
	}
}

// block describes a device that is being served.
func (dr *Driver) block(device ublk.Info) blockdev.Device {
	return blockdev.Device{Name: device.Index.Name(), Sysfs: dr.host.Sysfs, Scan: scanOf(device)}
}

func scanOf(device ublk.Info) blockdev.Scan {
	if device.StartsItself() {
		return blockdev.ScanOnRequest
	}
	return blockdev.ScanNever
}

func (dr *Driver) takeOver(index ublk.Index, info initiator.Info, open openQueue) (l served, err error) {
	for deadline := time.Now().Add(releaseTimeout); ; time.Sleep(releaseGap) {
		err = dr.controls.with(func(c *ublk.Control) error { return l.recover(c, index, info, open) })
		if !ublk.IsHeld(err) {
			return l, err
		}
		if time.Now().After(deadline) {
			return l, fmt.Errorf("/dev/%s is still held by another process, such as an srpd that has not ended", index.Name())
		}
	}
}

func (l *served) recover(c *ublk.Control, index ublk.Index, info initiator.Info, open openQueue) (err error) {
	if l.Info, err = c.Info(index); err != nil {
		return err
	}
	if l.Label != labelOf(info.ID) || l.Stopped() {
		return fmt.Errorf("/dev/%s is no longer this disk's", index.Name())
	}
	var blockBytes int
	if l.sizeBytes, blockBytes, err = c.Size(index); err != nil {
		return err
	}
	if err := blockdev.CheckFit("/dev/"+index.Name(), l.sizeBytes, blockBytes, info); err != nil {
		return err
	}
	if err := c.BeginRecovery(index); err != nil {
		return err
	}
	if err := open(l.Info); err != nil {
		return err
	}
	if err := c.EndRecovery(index); err != nil {
		return err
	}
	l.Info, err = c.Info(index)
	return err
}

func (dr *Driver) noteServed(info ublk.Info) {
	dr.mu.Lock()
	defer dr.mu.Unlock()
	dr.served[info.Index] = info
}

// noteGone does nothing if the index has since been given to another disk.
func (dr *Driver) noteGone(info ublk.Info) {
	dr.mu.Lock()
	defer dr.mu.Unlock()
	if dr.served[info.Index] == info {
		delete(dr.served, info.Index)
	}
}
