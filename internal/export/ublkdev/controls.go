package ublkdev

import (
	"time"

	"srpd/internal/export/ublkdev/ublk"
)

const (
	// controlsAtOnce bounds the threads that wait in the kernel while many devices are taken over.
	controlsAtOnce = 8
	// keepControls is short, since an open one keeps the module loaded.
	keepControls = 500 * time.Millisecond
)

// A controlPool keeps its Controls through a burst of takeovers, since opening one costs more than its commands.
type controlPool struct {
	free chan *ublk.Control // Nil is one that is not open.
	idle *time.Timer
}

func newControlPool() *controlPool {
	p := &controlPool{free: make(chan *ublk.Control, controlsAtOnce)}
	for range controlsAtOnce {
		p.free <- nil
	}
	p.idle = time.AfterFunc(keepControls, p.closeAll)
	return p
}

func (p *controlPool) with(use func(*ublk.Control) error) (err error) {
	c := <-p.free
	defer func() {
		p.free <- c
		p.idle.Reset(keepControls)
	}()
	if c == nil {
		if c, err = ublk.OpenControl(); err != nil {
			return err
		}
	}
	if err = use(c); err != nil && !ublk.IsHeld(err) {
		c.Close() // It may have a command in hand.
		c = nil
	}
	return err
}

func (p *controlPool) closeAll() {
	for range controlsAtOnce {
		if c := <-p.free; c != nil {
			c.Close()
		}
		p.free <- nil
	}
}
