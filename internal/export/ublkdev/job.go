package ublkdev

// A kill in the middle of starting or stopping a device can leave it so that only a reboot frees it.
// So the daemon has its agent do both. That process outlives a daemon until its jobs are done.

import (
	"encoding/json"
	"errors"
	"fmt"

	"srpd/internal/export/ublkdev/ublk"
)

type jobKind string

const (
	jobStart  jobKind = "start"
	jobDelete jobKind = "delete"
)

// A job does nothing to a device with another label, since its index may have been given out again.
type job struct {
	Kind  jobKind
	Index ublk.Index
	Label ublk.Label
}

// RunJob is the agent's side.
func RunJob(request json.RawMessage) error {
	var j job
	if err := json.Unmarshal(request, &j); err != nil {
		return err
	}
	return withControl(func(c *ublk.Control) error {
		if j.Kind == jobStart {
			return c.Start(j.Index, j.Label)
		}
		if info, err := c.Info(j.Index); err != nil || info.Label != j.Label {
			return nil
		}
		return c.Delete(j.Index)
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
