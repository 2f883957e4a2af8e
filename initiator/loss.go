package initiator

// A loss is an answered write that may not be stored. It fails every flush until it is acknowledged.

import "time"

type loss struct {
	since time.Duration
	// count fails the requests that straddle one.
	count uint64
}

// LossStatus says more about a loss that stands.
type LossStatus struct {
	Reason string
	// Serial changes with each new loss.
	Serial uint64
}

func (d *Disk) lose(reason string) {
	d.loss.count++
	if d.record.RecordLoss(reason) {
		d.loss.since = d.in.now()
		if !d.closed {
			d.in.logf(LevelWarn, nil, d, "%v, so flushes fail until 'srpd acknowledge': %s", ErrLost, reason)
		}
	}
	d.in.changed.Soon()
}

// RecordLoss makes flushes fail, for a loss that the caller knows of.
func (d *Disk) RecordLoss(reason string) { d.lose(reason) }

// AcknowledgeLoss lets flushes succeed again.
func (d *Disk) AcknowledgeLoss() {
	d.record.AcknowledgeLoss()
	d.in.changed.Soon()
}
