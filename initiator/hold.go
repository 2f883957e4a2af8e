package initiator

import (
	"fmt"
	"slices"
	"time"
)

type holdState uint8

const (
	holdQuiet     holdState = iota // Serving, or held too briefly to mention.
	holdAnnounced                  // The log says so.
	holdOver                       // I/O fails.
)

// A hold times an outage.
type hold struct {
	state holdState
	since time.Duration // Zero while the disk serves.
	err   error         // Once it is over.
}

func (h *hold) over() bool { return h.state == holdOver }

func (d *Disk) held() bool {
	return d.recovery.phase != serving || d.recoveryPending() || !slices.ContainsFunc(d.paths, (*lunPath).usable)
}

// watchHold ends the wait when it has outlasted the hold time.
func (d *Disk) watchHold(now time.Duration) {
	h := &d.hold
	heldFor := now - h.since
	switch {
	case !d.held():
		if h.state != holdQuiet {
			d.in.logf(LevelInfo, nil, d, "serving again after %v", heldFor.Round(100*time.Millisecond))
			d.in.changed.Soon()
		}
		*h = hold{}
	case h.since == 0:
		h.since = now
	case heldFor >= d.policy.Hold:
		d.endHold(ErrHoldOver)
	case heldFor >= time.Second && h.state == holdQuiet:
		d.in.logf(LevelWarn, nil, d, "holding I/O: %s", d.holdReason())
		h.state = holdAnnounced
		d.in.changed.Soon()
	}
}

// endHold makes I/O fail until the disk can serve again.
func (d *Disk) endHold(err error) {
	if h := &d.hold; !h.over() {
		d.in.logf(LevelWarn, nil, d, "failing I/O after %v: %s", (d.in.now() - h.since).Round(time.Second), d.holdReason())
		h.state, h.err = holdOver, err
		d.dropKept("an outage outlasted the hold time")
		d.work.Soon()
		d.in.changed.Soon()
	}
}

func (d *Disk) holdReason() string {
	switch {
	case d.recovery.phase == fencing:
		return "waiting for the target to answer a LUN reset; its backend may be stuck"
	case d.writesStillRun():
		return "waiting for the target to end a write that it cannot abort; its backend may be stuck"
	case !slices.ContainsFunc(d.paths, (*lunPath).usable):
		for _, p := range d.paths {
			if st := p.status(); st.Reason != "" {
				return fmt.Sprintf("LUN %v is %s: %s", p.lun, st.State, st.Reason)
			}
		}
		return "no path is up"
	case d.fence.obstacle != "":
		return "writes wait for a fence: " + d.fence.obstacle
	case d.recovery.phase == replaying:
		return "replaying unflushed writes"
	}
	return "waiting for commands in flight"
}

// State is the cheap part of Status.
func (d *Disk) State() (state DiskState, heldFor time.Duration) {
	if d.hold.since != 0 {
		heldFor = d.in.now() - d.hold.since
	}
	switch {
	case d.closed:
		return DiskClosed, 0
	case !d.held():
		return DiskServing, 0
	case d.hold.over():
		return DiskFailing, heldFor
	}
	return DiskHolding, heldFor
}

// failQueued ends the waiting requests that began before a time. Those in flight are the target's,
// and meet their fate when they come back.
func (d *Disk) failQueued(before time.Duration, err error) {
	d.failCommands(before, err)
	d.failCommits(before, err)
	d.failFlushes(before, err)
	d.failWaiting(before, err)
}
