package ublkdev

// Stopping a device waits for its filesystem, and older kernels start one only with a server that then
// ends. So the daemon has its agent do both.

import (
	"errors"
	"fmt"

	"srpd/internal/export/blockdev"
	"srpd/internal/export/ublkdev/ublk"
)

// ControlJob is the agent's, with a Job as its request.
const ControlJob blockdev.DriverJob = "start or delete a ublk device"

type jobKind string

const (
	jobStart  jobKind = "start"
	jobDelete jobKind = "delete"
)

// A Job does nothing to a device with another label, since its index may have been given out again.
type Job struct {
	Kind  jobKind
	Index ublk.Index
	Label ublk.Label
}

// Run is the agent's side.
func (j Job) Run() error {
	return withControl(func(c *ublk.Control) error {
		if j.Kind == jobStart {
			return c.StartUnserved(j.Index, j.Label)
		}
		info, err := c.Info(j.Index)
		if err == nil && info.Label == j.Label {
			err = c.Delete(j.Index)
		}
		if ublk.IsGone(err) {
			return nil
		}
		return err
	})
}

var errServed = errors.New("another process is serving the device")

// deleteUnserved keeps anybody from starting or taking over a device while it deletes it.
func deleteUnserved(c *ublk.Control, index ublk.Index, may func(ublk.Info) bool) error {
	release, err := index.Hold()
	if ublk.IsHeld(err) {
		err = errServed
	}
	if err != nil {
		return fmt.Errorf("/dev/%s: %w", index.Name(), err)
	}
	defer release()
	info, err := c.Info(index)
	if err == nil && !may(info) {
		err = fmt.Errorf("/dev/%s has changed meanwhile", index.Name())
	}
	if err != nil {
		return err
	}
	return c.Delete(index)
}
