package nbddev

import (
	"sync"
	"time"

	"go.uber.org/zap"

	"srpd/initiator"
	"srpd/nbd"
)

const (
	lookAgain   = 250 * time.Millisecond
	retryFailed = time.Second
)

// A supervisor replaces a device's socket whenever it dies, parks the device in an outage, and passes
// changes on to the kernel.
type supervisor struct {
	device *device
	wake   chan struct{}
	quit   chan struct{}
	done   chan struct{}
	// halt ends it, so that it cannot revive what is being taken down.
	halt func()

	// Owned by run, until done is closed.
	kernel  kernelState
	lastErr string
}

func newSupervisor(d *device, kernel kernelState) *supervisor {
	s := &supervisor{device: d, kernel: kernel, wake: make(chan struct{}, 1), quit: make(chan struct{}), done: make(chan struct{})}
	s.halt = sync.OnceFunc(func() { close(s.quit) })
	return s
}

func (s *supervisor) poke() {
	select {
	case s.wake <- struct{}{}:
	default:
	}
}

func (s *supervisor) run() {
	defer close(s.done)
	for {
		var again <-chan time.Time
		if pause := s.act(s.decide()); pause > 0 {
			again = time.After(pause)
		}
		select {
		case <-s.wake:
		case <-again:
		case <-s.quit:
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
	var err error
	switch a {
	case rest:
		return 0
	case wait:
		return lookAgain
	case park:
		s.kernel.parked = true
		time.Sleep(reconnectGap) // Park does nothing until the kernel has noticed that the socket is dead.
		err = kernel.Park()
	case reconnect:
		err = s.reconnect(kernel, info)
	case protect:
		s.kernel.readOnly = info.ReadOnly
		err = s.device.driver.setReadOnly(kernel, info.ReadOnly)
	case resize:
		if err = kernel.Resize(info.SizeBytes); err == nil {
			s.kernel.sizeBytes = info.SizeBytes
		}
	}
	return s.report(a, err)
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
		d.log.Warn("the device was disconnected behind srpd's back; use 'srpd logout' to remove it", zap.String("now", d.Path()))
		go func() { _ = d.prepare(true, info.ReadOnly) }()
	}
	return nil
}

// report logs a failure once however often it repeats, and asks for another step.
func (s *supervisor) report(a action, err error) (pause time.Duration) {
	if err == nil {
		s.lastErr = ""
		return time.Nanosecond
	}
	if err.Error() != s.lastErr {
		s.lastErr = err.Error()
		s.device.log.Warn("cannot "+string(a)+" the device", zap.Error(err))
	}
	return retryFailed
}
