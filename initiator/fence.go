package initiator

// A target keeps running the commands of a dead connection, so a write of unknown outcome could land
// on a newer one. LIO and SCST answer a LUN RESET only when every older command of the LUN has left
// the backend, and nothing narrower waits for those. A reset disturbs other hosts, and ends a SCSI-2
// reservation, so it is sent only for such a write, and only if this host may write.

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/channel"
	"srpd/initiator/internal/durable"
	"srpd/initiator/internal/srp"
	"srpd/transport"
)

var errKeptOut = errors.New("another host has reserved the LUN")

// A fence that is due stays so when the write's request fails.
type fence struct {
	due   durable.Fence
	since time.Duration
	// controllers are those that the writes were sent to. One head of a pair cannot wait for the other's.
	controllers []transport.GUID
	// former is the same LUN as it was last closed, until its writes have left the wire.
	former *Disk

	// resetBy is the path of a reset that has succeeded, until it has given its name again.
	resetBy  *lunPath
	resetTag descriptors.Tag
	retryAt  time.Duration
	obstacle string
	timeouts int
}

// needFence is for a write, or a flush that writes wait for, whose outcome on a path is unknown.
func (d *Disk) needFence(p *lunPath) { d.oweFence(durable.FenceAtOnce, p) }

func (d *Disk) oweFence(due durable.Fence, paths ...*lunPath) {
	f := &d.fence
	if due == durable.FenceNotDue {
		return
	}
	if f.due == durable.FenceNotDue {
		f.since = d.in.now()
	}
	f.due, f.resetBy = max(f.due, due), nil
	for _, p := range paths {
		if guid := p.s.target.IOCGUID; !slices.Contains(f.controllers, guid) {
			f.controllers = append(f.controllers, guid)
		}
	}
	d.recordFence()
	d.work.Soon()
}

// Fence says that another process may have left writes in flight, or unflushed. The LUN is flushed,
// and fenced before this host's next write.
func (d *Disk) Fence() {
	d.oweFence(durable.FenceBeforeWrite, d.paths...)
	d.noteUntracked()
	d.wantFlush()
}

// resetWanted reports whether I/O has to stop for a fence now.
func (d *Disk) resetWanted() bool {
	f := &d.fence
	wanted := f.due == durable.FenceAtOnce || d.preemptionAwaitsReset() ||
		f.due == durable.FenceBeforeWrite && !d.info.ReadOnly && (d.kept.suspect || d.queues.hasWrites())
	return wanted && !d.preempted() && d.in.now() >= f.retryAt
}

func (d *Disk) writesStillRun() bool {
	return d.policy.Fence == FenceLUNReset && slices.ContainsFunc(d.paths, func(p *lunPath) bool { return p.unit.HoldsWrites() })
}

// fenceIfKilled is what the next process would owe.
func (d *Disk) fenceIfKilled() durable.Fence {
	if len(d.queues.writing) > 0 || d.flush.state == flushSent && d.flush.forWrites || d.writesStillRun() {
		return durable.FenceAtOnce
	}
	return d.fence.due
}

func (d *Disk) recordFence() { d.record.SetFence(d.fenceIfKilled()) }

func (d *Disk) unfenced() bool { return d.fenceIfKilled() != durable.FenceNotDue }

// saveFence leaves a closed disk's need for one to the next disk of that ID.
func (d *Disk) saveFence() {
	if d.unfenced() {
		d.in.unfenced[d.info.ID] = d
	}
}

func (d *Disk) restoreFence() {
	if former := d.in.unfenced[d.info.ID]; former != nil {
		delete(d.in.unfenced, d.info.ID)
		d.oweFence(durable.FenceBeforeWrite)
		d.fence.former = former
	}
}

func (d *Disk) formerWritesEnded() bool {
	for f := &d.fence; f.former != nil; f.former = f.former.fence.former {
		if len(f.former.queues.writing) > 0 {
			return false
		}
	}
	return true
}

// putOffFence lets reads go on. Writes wait for the next try.
func (d *Disk) putOffFence(obstacle string) {
	f := &d.fence
	if obstacle != f.obstacle {
		d.in.logf(LevelWarn, nil, d, "cannot fence writes of unknown outcome: %s", obstacle)
		d.in.changed.Soon()
	}
	f.due, f.obstacle, f.retryAt = min(f.due, durable.FenceBeforeWrite), obstacle, d.in.now()+retryLate
}

// sendReset returns the phase that follows.
func (d *Disk) sendReset() phase {
	p := d.resetPath()
	if p == nil || !d.keysAreFresh() {
		return settling
	}
	if d.keptOut() {
		d.putOffFence(errKeptOut.Error())
		d.refuseWrites(errKeptOut)
		return serving
	}
	if d.fence.obstacle == "" {
		d.in.logf(LevelInfo, p.s, d, "resetting LUN %v to end writes of unknown outcome", p.lun)
	}
	d.noteCacheSetting(p)
	r := &reset{disk: d, path: p}
	// Each one that goes unanswered stays behind on the target, so try ever more rarely.
	p.s.ch.Reset(&r.task, r, p.unit, p.s.settings.CommandTimeout<<min(d.fence.timeouts, maxDoublings))
	return fencing
}

// resetPath prefers a controller that the writes went to. It returns nil if the reset has to wait.
func (d *Disk) resetPath() *lunPath {
	f := &d.fence
	if !slices.ContainsFunc(d.paths, (*lunPath).usable) {
		return d.stalledPath()
	}
	for len(f.controllers) > 0 {
		var best *lunPath
		coming := false
		for _, p := range d.paths {
			switch {
			case p.s.target.IOCGUID != f.controllers[0]:
			case p.usable() && (best == nil || !best.usable() || p.rank() < best.rank()),
				best == nil && p.state == PathNotReady && p.standing == matched && !p.s.stopping() && !p.unit.Stalled():
				best = p
			default:
				coming = coming || p.aboutToServe() || !p.s.Up() && !p.s.stopping() && p.s.failures == 0
			}
		}
		switch {
		case best != nil && best.takesCommand():
			return best
		case best != nil && best.usable(), (best != nil || coming) && d.in.now()-f.since < otherPathWait:
			return nil
		}
		d.giveUpController(f.controllers[0])
	}
	return d.pick(&command{op: OpFlush})
}

func (d *Disk) giveUpController(guid transport.GUID) {
	d.in.logf(LevelWarn, nil, d, "controller %v cannot be reached for a reset; a write that is stuck there may yet land", guid)
	d.fence.controllers = without(d.fence.controllers, guid)
}

// stalledPath is the last resort: a target that will not abort a command may yet end it for a reset.
func (d *Disk) stalledPath() *lunPath {
	for _, p := range d.paths {
		if p.state == PathUp && p.vetted() && !p.s.stopping() && p.unit.Stalled() && p.takesCommand() {
			return p
		}
	}
	return nil
}

// concludeReset reports whether it is known what came of the last one.
func (d *Disk) concludeReset() bool {
	f := &d.fence
	p := f.resetBy
	if p == nil {
		return true
	}
	if p.disk == d && p.state == PathChecking && !p.unit.Stalled() {
		return false
	}
	// A reset counts only on a path that is still the disk.
	if f.resetBy = nil; p.disk == d && p.standing == matched {
		d.noteReset(f.resetTag)
		if f.controllers = without(f.controllers, p.s.target.IOCGUID); len(f.controllers) == 0 {
			d.fence = fence{}
		}
	}
	return true
}

// A reset is a LUN RESET.
type reset struct {
	channel.NoBuffer
	task channel.Task
	disk *Disk
	path *lunPath
}

func (r *reset) Answered(ch *channel.Channel, m *srp.Message) {
	d, p := r.disk, r.path
	d.setPhase(settling)
	if !channel.Succeeded(m) {
		if p.state == PathNotReady {
			d.giveUpController(p.s.target.IOCGUID)
		} else {
			d.putOffFence(fmt.Sprintf("the target refuses LUN RESET (code %d); if it cannot do one, set fence = \"none\"", m.Code))
		}
		return
	}
	p.fences++
	if p.state == PathUp || p.state == PathChecking || p.state == PathNotReady {
		d.fence.resetBy, d.fence.resetTag = p, r.task.Tag()
	}
	d.fence.obstacle, d.fence.timeouts = "", 0
	ch.AbandonBefore(&r.task)
	// Its unit attentions can hide one for a lost cache. The inspections clear them.
	d.voidWrites()
	for _, o := range d.paths {
		if o.state == PathUp || o.state == PathChecking {
			o.revalidate()
		}
	}
}

func (r *reset) Unanswered(*channel.Channel, bool) { r.disk.setPhase(settling) }

func (r *reset) Overdue(ch *channel.Channel) {
	r.disk.fence.timeouts++
	if r.path.mayEndConnection() {
		ch.Fail(fmt.Errorf("the target did not answer a reset of LUN %v", r.path.lun))
		return
	}
	ch.Forget(&r.task)
	r.disk.setPhase(settling)
}
