package initiator

// Recovery is one state machine for each disk. A fault leaves the disk owing a fence, a replay or
// both, and while it owes anything it sends no request's command on any path.
//
//	serving   → settling   something is owed
//	settling  → fencing    nothing is in flight, a fence is owed, and a path has proven its identity
//	settling  → replaying  nothing is in flight, and only a replay is owed
//	settling  → serving    nothing is in flight or owed
//	fencing   → settling   the LUN RESET was answered, or its channel died; only code 0 pays the debt
//	replaying → settling   something is owed again
//	replaying → serving    every kept write has been answered; a flush follows

import (
	"fmt"
	"slices"
	"time"

	"srpd/initiator/internal/channel"
	"srpd/initiator/internal/deque"
	"srpd/initiator/internal/inspect"
	"srpd/initiator/internal/srp"
)

type phase uint8

const (
	serving phase = iota
	settling
	fencing
	replaying
)

type recovery struct {
	phase phase
	// fencePending: a write of unknown outcome may still land. Failing its request does not end that.
	fencePending bool
	// replayPending: the target may have lost its cache.
	replayPending bool
	replay        deque.Deque[*command]
	// former is the same LUN as it was last closed, until its writes have left the wire.
	former *Disk

	fenceAt       time.Duration // Not before, after a refusal.
	fenceRefusal  string
	fenceTimeouts int

	heldSince  time.Duration
	announced  bool
	failing    bool
	quietUntil time.Duration // For failed commands in the log.
	replays    uint64
}

func (d *Disk) recoveryPending() bool { return d.fencePending || d.replayPending }

func (d *Disk) unfenced() bool { return d.fencePending || len(d.writing) > 0 }

func (d *Disk) needFence() {
	d.fencePending = true
	d.needReplay()
	d.work.Soon()
}

func (d *Disk) needReplay() {
	if d.kept.Bytes() > 0 || slices.ContainsFunc(d.writing, func(w extent) bool { return w.command.keep }) {
		d.replayPending = true
		d.work.Soon()
	}
}

func (d *Disk) setPhase(next phase) {
	d.phase = next
	for _, p := range d.paths {
		p.unit.PauseQueries(next == fencing)
	}
}

func (d *Disk) recover() {
	for next := d.advance(); next != d.phase; next = d.advance() {
		if d.setPhase(next); next == serving {
			d.in.changed.Soon()
		}
	}
	if d.failing && !d.held() {
		d.watchHold(d.in.now())
	}
}

// advance does the work of the present phase, and returns the phase that follows.
func (d *Disk) advance() phase {
	switch d.phase {
	case serving:
		if d.recoveryPending() {
			return settling
		}
	case settling:
		return d.settle()
	case fencing: // The reset's outcome moves on.
	case replaying:
		if d.dispatch(&d.replay); d.recoveryPending() {
			d.cancelReplay()
			d.needReplay()
			return settling
		}
		if d.replay.Len() == 0 && len(d.writing) == 0 {
			d.wantFlush = true
			return serving
		}
	}
	return d.phase
}

func (d *Disk) settle() phase {
	for ; d.former != nil; d.former = d.former.former {
		if len(d.former.writing) > 0 {
			return settling
		}
	}
	var stuck *lunPath
	for _, p := range d.paths {
		if p.unit.Stuck() {
			stuck = p
		} else if p.commands > 0 || d.fencePending && p.unit.InFlight() > 0 { // A reset would swallow a query too.
			return settling
		}
	}
	// A path that has been given to another disk may still carry a write of this one.
	if slices.ContainsFunc(d.writing, func(w extent) bool { return !w.command.path.unit.Stuck() }) {
		return settling
	}
	switch {
	case stuck != nil:
		// Only a reset on their own channel frees its commands.
		fit := stuck.state == PathUp && d.settings.Fence != FenceNone
		if fit && !stuck.fresh() && d.in.now() < stuck.stuckAt+stuck.s.timeouts().Management() {
			stuck.examine(inspect.IdentityOnly)
			return settling
		}
		if !fit || !stuck.fresh() || !stuck.s.ch.CanManage() {
			stuck.s.ch.Fail(fmt.Errorf("commands to LUN %v are stuck, and it cannot be reset", stuck.lun))
			return settling
		}
		return d.fence(stuck)
	case d.fencePending && d.settings.Fence == FenceLUNReset:
		if d.in.now() >= d.fenceAt {
			if p := d.pick(); p != nil {
				return d.fence(p)
			}
		}
		return settling
	case d.replayPending:
		d.fencePending, d.replayPending = false, false
		d.planReplay()
		return replaying
	}
	d.fencePending = false
	return serving
}

// A reset is a LUN RESET. LIO answers it only when every older command of the LUN, from any
// connection, has left its backend.
type reset struct {
	channel.NoBuffer
	task channel.Task
	disk *Disk
	path *lunPath
}

func (d *Disk) fence(p *lunPath) phase {
	if d.fenceRefusal == "" {
		d.in.logf(LevelInfo, p.s, d, "resetting LUN %v to end commands of unknown outcome", p.lun)
	}
	r := &reset{disk: d, path: p}
	// Each new connection leaves the old one behind on a stuck target, so try ever more rarely.
	p.s.ch.Reset(&r.task, r, p.unit, p.s.settings.CommandTimeout<<min(d.fenceTimeouts, 4))
	return fencing
}

func (r *reset) Answered(ch *channel.Channel, m *srp.Message) {
	d, p := r.disk, r.path
	r.Unanswered(ch, false)
	if !channel.Succeeded(m) {
		if d.fenceRefusal == "" {
			d.fenceRefusal = fmt.Sprintf("the target refuses LUN RESET (code %d); if it cannot do one, set fence = \"none\"", m.Code)
			d.in.logf(LevelWarn, p.s, d, "%s", d.fenceRefusal)
		}
		if d.fenceAt = d.in.now() + retryLate; p.unit.Stuck() {
			ch.Fail(fmt.Errorf("commands to LUN %v are stuck, and the target refuses to reset it", p.lun))
		}
		return
	}
	p.fences++
	// A reset shows only that it ended what came before it on the path that is still the disk.
	if p.disk == d && p.state != PathRefused && p.state != PathMissing {
		d.fencePending = slices.ContainsFunc(d.paths, func(o *lunPath) bool { return o != p && o.unit.Stuck() })
	}
	d.fenceRefusal, d.fenceTimeouts = "", 0
	p.unit.SetStuck(false)
	ch.AbandonBefore(&r.task)
	// The inspections clear the reset's unit attentions.
	for _, o := range d.paths {
		if o.state == PathUp || o.state == PathChecking {
			o.revalidate()
		}
	}
}

func (r *reset) Unanswered(*channel.Channel, bool) {
	r.disk.setPhase(settling)
	r.disk.work.Soon()
}

func (r *reset) Overdue(ch *channel.Channel) {
	r.disk.fenceTimeouts++
	ch.Fail(fmt.Errorf("the target did not answer a reset of LUN %v", r.path.lun))
}

func (d *Disk) planReplay() {
	pieces := d.kept.Newest()
	for _, w := range pieces {
		c := &command{disk: d, op: OpWrite, offset: w.Offset, length: w.Length, buf: w.Buf.Retain()}
		if w.Zero {
			c.op = OpZero
		}
		d.replay.PushBack(c)
	}
	if len(pieces) > 0 {
		d.replays++
	}
}

func (d *Disk) cancelReplay() {
	for d.replay.Len() > 0 {
		d.replay.Pop().finish(nil)
	}
}

func (d *Disk) held() bool {
	return d.phase != serving || d.recoveryPending() || !slices.ContainsFunc(d.paths, (*lunPath).usable)
}

// watchHold times an outage, and ends the wait when it has outlasted the hold time.
func (d *Disk) watchHold(now time.Duration) {
	heldFor := now - d.heldSince
	switch {
	case !d.held():
		if d.announced {
			d.in.logf(LevelInfo, nil, d, "serving again after %v", heldFor.Round(100*time.Millisecond))
			d.in.changed.Soon()
		}
		d.heldSince, d.announced, d.failing = 0, false, false
	case d.heldSince == 0:
		d.heldSince = now
	case heldFor >= d.settings.Hold && !d.failing:
		d.in.logf(LevelWarn, nil, d, "failing I/O after %v: %s", d.settings.Hold, d.holdReason())
		d.failing, d.announced = true, true
		d.dropKept()
		d.work.Soon()
		d.in.changed.Soon()
	case heldFor >= time.Second && !d.announced:
		d.in.logf(LevelWarn, nil, d, "holding I/O: %s", d.holdReason())
		d.announced = true
		d.in.changed.Soon()
	}
}

func (d *Disk) holdReason() string {
	switch {
	case d.phase == fencing:
		return "waiting for the target to answer a LUN reset; its backend may be stuck"
	case !slices.ContainsFunc(d.paths, func(p *lunPath) bool { return p.usable() || p.unit.Stuck() }):
		for _, p := range d.paths {
			if p.reason != "" {
				return fmt.Sprintf("LUN %v is %s: %s", p.lun, p.state, p.reason)
			}
		}
		return "no path is up"
	case d.fenceRefusal != "":
		return d.fenceRefusal
	case d.phase == replaying:
		return "replaying unflushed writes"
	}
	return "waiting for commands in flight"
}
