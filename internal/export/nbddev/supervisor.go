package nbddev

import (
	"context"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"srpd/initiator"
	"srpd/internal/export"
	"srpd/internal/wake"
	"srpd/nbd"
)

const (
	lookAgain   = 250 * time.Millisecond
	retryFailed = time.Second
	// retryResize is long, since each try pauses the device.
	retryResize = 30 * time.Second
)

// A supervisor replaces a device's socket whenever it dies, parks the device in an outage, and has it
// resized.
type supervisor struct {
	device *device
	wake   wake.Signal
	done   chan struct{}
	health atomic.Pointer[export.Health] // Nil while nothing has failed.

	// Owned by run.
	kernel  kernelState
	resized chan error // The outcome of a helper.
	// resizeAt is when a resize that failed may be tried again.
	resizeAt time.Time
	failed   action // The one that health is about.
}

func newSupervisor(d *device, kernel kernelState) *supervisor {
	return &supervisor{device: d, kernel: kernel, wake: wake.New(), done: make(chan struct{})}
}

func (s *supervisor) run(ctx context.Context) {
	defer close(s.done)
	for {
		var again <-chan time.Time
		next, info := s.decide()
		if pause := s.act(ctx, next, info); pause > 0 {
			again = time.After(pause)
		}
		select {
		case <-s.wake:
		case <-again:
		case err := <-s.resized:
			s.resized = nil
			s.report(grow, err)
		case <-ctx.Done():
			return
		}
	}
}

func (s *supervisor) decide() (next action, info initiator.Info) {
	d := s.device
	next = rest // If the loop has closed.
	d.loop.Call(func() {
		now := d.observe(s.kernel)
		next, info = now.next(), now.disk.info
		if next == park {
			d.conn.Abort() // In this turn, while the disk is known to hold its requests.
		}
	})
	return next, info
}

// act says when to look again unprompted; 0 means never.
func (s *supervisor) act(ctx context.Context, a action, info initiator.Info) (pause time.Duration) {
	kernel := *s.device.kernel.Load()
	switch a {
	case rest:
		if s.failed != "" {
			s.report(s.failed, nil)
		}
		return 0
	case park:
		s.kernel.parked = true
		time.Sleep(reconnectGap) // Park does nothing until the kernel has noticed that the socket is dead.
		return s.report(a, s.device.driver.Resizes.Netlink(kernel.Park))
	case reconnect:
		return s.report(a, s.reconnect(kernel, info))
	case grow:
		s.startResize(ctx, kernel, info.SizeBytes)
	case wait:
	}
	return lookAgain
}

func (s *supervisor) reconnect(kernel nbd.Device, info initiator.Info) error {
	d := s.device
	l, err := d.driver.open(info, []nbd.Device{kernel})
	if err != nil {
		return err
	}
	d.kernel.Store(&l.kernel)
	s.kernel.sizeBytes, s.kernel.parked = l.sizeBytes, false
	d.serve(l.fd)
	if l.fresh {
		d.Replace(block(l.kernel))
		d.log.Warn("the device was disconnected behind srpd's back; use 'srpd detach' to remove it", zap.String("now", d.Path()))
	}
	return nil
}

// startResize starts a helper and ends the socket. The next socket is the helper's, and the one after
// that shows the new size.
func (s *supervisor) startResize(ctx context.Context, kernel nbd.Device, sizeBytes int64) {
	d := s.device
	if s.resized != nil || time.Now().Before(s.resizeAt) || !d.driver.resizing.TryLock() {
		return
	}
	wait, err := d.driver.Resizes.Start(ctx, kernel, sizeBytes)
	if err != nil {
		d.driver.resizing.Unlock()
		s.report(grow, err)
		return
	}
	outcome := make(chan error, 1)
	s.resized = outcome
	go func() {
		defer d.driver.resizing.Unlock()
		outcome <- wait()
	}()
	d.loop.Call(func() {
		if d.conn != nil {
			d.conn.Drain()
		}
	})
	d.log.Info("growing the device", zap.Int64("bytes", sizeBytes))
}

// report logs a failure once however often it repeats, and asks for another step.
func (s *supervisor) report(a action, err error) (pause time.Duration) {
	if err == nil {
		if s.failed == a || s.failed == park {
			s.failed = ""
			s.health.Store(nil)
		}
		return time.Nanosecond
	}
	if a == grow {
		s.resizeAt = time.Now().Add(retryResize)
	}
	now := export.Health{Warning: "cannot " + string(a) + " the device: " + err.Error(), Unserved: a == reconnect}
	if before := s.health.Swap(&now); before == nil || *before != now {
		s.device.log.Warn(now.Warning)
	}
	s.failed = a
	return retryFailed
}
