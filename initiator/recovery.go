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
	// owesFence: a write of unknown outcome may still land. Failing its request does not end that.
	owesFence bool
	// owesReplay: the target may have lost its cache.
	owesReplay bool
	replay     deque[*command]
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

func (d *Disk) owes() bool { return d.owesFence || d.owesReplay }

func (d *Disk) unfenced() bool { return d.owesFence || len(d.writing) > 0 }

func (d *Disk) oweFence() {
	d.owesFence = true
	d.oweReplay()
	d.work.soon()
}

func (d *Disk) oweReplay() {
	if d.kept.bytes > 0 || slices.ContainsFunc(d.writing, func(w extent) bool { return w.command.keep }) {
		d.owesReplay = true
		d.work.soon()
	}
}

func (d *Disk) recover() {
	for next := d.advance(); next != d.phase; next = d.advance() {
		if d.phase = next; next == serving {
			d.in.changed.soon()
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
		if d.owes() {
			return settling
		}
	case settling:
		return d.settle()
	case fencing: // The reset's outcome moves on.
	case replaying:
		if d.dispatch(&d.replay); d.owes() {
			d.cancelReplay()
			d.oweReplay()
			return settling
		}
		if d.replay.n == 0 && len(d.writing) == 0 {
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
	var stuck *path
	for _, p := range d.paths {
		if p.stuck {
			stuck = p
		} else if p.commands > 0 || d.owesFence && p.inFlight > 0 { // A reset would swallow a query too.
			return settling
		}
	}
	// A path that has been given to another disk may still carry a write of this one.
	if slices.ContainsFunc(d.writing, func(w extent) bool { return !w.command.path.stuck }) {
		return settling
	}
	switch {
	case stuck != nil:
		// Only a reset on their own channel frees its commands.
		fit := stuck.state == PathUp && d.settings.Fence != FenceNone
		if fit && !stuck.fresh() && d.in.now() < stuck.stuckAt+stuck.s.settings.patience() {
			stuck.examine(identityOnly)
			return settling
		}
		if !fit || !stuck.fresh() || stuck.s.ch.room(management) == 0 {
			stuck.s.ch.fail(fmt.Errorf("commands to LUN %v are stuck, and it cannot be reset", stuck.lun))
			return settling
		}
		return d.fence(stuck)
	case d.owesFence && d.settings.Fence == FenceLUNReset:
		if d.in.now() >= d.fenceAt {
			if p := d.pick(); p != nil {
				return d.fence(p)
			}
		}
		return settling
	case d.owesReplay:
		d.owesFence, d.owesReplay = false, false
		d.planReplay()
		return replaying
	}
	d.owesFence = false
	return serving
}

// A reset is a LUN RESET. LIO answers it only when every older command of the LUN, from any
// connection, has left its backend.
type reset struct {
	task
	bare
	disk *Disk
}

func (d *Disk) fence(p *path) phase {
	if d.fenceRefusal == "" {
		d.in.logf(LevelInfo, p.s, d, "resetting LUN %v to end commands of unknown outcome", p.lun)
	}
	r := &reset{disk: d}
	// Each new connection leaves the old one behind on a stuck target, so try ever more rarely.
	p.s.ch.manage(&r.task, r, p, srp.LUNReset, 0, p.s.settings.CommandTimeout<<min(d.fenceTimeouts, 4))
	return fencing
}

func (r *reset) answered(ch *channel, m *srp.Message) {
	d, p := r.disk, r.path
	r.unanswered(ch, false)
	if !succeeded(m) {
		if d.fenceRefusal == "" {
			d.fenceRefusal = fmt.Sprintf("the target refuses LUN RESET (code %d); if it cannot do one, set fence = \"none\"", m.Code)
			d.in.logf(LevelWarn, p.s, d, "%s", d.fenceRefusal)
		}
		if d.fenceAt = d.in.now() + retryLate; p.stuck {
			ch.fail(fmt.Errorf("commands to LUN %v are stuck, and the target refuses to reset it", p.lun))
		}
		return
	}
	p.fences++
	// A reset shows only that it ended what came before it on the path that is still the disk.
	if p.disk == d && p.state != PathRefused && p.state != PathMissing {
		d.owesFence = slices.ContainsFunc(d.paths, func(o *path) bool { return o != p && o.stuck })
	}
	d.fenceRefusal, d.fenceTimeouts = "", 0
	p.stuck = false
	// The target sends no response for the commands that it ended, but does for those sent since.
	var later []*send
	for s := ch.sent.RemoveLUNHead(p.wire); s != nil; s = ch.sent.RemoveLUNHead(p.wire) {
		if s.Tag > r.tag || !ch.up {
			later = append(later, s)
		} else {
			ch.abandon(s, true)
		}
	}
	for _, s := range later {
		ch.sent.Add(s)
	}
	// The surveys clear the reset's unit attentions.
	for _, o := range d.paths {
		if o.state == PathUp || o.state == PathChecking {
			o.doubt()
		}
	}
}

func (r *reset) unanswered(*channel, bool) {
	r.disk.phase = settling
	r.disk.work.soon()
}

func (r *reset) overdue(ch *channel) {
	r.disk.fenceTimeouts++
	ch.fail(fmt.Errorf("the target did not answer a reset of LUN %v", r.path.lun))
}

func (d *Disk) planReplay() {
	pieces := d.kept.newest()
	for _, w := range pieces {
		c := &command{disk: d, op: OpWrite, offset: w.offset, length: w.length, buf: w.buf.retain()}
		if c.owner = c; w.zero {
			c.op = OpZero
		}
		d.replay.pushBack(c)
	}
	if len(pieces) > 0 {
		d.replays++
	}
}

func (d *Disk) cancelReplay() {
	for d.replay.n > 0 {
		d.replay.pop().finish(nil)
	}
}

func (d *Disk) held() bool {
	return d.phase != serving || d.owes() || !slices.ContainsFunc(d.paths, (*path).usable)
}

// watchHold times an outage, and ends the wait when it has outlasted the hold time.
func (d *Disk) watchHold(now time.Duration) {
	heldFor := now - d.heldSince
	switch {
	case !d.held():
		if d.announced {
			d.in.logf(LevelInfo, nil, d, "serving again after %v", heldFor.Round(100*time.Millisecond))
			d.in.changed.soon()
		}
		d.heldSince, d.announced, d.failing = 0, false, false
	case d.heldSince == 0:
		d.heldSince = now
	case heldFor >= d.settings.Hold && !d.failing:
		d.in.logf(LevelWarn, nil, d, "failing I/O after %v: %s", d.settings.Hold, d.holdReason())
		d.failing, d.announced = true, true
		d.dropKept()
		d.work.soon()
		d.in.changed.soon()
	case heldFor >= time.Second && !d.announced:
		d.in.logf(LevelWarn, nil, d, "holding I/O: %s", d.holdReason())
		d.announced = true
		d.in.changed.soon()
	}
}

func (d *Disk) holdReason() string {
	switch {
	case d.phase == fencing:
		return "waiting for the target to answer a LUN reset; its backend may be stuck"
	case !slices.ContainsFunc(d.paths, func(p *path) bool { return p.usable() || p.stuck }):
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
