package initiator

import "time"

type lossState uint8

const (
	lossNone lossState = iota
	lossUnreported
	lossReported // A flush has failed for it.
)

// A loss is an acknowledged write that may not be on the medium, and cannot be put there. Flushes
// fail for as long as it stands.
type loss struct {
	state  lossState
	reason string
	since  time.Duration
	serial uint64
	// dropped counts the times that writes were given up, which fails the requests that straddle one.
	dropped uint64
}

// LossStatus says more about a loss that stands.
type LossStatus struct {
	Reason string
	// Reported says that a flush has failed for it.
	Reported bool
	// Serial changes with each new loss.
	Serial uint64
}

func (l *loss) stands() bool { return l.state != lossNone }

func (l *loss) status() LossStatus { return LossStatus{l.reason, l.state == lossReported, l.serial} }

func (d *Disk) lose(reason string) {
	d.loss.dropped++
	d.proof.witnesses.CacheLost()
	d.RecordLoss(reason)
}

// RecordLoss makes flushes fail, for a loss that the caller knows of.
func (d *Disk) RecordLoss(reason string) {
	l := &d.loss
	news := !l.stands()
	l.state, l.serial = lossUnreported, l.serial+1
	if news {
		l.reason, l.since = reason, d.in.now()
		if !d.closed {
			d.in.logf(LevelWarn, nil, d, "%v, so flushes fail: %s", ErrLost, reason)
		}
	}
	d.in.changed.Soon()
}

// FailNextFlush is for a flush whose failure never reached the one who asked for it.
func (d *Disk) FailNextFlush() { d.RecordLoss("a flush failed, and its caller was never told") }

func (d *Disk) lossReported() {
	switch {
	case !d.in.opts.KeepLoss:
		d.AcknowledgeLoss()
	case d.loss.state == lossUnreported:
		d.loss.state = lossReported
		d.in.changed.Soon()
	}
}

// AcknowledgeLoss lets flushes succeed again.
func (d *Disk) AcknowledgeLoss() {
	d.loss.state, d.loss.reason = lossNone, ""
	d.in.changed.Soon()
}

// GiveUpMissing makes a loss of the writes that read back different, for when their owner has gone.
func (d *Disk) GiveUpMissing(why string) {
	d.dropMissing(why)
	d.work.Soon()
}
