package initiator

// Recovery is one state machine for each disk. Outside serving, the disk sends no request's command
// on any path.
//
//	serving   → settling   a fence or a replay is pending
//	settling  → fencing    nothing is in flight, and the reservations allow a reset
//	fencing   → settling   the LUN RESET has ended, well or not
//	settling  → replaying  no fence is due, and the cache is suspect
//	replaying → serving    every replay has been answered; a flush follows
//	replaying → settling   a new fault
//	settling  → serving    nothing is pending, or only writes have to wait

import (
	"fmt"
	"time"

	"srpd/initiator/internal/path"
)

// step moves everything on as far as it can go.
func (d *Disk) step() {
	d.queue.Lend()
	d.holes.Step()
	if d.g.Closed {
		d.store.Settle()
		d.fail(Forever, ErrClosed)
		return
	}
	d.member.VetPaths()
	d.store.Settle()
	d.keys.Step()
	for next := d.advance(); next != d.g.Phase; next = d.advance() {
		d.g.SetPhase(next)
	}
	if d.queue.HoldError() != nil && !d.queue.Held() {
		d.queue.WatchHold(d.g.Now())
	}
	if err := d.queue.HoldError(); err != nil {
		d.fail(Forever, err)
	} else if d.g.Phase == path.Serving {
		d.store.StartFlush()
		d.store.Fence.RestoreCacheSetting()
		d.queue.Dispatch()
	}
	d.store.Fence.Record()
}

// advance does the work of the present phase, and returns the phase that follows.
func (d *Disk) advance() path.Phase {
	switch d.g.Phase {
	case path.Serving:
		if d.store.RecoveryPending() {
			return path.Settling
		}
	case path.Settling:
		return d.settle()
	case path.Fencing: // The reset's outcome moves on.
	case path.Replaying:
		return d.store.Replay.Continue()
	}
	return d.g.Phase
}

func (d *Disk) settle() path.Phase {
	switch next := d.store.Fence.Settle(); {
	case next != path.Serving || !d.store.Suspect():
		return next
	case !d.g.Any((*path.Path).Usable):
		return path.Settling
	}
	return d.store.Replay.Start()
}

func (d *Disk) tick(now time.Duration) {
	d.queue.WatchHold(now)
	d.g.Tick(now)
	d.fail(now-d.g.Policy.Hold, ErrHoldOver)
	d.member.Tick(now)
	storeDue := d.store.Tick(now)
	d.queue.TickMemory(now)
	d.keys.Tick(now)
	joining := func(p *path.Path) bool { return p.State() == path.Up && (!d.store.Linked(p) || !p.Vetted()) }
	if storeDue || d.g.Phase != path.Serving || d.queue.Len() > 0 || d.g.Any(joining) || d.holes.Waiting() {
		d.g.Wake()
	}
}

// fail ends the waiting requests that began before a time.
func (d *Disk) fail(before time.Duration, err error) {
	d.queue.Fail(before, err)
	d.store.Fail(before, err)
}

func (d *Disk) holdReason() string {
	switch obstacle, _ := d.store.Fence.Obstacle(); {
	case d.g.Phase == path.Fencing:
		return "waiting for the target to answer a LUN reset; its backend may be stuck"
	case d.store.Fence.WritesStillRun():
		return "waiting for the target to end a write that it cannot abort; its backend may be stuck"
	case !d.g.Any((*path.Path).Usable):
		for _, p := range d.g.Paths {
			if st := d.in.pathStatus(p); st.Reason != "" {
				return fmt.Sprintf("LUN %v is %s: %s", p.LUN, st.State, st.Reason)
			}
		}
		return "no path is up"
	case obstacle != "":
		return "writes wait for a fence: " + obstacle
	case d.g.Phase == path.Replaying:
		return "replaying unflushed writes"
	}
	return "waiting for commands in flight"
}
