package engine

// A loss fails every flush until it is acknowledged.

import "srpd/initiator"

// RecordLoss makes a disk's flushes fail.
func RecordLoss(id initiator.DiskID, reason string) Command {
	return onDisk(id, func(d *initiator.Disk) { d.RecordLoss(reason) })
}

// AcknowledgeLoss lets them succeed again.
func AcknowledgeLoss(id initiator.DiskID) Command {
	return onDisk(id, (*initiator.Disk).AcknowledgeLoss)
}

func (e *Engine) askInUse(d *initiator.Disk, answer func(inUse bool)) {
	id := d.Info().ID
	e.asking.Go(func() {
		inUse := e.opts.InUse(id)
		e.loop.Post(func() { answer(inUse) })
	})
}
