package queue

import (
	"time"

	"srpd/initiator/internal/env"
	"srpd/initiator/internal/path"
)

// demandLasts is how long a refused request shows that the disk is wanted.
const demandLasts = 10 * time.Second

type holdState uint8

const (
	holdQuiet     holdState = iota // Serving, or held too briefly to mention.
	holdAnnounced                  // The log says so.
	holdOver                       // I/O fails.
)

// A hold times an outage.
type hold struct {
	state     holdState
	since     time.Duration // Zero while the disk serves.
	refusedAt time.Duration // Of the latest request that failed for that reason.
	err       error         // Once it is over.
}

// HoldError is what I/O fails with, once the hold is over.
func (q *Queue) HoldError() error { return q.hold.err }

// InDemand reports whether requests are open, or have lately been refused because the hold is over.
func (q *Queue) InDemand() bool {
	return q.admission.lent > 0 || q.admission.waiting() || q.hold.refusedAt != 0 && q.g.Now()-q.hold.refusedAt < demandLasts
}

// Held reports whether the disk cannot serve.
func (q *Queue) Held() bool {
	return q.g.Phase != path.Serving || q.store.RecoveryPending() || !q.g.Any((*path.Path).Usable)
}

// HeldFor says for how long, if that was so at the last tick.
func (q *Queue) HeldFor() (heldFor time.Duration, holding bool) {
	if q.hold.since == 0 {
		return 0, false
	}
	return q.g.Now() - q.hold.since, true
}

// WatchHold ends the wait when it has outlasted the hold time.
func (q *Queue) WatchHold(now time.Duration) {
	h := &q.hold
	heldFor := now - h.since
	switch {
	case !q.Held():
		if h.state != holdQuiet {
			q.g.Logf(env.Info, "serving again after %v", heldFor.Round(100*time.Millisecond))
		}
		if h.since != 0 {
			q.g.Changed.Soon()
		}
		*h = hold{}
	case h.since == 0:
		h.since = now
	case heldFor >= q.g.Policy.Hold:
		q.EndHold(ErrHoldOver)
	case heldFor >= time.Second && h.state == holdQuiet:
		q.g.Logf(env.Warn, "holding I/O: %s", q.disk.HoldReason())
		h.state = holdAnnounced
		q.g.Changed.Soon()
	}
}

// EndHold makes I/O fail until the disk can serve again.
func (q *Queue) EndHold(err error) {
	if h := &q.hold; h.state != holdOver {
		q.g.Logf(env.Warn, "failing I/O after %v: %s", (q.g.Now() - h.since).Round(time.Second), q.disk.HoldReason())
		h.state, h.err = holdOver, err
		q.disk.HoldEnded()
		q.g.Wake()
		q.g.Changed.Soon()
	}
}
