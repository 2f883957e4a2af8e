package nbddev

import (
	"context"
	"fmt"
	"math"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"srpd/initiator"
	"srpd/internal/engine"
	"srpd/internal/export"
	"srpd/internal/export/blockdev"
	"srpd/internal/export/nbdbackend"
	"srpd/nbd"
	"srpd/reactor"
)

// A device is a disk on /dev/nbdX. It implements export.Export and engine.Frontend.
type device struct {
	driver     *Driver
	loop       *reactor.Loop
	disk       *engine.Disk
	log        *zap.Logger
	supervisor *supervisor
	// The supervisor replaces kernel if somebody else disconnects it.
	kernel atomic.Pointer[nbd.Device]

	prepared   chan struct{}
	prepareErr error // Final once prepared is closed.

	// Owned by the loop.
	conn       *nbdbackend.Conn // Until its last request has ended.
	connAt     time.Duration
	unreported bool // The last conn ended with a failure that the kernel never heard of.
	stopped    bool
	seen       diskView
	whenIdle   []chan struct{}
}

// A diskView is what the supervisor must hear of when it changes.
type diskView struct {
	info  initiator.Info
	state initiator.DiskState
}

func (d *device) Path() string { return d.kernel.Load().Path() }

func (d *device) Configure(export.Settings) error { return nil }

func (d *device) prepare(fresh, readOnly bool) error {
	setup := blockdev.Setup{Tuning: tuning, Fresh: fresh, ReadOnly: readOnly}
	err := d.driver.agent.Prepare(context.Background(), block(*d.kernel.Load()), setup)
	if err != nil {
		d.log.Warn("cannot prepare the device", zap.Error(err))
	}
	return err
}

func (d *device) Ready(ctx context.Context) error {
	for {
		var now diskView
		d.loop.Call(func() { d.Changed(); now = d.seen })
		if now.state != initiator.DiskServing {
			return nil // Its state says why.
		}
		wait := d.prepared
		select {
		case <-wait:
			kernel := block(*d.kernel.Load())
			if kernel.SizeBytes() >= now.info.SizeBytes && (!now.info.ReadOnly || kernel.ReadOnly()) || d.prepareErr != nil {
				return d.prepareErr
			}
			wait = nil
		default:
		}
		select {
		case <-wait:
		case <-time.After(reconnectGap):
		case <-ctx.Done():
			return fmt.Errorf("%s is not ready yet: %w", d.Path(), ctx.Err())
		}
	}
}

func (d *device) serve(fd int) {
	served := false
	d.loop.Call(func() {
		if served = !d.stopped; served {
			d.conn = nbdbackend.Serve(d.disk, fd, math.MaxInt64, d.connEnded)
			d.connAt = d.loop.Now()
		}
	})
	if !served {
		_ = unix.Close(fd)
	}
}

func (d *device) connEnded(e nbd.Ending) {
	d.conn = nil
	if e.UnreportedFlush {
		d.disk.FailNextFlush()
	}
	d.unreported = e.Unreported
	if e.Err != nil && !d.stopped {
		d.log.Warn("the kernel dropped its socket; replacing it", zap.Error(e.Err))
	}
	for _, idle := range d.whenIdle {
		close(idle)
	}
	d.whenIdle = nil
	d.supervisor.poke()
}

func (d *device) Changed() {
	state, _ := d.disk.State()
	if now := (diskView{d.disk.Info(), state}); now != d.seen {
		d.seen = now
		d.supervisor.poke()
	}
}

// observe runs on the loop.
func (d *device) observe(kernel kernelState) situation {
	d.Changed()
	s := situation{disk: d.seen, kernel: kernel, stopped: d.stopped, unreported: d.unreported}
	_, s.heldFor = d.disk.State()
	if d.conn != nil {
		s.socket = socketState{connected: true, age: d.loop.Now() - d.connAt, oldestRequest: d.conn.Oldest()}
	}
	return s
}

func (d *device) InUse(ctx context.Context) (bool, error) {
	return d.driver.agent.InUse(ctx, block(*d.kernel.Load()))
}

func (d *device) Claim(ctx context.Context) (release func(), err error) {
	return d.driver.agent.Claim(ctx, block(*d.kernel.Load()))
}

func (d *device) Remove() error {
	d.loop.Call(func() { d.stopped = true })
	d.supervisor.halt()
	<-d.supervisor.done
	if d.supervisor.kernel.readOnly {
		_ = d.driver.setReadOnly(*d.kernel.Load(), false) // The flag would stay for the next user of the index.
	}
	err := d.kernel.Load().Disconnect()
	d.loop.Call(d.Abort)
	if err != nil {
		return fmt.Errorf("disconnect %s: %w", d.Path(), err)
	}
	return nil
}

func (d *device) Drain(ctx context.Context) {
	// A resize must not be left waiting for requests that nobody will read.
	d.supervisor.halt()
	select {
	case <-d.supervisor.done:
	case <-ctx.Done():
	}
	idle := make(chan struct{})
	d.loop.Call(func() {
		d.stopped = true
		if d.conn == nil {
			close(idle)
			return
		}
		d.whenIdle = append(d.whenIdle, idle)
		d.conn.Drain()
	})
	select {
	case <-idle:
	case <-ctx.Done():
	}
}

func (d *device) Abort() {
	d.stopped = true
	d.supervisor.halt()
	if d.conn != nil {
		d.conn.Abort()
	}
}
