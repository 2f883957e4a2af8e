package nbddev

import (
	"context"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"srpd/initiator"
	"srpd/internal/export"
	"srpd/internal/export/nbddev/resize"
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
	kernel    kernelState
	relay     *resize.Relay // Of the socket, if that is a resize's.
	resizeDue bool          // The socket is being ended for one, and the driver's resizing is held.
	resized   <-chan error  // The outcome of one that has begun.
	// resizeAt is when a resize that failed may be tried again.
	resizeAt time.Time
	failed   action // The one that health is about.
}

func newSupervisor(d *device, l connection) *supervisor {
	return &supervisor{device: d, kernel: kernelState{sizeBytes: l.sizeBytes}, relay: l.relay, wake: wake.New(), done: make(chan struct{})}
}

func (s *supervisor) run(ctx context.Context) {
	defer close(s.done)
	defer s.dropResize()
	for {
		var again <-chan time.Time
		next, info := s.decide()
		if pause := s.act(next, info); pause > 0 {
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
func (s *supervisor) act(a action, info initiator.Info) (pause time.Duration) {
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
	case replace:
		s.relay.Stop()
		err := s.device.driver.disconnect(kernel)
		if err == nil {
			err = s.reconnect(kernel, info)
		}
		return s.report(reconnect, err)
	case grow:
		s.askForResize()
	case wait:
	}
	return lookAgain
}

func (s *supervisor) reconnect(kernel nbd.Device, info initiator.Info) error {
	d := s.device
	defer s.dropResize()
	s.relay.Stop()
	l, err := d.driver.open(info, []nbd.Device{kernel})
	if err != nil {
		return err
	}
	if s.resizeDue && l.relay == nil && l.sizeBytes < info.SizeBytes {
		if err := s.beginResize(&l, info.SizeBytes); err != nil {
			s.report(grow, err)
			s.dropResize()
			return s.reconnect(kernel, info)
		}
	}
	d.kernel.Store(&l.kernel)
	s.kernel, s.relay = kernelState{sizeBytes: l.sizeBytes}, l.relay
	d.serve(l)
	if l.fresh {
		d.Replace(block(l.kernel), "the device was disconnected behind srpd's back")
	}
	return nil
}

// askForResize ends the socket. The next one is the resize's, and the one after that shows the new size.
func (s *supervisor) askForResize() {
	d := s.device
	if s.resizeDue || s.resized != nil || s.relay != nil || time.Now().Before(s.resizeAt) {
		return
	}
	if s.resizeDue = d.driver.resizing.TryLock(); !s.resizeDue {
		return
	}
	if err := d.driver.mayResize(); err != nil {
		s.report(grow, err)
		s.dropResize()
		return
	}
	d.loop.Call(func() {
		if d.conn != nil {
			d.conn.Drain()
		}
	})
}

// beginResize puts a relay between a connection's socket and the loop. It closes the socket if it fails.
func (s *supervisor) beginResize(l *connection, sizeBytes int64) (err error) {
	dr := s.device.driver
	l.relay, s.resized, err = dr.Resizes.Begin(l.kernel, l.fd, sizeBytes, func(j resize.Job) error {
		defer dr.resizing.Unlock()
		return dr.Delegate(ResizeJob, j)
	})
	if err != nil {
		return err
	}
	l.fd, s.resizeDue = l.relay.Socket, false
	s.device.log.Info("growing the device", zap.Int64("bytes", sizeBytes))
	return nil
}

// dropResize lets other devices have their turn, if this one's resize has not begun.
func (s *supervisor) dropResize() {
	if s.resizeDue {
		s.resizeDue = false
		s.device.driver.resizing.Unlock()
	}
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
	now := export.Health{Warning: "cannot " + string(a) + " the device: " + err.Error(), Unserved: a == reconnect}
	if a == grow {
		s.resizeAt = time.Now().Add(retryResize)
		now.Warning += "; " + s.device.GrowthAdvice()
	}
	if before := s.health.Swap(&now); before == nil || *before != now {
		s.device.log.Warn(now.Warning)
	}
	s.failed = a
	return retryFailed
}
