package engine

// A loss fails every flush until one has failed and nobody has the disk open, or it is acknowledged.

import "srpd/initiator"

// RecordLoss makes a disk's flushes fail.
func RecordLoss(id initiator.DiskID, reason string) Command {
	return onDisk(id, func(d *initiator.Disk) { d.RecordLoss(reason) })
}

// AcknowledgeLoss lets them succeed again.
func AcknowledgeLoss(id initiator.DiskID) Command {
	return onDisk(id, (*initiator.Disk).AcknowledgeLoss)
}

// GiveUpMissing makes a loss of the writes that read back different.
func GiveUpMissing(id initiator.DiskID, why string) Command {
	return onDisk(id, func(d *initiator.Disk) { d.GiveUpMissing(why) })
}

// ClearLoss is for a disk that was found unused after its loss was seen reported. It spares a newer loss.
func ClearLoss(id initiator.DiskID, seen initiator.LossStatus) Command {
	return Command{func(e *Engine) error {
		if d := e.disk(id); d != nil && d.disk.Status().Loss == seen {
			d.LastUserLeft()
		}
		return nil
	}}
}

// LastUserLeft ends a loss that a flush has reported.
func (d *Disk) LastUserLeft() {
	if st := d.disk.Status(); st.Lost && st.Loss.Reported {
		d.disk.AcknowledgeLoss()
	}
}

func (e *Engine) askInUse(d *initiator.Disk, answer func(inUse bool)) {
	id := d.Info().ID
	e.asking.Go(func() {
		inUse := e.opts.InUse(id)
		e.loop.Post(func() { answer(inUse) })
	})
}
