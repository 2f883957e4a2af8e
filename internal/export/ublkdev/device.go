package ublkdev

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"srpd/initiator"
	"srpd/internal/engine"
	"srpd/internal/export"
	"srpd/internal/export/blockdev"
	"srpd/internal/export/ublkdev/ublk"
	"srpd/internal/wake"
	"srpd/reactor"
)

const (
	retryFailed = time.Second
	deleteTries = 3
)

// A device is a disk on /dev/ublkbN. It implements export.Export and engine.Frontend.
type device struct {
	*blockdev.Keeper
	driver *Driver
	loop   *reactor.Loop
	disk   *engine.Disk
	log    *zap.Logger
	// halt ends the keeper and supervise, so that they cannot revive what is being taken down.
	halt   context.CancelFunc
	wake   wake.Signal
	done   chan struct{}
	health atomic.Pointer[export.Health] // Nil while nothing is wrong.

	kernel served // Owned by supervise, until done is closed.

	// Owned by the loop.
	queue   *ublk.Queue // Nil once the kernel's device has gone, and its last request has ended.
	stopped bool
	seen    initiator.Info
}

// open takes an orphan over, or makes a device if there is none.
func (d *device) open(info initiator.Info, r export.Request) (o blockdev.Opened, err error) {
	o.Fresh = len(r.Orphans) == 0
	serve := func(device ublk.Info) (err error) {
		// Only now is the last server known to have gone, and its requests come again at once.
		if r.FenceOnTakeover && !o.Fresh {
			d.loop.Call(d.disk.Fence)
		}
		// Nothing that can fail for want of a descriptor may come after the queue, which cannot be closed.
		if o.Device = d.driver.block(device); !device.Stopped() {
			if o.Device, err = o.Device.Marked(); err != nil {
				return err
			}
		}
		return d.openQueue(device)
	}
	var l served
	if o.Fresh {
		l, err = d.driver.create(info, serve)
	} else {
		l, err = d.driver.takeOver(ublk.Index(r.Orphans[0].Index), info, serve)
	}
	if err != nil {
		return o, err
	}
	if o.Device.Mark == (blockdev.Attribute{}) {
		if o.Device, err = o.Device.Marked(); err != nil {
			return o, errors.Join(err, d.driver.delete(l.Info))
		}
	}
	d.kernel = l
	d.driver.noteServed(l.Info)
	return o, nil
}

func (d *device) openQueue(device ublk.Info) error {
	var owner ublk.Owner
	release := func() {}
	d.loop.Call(func() { owner.Loop, owner.Front, release = d.disk.Assign() })
	if owner.Loop == nil {
		return errors.New("the daemon is stopping")
	}
	q, err := d.driver.server.Open(owner, device.Index, d.disk, func() {
		if release(); d.queue != nil && d.queue.Ended() {
			d.queue = nil
		}
		d.wake.Raise()
	})
	d.loop.Call(func() {
		if err != nil || q.Ended() {
			release()
			return
		}
		if d.queue = q; d.stopped {
			q.Abort()
		}
	})
	return err
}

func (d *device) Changed() {
	if now := d.disk.Info(); now != d.seen {
		d.seen = now
		d.Protect(now.ReadOnly)
		d.wake.Raise()
	}
}

// supervise replaces a device that somebody has deleted, and resizes one whose LUN has grown.
func (d *device) supervise(ctx context.Context) {
	defer close(d.done)
	for {
		var again <-chan time.Time
		if !d.repair() {
			again = time.After(retryFailed)
		}
		select {
		case <-d.wake:
		case <-again:
		case <-ctx.Done():
			return
		}
	}
}

// repair reports whether there is nothing to try again.
func (d *device) repair() (settled bool) {
	var info initiator.Info
	active, gone := false, false
	d.loop.Call(func() {
		state, _ := d.disk.State()
		info, active, gone = d.disk.Info(), !d.stopped && state != initiator.DiskClosed, d.queue == nil
	})
	var now export.Health
	var err error
	switch {
	case !active:
	case gone:
		if err = d.replace(info); err != nil {
			now = export.Health{Warning: "the device was deleted, and cannot be made again: " + err.Error(), Unserved: true}
		}
	case info.SizeBytes <= d.kernel.sizeBytes:
	case !d.kernel.CanGrow():
		now.Warning = fmt.Sprintf("the LUN has grown to %d bytes, but this kernel cannot resize a ublk device; %s", info.SizeBytes, d.GrowthAdvice())
	default:
		if err = withControl(func(c *ublk.Control) error { return c.Resize(d.kernel.Index, info.SizeBytes) }); err != nil {
			now.Warning = "cannot resize the device: " + err.Error()
		} else {
			d.kernel.sizeBytes = info.SizeBytes
		}
	}
	if now.Warning == "" {
		d.health.Store(nil)
	} else if before := d.health.Swap(&now); before == nil || *before != now {
		d.log.Warn(now.Warning)
	}
	return err == nil
}

func (d *device) replace(info initiator.Info) error {
	d.driver.noteGone(d.kernel.Info)
	opened, err := d.open(info, export.Request{})
	if err == nil {
		d.Replace(opened.Device, "the device was deleted behind srpd's back")
	}
	return err
}

func (d *device) Health() export.Health {
	if h := d.health.Load(); h != nil {
		return *h
	}
	return export.Health{Warning: d.Warning()}
}

func (d *device) Ready(ctx context.Context) error {
	return d.AwaitReady(ctx, d.disk, d.Changed, func() bool { return d.health.Load() != nil })
}

func (d *device) Remove() error {
	d.loop.Call(func() { d.stopped = true })
	d.halt()
	<-d.done
	d.Forget()
	d.loop.Call(func() {
		if d.queue != nil {
			d.queue.Fail()
		}
	})
	return d.driver.delete(d.kernel.Info)
}

func (d *device) Drain(ctx context.Context) {
	d.halt()
	idle := make(chan struct{})
	d.loop.Call(func() {
		if d.stopped = true; d.queue == nil {
			close(idle)
		} else {
			d.queue.Drain(func() { close(idle) })
		}
	})
	select {
	case <-idle:
	case <-ctx.Done():
	}
}

func (d *device) Abort() {
	d.stopped = true
	if d.halt(); d.queue != nil {
		d.queue.Abort()
	}
}
