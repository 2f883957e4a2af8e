package daemon

import (
	"context"
	"time"

	"srpd/initiator"
)

const (
	// usersTimeout bounds one check, since opening a device can wait for its I/O.
	usersTimeout = 5 * time.Second
	// clientGrace is how long a socket's clients have to come back after a restart. qemu tries every 16 s at least.
	clientGrace = 20 * time.Second
)

// inUse reports whether anything has a disk open, or may be about to come back to it. If that cannot be
// found out, something has.
func (m *model) inUse(id initiator.DiskID) bool {
	ctx, cancel := context.WithTimeout(context.Background(), usersTimeout)
	defer cancel()
	untilStop, cancelWait := m.gate.untilShut(ctx)
	defer cancelWait()
	dev := m.awaitDevice(untilStop, id, usersTimeout, func(dev device) bool { return dev.export != nil || !dev.wasInKernel })
	if time.Now().Before(dev.clientsDueBy) {
		return true
	}
	if dev.export == nil {
		return dev.wasInKernel
	}
	inUse, err := dev.export.InUse(ctx)
	return inUse || err != nil
}
