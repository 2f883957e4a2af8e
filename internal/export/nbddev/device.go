package nbddev

import (
	"context"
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
	*blockdev.Keeper
	driver     *Driver
	loop       *reactor.Loop
	disk       *engine.Disk
	log        *zap.Logger
	supervisor *supervisor
	// halt ends the supervisor and the keeper, so that they cannot revive what is being taken down.
	halt context.CancelFunc
	// The supervisor replaces kernel if somebody else disconnects it.
	kernel atomic.Pointer[nbd.Device]

	// Owned by the loop.
	conn       *nbdbackend.Conn // Until its last request has ended.
	connAt     time.Duration
	relayed    bool // conn is a resize's, which hangs up when it is done.
	disowned   bool // Another program has had the kernel disconnect the device.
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

func (d *device) Health() export.Health {
	if h := d.supervisor.health.Load(); h != nil {
		return *h
	}
	return export.Health{Warning: d.Warning()}
}

func (d *device) Ready(ctx context.Context) error {
	return d.AwaitReady(ctx, d.disk, d.Changed, func() bool { return d.supervisor.health.Load() != nil })
}

func (d *device) serve(l connection) {
	served := false
	d.loop.Call(func() {
		if served = !d.stopped; served {
			d.conn = nbdbackend.Serve(d.disk, l.fd, math.MaxInt64, d.connEnded)
			d.connAt, d.relayed, d.disowned = d.loop.Now(), l.relay != nil, false
		}
	})
	if !served {
		_ = unix.Close(l.fd)
	}
}

func (d *device) connEnded(e nbd.Ending) {
	d.conn = nil
	d.unreported, d.disowned = e.Unreported, e.Goodbye
	if e.Err != nil && !d.stopped && !d.relayed && !d.disowned {
		d.log.Warn("the kernel dropped its socket; replacing it", zap.Error(e.Err))
	}
	for _, idle := range d.whenIdle {
		close(idle)
	}
	d.whenIdle = nil
	d.supervisor.wake.Raise()
}

func (d *device) Changed() {
	state, _ := d.disk.State()
	if now := (diskView{d.disk.Info(), state}); now != d.seen {
		if now.info.ReadOnly != d.seen.info.ReadOnly {
			d.Protect(now.info.ReadOnly)
		}
		d.seen = now
		d.supervisor.wake.Raise()
	}
}

// observe runs on the loop.
func (d *device) observe(kernel kernelState) situation {
	d.Changed()
	s := situation{disk: d.seen, kernel: kernel, stopped: d.stopped, unreported: d.unreported, disowned: d.disowned}
	_, s.heldFor = d.disk.State()
	if d.conn != nil {
		s.socket = socketState{connected: true, age: d.loop.Now() - d.connAt, oldestRequest: d.conn.Oldest()}
	}
	return s
}

func (d *device) Remove() error {
	d.loop.Call(func() { d.stopped = true })
	d.halt()
	<-d.supervisor.done
	d.supervisor.relay.Stop()
	// The flag would stay for the next user of the index. Opening the device may wait for I/O.
	ctx, cancel := context.WithTimeout(context.Background(), parkAfter)
	defer cancel()
	d.Unprotect(ctx)
	err := d.driver.disconnect(*d.kernel.Load())
	d.loop.Call(d.Abort)
	d.Forget()
	return err
}

func (d *device) Drain(ctx context.Context) {
	d.halt()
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
	d.halt()
	if d.conn != nil {
		d.conn.Abort()
	}
}
