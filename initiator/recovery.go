package initiator

// Recovery is one state machine for each disk. While a fence or a check of the cache is pending, the
// disk sends no request's command on any path.
//
//	serving    → settling    something is pending
//	settling   → fencing     nothing is in flight, a fence is pending, and a proven path is up
//	fencing    → settling    the LUN RESET has ended; FUNCTION COMPLETE clears the fence, once that
//	                         path has given the disk's name again
//	settling   → verifying   the cache is suspect: kept writes are read back, if the rule says so
//	settling   → consulting  writes are missing, and this host wants to write or flush, or has yet to ask
//	verifying  → consulting  some read back different
//	verifying  → replaying   none did
//	consulting → replaying   it is known whether they may be replayed
//	replaying  → serving     every replay has been answered; a flush follows
//	settling   → serving     nothing is pending after all
//
// A new fault sends the last three back to settling.

import (
	"fmt"
	"slices"
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/channel"
	"srpd/initiator/internal/srp"
)

type phase uint8

const (
	serving phase = iota
	settling
	fencing
	verifying
	consulting
	replaying
)

// A fenceNeed says whether a write of unknown outcome may still land. Failing its request does not end that.
type fenceNeed uint8

const (
	fenceNotNeeded fenceNeed = iota
	// fenceIfWritable is for a read-only disk, which may have been writable when an earlier process died.
	fenceIfWritable
	fencePending
)

type recovery struct {
	phase phase
	fence fenceNeed
	// former is the same LUN as it was last closed, until its writes have left the wire.
	former *Disk

	// resetBy is the path of a reset that has succeeded, until it has given its name again.
	resetBy  *lunPath
	resetTag descriptors.Tag
	resetAt  time.Duration // Not before, after a refusal.
	refusal  string
	timeouts int
}

func (d *Disk) fenceDue() bool {
	return (d.recovery.fence == fencePending || d.recovery.fence == fenceIfWritable && !d.info.ReadOnly ||
		d.preemptionAwaitsReset()) && !d.preempted()
}

func (d *Disk) recoveryPending() bool { return d.fenceDue() || d.cache.suspect || d.missingDue() }

func (d *Disk) writesStillRun() bool {
	return d.policy.Fence == FenceLUNReset && slices.ContainsFunc(d.paths, func(p *lunPath) bool { return p.unit.HoldsWrites() })
}

func (d *Disk) unfenced() bool {
	return d.recovery.fence != fenceNotNeeded || len(d.queues.writing) > 0 || d.writesStillRun()
}

func (d *Disk) needFence() {
	d.recovery.fence, d.recovery.resetBy = fencePending, nil
	d.work.Soon()
}

func (d *Disk) needFenceIfWritable() { d.recovery.fence = max(d.recovery.fence, fenceIfWritable) }

// bequeathFence leaves a closed disk's need for one to the next disk of that ID.
func (d *Disk) bequeathFence() {
	if d.unfenced() {
		d.in.unfenced[d.info.ID] = d
	}
}

func (d *Disk) inheritFence() {
	if d.recovery.former = d.in.unfenced[d.info.ID]; d.recovery.former != nil {
		delete(d.in.unfenced, d.info.ID)
		d.needFence()
	}
}

func (d *Disk) setPhase(next phase) {
	if d.recovery.phase = next; next == serving {
		d.in.changed.Soon()
	}
	for _, p := range d.paths {
		p.unit.PauseQueries(next == fencing)
	}
	d.work.Soon()
}

func (d *Disk) recover() {
	for next := d.advance(); next != d.recovery.phase; next = d.advance() {
		d.setPhase(next)
	}
}

// advance does the work of the present phase, and returns the phase that follows.
func (d *Disk) advance() phase {
	if d.recovery.phase == serving && d.rewriteDue() {
		d.suspectCache()
	}
	switch now := d.recovery.phase; {
	case now == serving && d.recoveryPending():
		return settling
	case now == settling:
		return d.settle()
	case now == serving, now == fencing: // The reset's outcome moves on.
		return now
	case d.fenceDue() || d.cache.suspect:
		d.cancelReplay()
		d.suspectCache()
		return settling
	case now == verifying:
		return d.verify()
	case now == consulting:
		return d.consult()
	}
	return d.replayKept()
}

func (d *Disk) settle() phase {
	r := &d.recovery
	for ; r.former != nil; r.former = r.former.recovery.former {
		if len(r.former.queues.writing) > 0 {
			return settling
		}
	}
	if p := r.resetBy; p != nil {
		if p.disk == d && p.state == PathChecking && !p.unit.Stalled() {
			return settling
		}
		// A reset counts only on a path that is still the disk.
		if r.resetBy = nil; p.disk == d && p.standing == matched {
			r.fence = fenceNotNeeded
			d.noteReset(r.resetTag)
		}
	}
	resetDue := d.fenceDue() && (d.policy.Fence == FenceLUNReset || d.preemptionAwaitsReset())
	// A path that has been given to another disk may still carry a write of this one.
	if len(d.queues.writing) > 0 || slices.ContainsFunc(d.paths, func(p *lunPath) bool {
		return p.traffic.commands > 0 || resetDue && p.unit.InFlight() > 0 && !p.unit.Stalled() // A reset would swallow a query too.
	}) {
		return settling
	}
	if resetDue {
		return d.sendReset()
	}
	if d.fenceDue() {
		r.fence = fenceNotNeeded
	}
	switch {
	case d.writesStillRun():
		return settling
	case d.cache.suspect && d.anchor() == nil:
		return settling
	case d.cache.suspect:
		return d.startVerifying()
	case d.missingDue():
		return d.startConsulting()
	}
	return serving
}

// A reset is a LUN RESET. LIO and SCST answer it only when every older command of the LUN, from any
// connection, has left the backend.
type reset struct {
	channel.NoBuffer
	task channel.Task
	disk *Disk
	path *lunPath
}

func (d *Disk) sendReset() phase {
	if d.in.now() < d.recovery.resetAt {
		return settling
	}
	p := d.pick(&command{op: OpFlush})
	if p == nil && !slices.ContainsFunc(d.paths, (*lunPath).anchors) {
		// A target that will not abort a command may yet end it for a reset.
		if i := slices.IndexFunc(d.paths, func(p *lunPath) bool {
			return p.state == PathUp && p.proof.state == proven && !p.s.stopping() && p.unit.Stalled() && p.takesCommand()
		}); i >= 0 {
			p = d.paths[i]
		}
	}
	if p == nil || !d.mayReset() {
		return settling
	}
	if d.recovery.refusal == "" {
		d.in.logf(LevelInfo, p.s, d, "resetting LUN %v to end writes of unknown outcome", p.lun)
	}
	r := &reset{disk: d, path: p}
	// Each one that goes unanswered stays behind on the target, so try ever more rarely.
	p.s.ch.Reset(&r.task, r, p.unit, p.s.settings.CommandTimeout<<min(d.recovery.timeouts, maxDoublings))
	return fencing
}

func (r *reset) Answered(ch *channel.Channel, m *srp.Message) {
	d, p := r.disk, r.path
	d.setPhase(settling)
	if !channel.Succeeded(m) {
		if d.recovery.refusal == "" {
			d.recovery.refusal = fmt.Sprintf("the target refuses LUN RESET (code %d); if it cannot do one, set fence = \"none\"", m.Code)
			d.in.logf(LevelWarn, p.s, d, "%s", d.recovery.refusal)
		}
		d.recovery.resetAt = d.in.now() + retryLate
		return
	}
	p.fences++
	if p.state == PathUp || p.state == PathChecking || p.state == PathNotReady {
		d.recovery.resetBy, d.recovery.resetTag = p, r.task.Tag()
	}
	d.recovery.refusal, d.recovery.timeouts = "", 0
	ch.AbandonBefore(&r.task)
	// Its unit attentions can hide one for a lost cache. The inspections clear them.
	d.suspectCache()
	for _, o := range d.paths {
		if o.state == PathUp || o.state == PathChecking {
			o.revalidate()
		}
	}
}

func (r *reset) Unanswered(*channel.Channel, bool) { r.disk.setPhase(settling) }

func (r *reset) Overdue(ch *channel.Channel) {
	r.disk.recovery.timeouts++
	if r.path.mayEndConnection() {
		ch.Fail(fmt.Errorf("the target did not answer a reset of LUN %v", r.path.lun))
		return
	}
	ch.Forget(&r.task)
	r.disk.setPhase(settling)
}
