package durable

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
	"srpd/initiator/internal/env"
	"srpd/initiator/internal/path"
	"srpd/initiator/internal/policy"
	"srpd/initiator/internal/queue"
	"srpd/initiator/internal/srp"
	"srpd/transport"
)

var errKeptOut = errors.New("another host has reserved the LUN")

// A Fencer is one disk's. A fence that is due stays so when the write's request fails.
type Fencer struct {
	g     *path.Group
	q     *queue.Queue
	keys  Keys
	store *Store
	fence
	cache cacheSetting
}

type fence struct {
	due   Fence
	since time.Duration
	// controllers are those that the writes were sent to. One head of a pair cannot wait for the other's.
	controllers []transport.GUID
	// former is the same LUN as it was last closed, until its writes have left the wire.
	former *Fencer

	// resetBy is the path of a reset that has succeeded, until it has given its name again.
	resetBy  *path.Path
	resetTag descriptors.Tag
	retryAt  time.Duration
	obstacle string
	timeouts int
}

// Owe is for a write, or a flush that writes wait for, whose outcome on some paths is unknown.
func (f *Fencer) Owe(due Fence, paths ...*path.Path) {
	if due == FenceNotDue {
		return
	}
	if f.due == FenceNotDue {
		f.since = f.g.Now()
	}
	f.due, f.resetBy = max(f.due, due), nil
	for _, p := range paths {
		f.addControllers(p.Session.Target().IOCGUID)
	}
	f.Record()
	f.g.Wake()
}

func (f *Fencer) addControllers(guids ...transport.GUID) {
	for _, guid := range guids {
		if !slices.Contains(f.controllers, guid) {
			f.controllers = append(f.controllers, guid)
		}
	}
}

// ChannelLost is for a path whose commands will come back unanswered.
func (f *Fencer) ChannelLost(p *path.Path) {
	if p.Unit.HoldsWrites() || f.q.WritingOn(p) {
		f.store.OutcomeUnknown(p)
	}
}

// AtOnce reports whether a reset is about to be sent.
func (f *Fencer) AtOnce() bool { return f.due == FenceAtOnce }

// Obstacle says why a fence that is due has been put off, and since when it has been due.
func (f *Fencer) Obstacle() (why string, since time.Duration) { return f.obstacle, f.since }

// Wanted reports whether I/O has to stop for a fence now.
func (f *Fencer) Wanted() bool {
	wanted := f.due == FenceAtOnce || f.keys.AwaitsReset() ||
		f.due == FenceBeforeWrite && !f.g.Info.ReadOnly && (f.store.kept.suspect || f.q.HasWrites())
	return wanted && !f.keys.Preempted() && f.g.Now() >= f.retryAt
}

// WritesStillRun reports whether the target has writes that it could not abort.
func (f *Fencer) WritesStillRun() bool {
	return f.g.Policy.Fence == policy.FenceLUNReset && f.g.Any(func(p *path.Path) bool { return p.Unit.HoldsWrites() })
}

// ifKilled is what the next process would owe.
func (f *Fencer) ifKilled() Fence {
	if f.q.Writing() || f.store.flush.state == flushSent && f.store.flush.forWrites || f.WritesStillRun() {
		return FenceAtOnce
	}
	return f.due
}

// Record tells the next process.
func (f *Fencer) Record() { f.store.record.SetFence(f.ifKilled()) }

// Unfenced reports whether a write may yet land.
func (f *Fencer) Unfenced() bool { return f.ifKilled() != FenceNotDue }

// Succeed takes over the need for a fence from the same LUN as it was last closed.
func (f *Fencer) Succeed(former *Fencer) {
	f.Owe(FenceBeforeWrite)
	f.former = former
}

func (f *Fencer) formerWritesEnded() bool {
	for ; f.former != nil; f.former = f.former.former {
		if f.former.q.Writing() {
			return false
		}
		f.addControllers(f.former.controllers...)
	}
	return true
}

// Settle waits until nothing is in flight, and then sends a reset if one is wanted. It returns Serving
// if nothing stands in the way of reads.
func (f *Fencer) Settle() path.Phase {
	if !f.formerWritesEnded() || !f.concludeReset() {
		return path.Settling
	}
	resetDue := f.Wanted() && (f.g.Policy.Fence == policy.FenceLUNReset || f.keys.AwaitsReset())
	// A path that has been given to another disk may still carry a write of this one.
	if f.q.Writing() || f.g.Any(func(p *path.Path) bool {
		return p.Traffic.Commands > 0 || resetDue && p.Unit.InFlight() > 0 && !p.Unit.Stalled() // A reset would swallow a query too.
	}) {
		return path.Settling
	}
	if resetDue {
		return f.sendReset()
	}
	if f.Wanted() {
		f.fence = fence{}
	}
	if f.WritesStillRun() {
		return path.Settling
	}
	return path.Serving
}

// putOff lets reads go on. Writes wait for the next try.
func (f *Fencer) putOff(obstacle string) {
	if obstacle != f.obstacle {
		f.g.Logf(env.Warn, "cannot fence writes of unknown outcome: %s", obstacle)
		f.g.Changed.Soon()
	}
	f.due, f.obstacle, f.retryAt = min(f.due, FenceBeforeWrite), obstacle, f.g.Now()+env.RetryLate
}

// sendReset returns the phase that follows.
func (f *Fencer) sendReset() path.Phase {
	p := f.resetPath()
	if p == nil || !f.keys.KeysAreFresh() {
		return path.Settling
	}
	if f.keys.KeptOut() {
		f.putOff(errKeptOut.Error())
		f.store.RefuseWrites(errKeptOut)
		return path.Serving
	}
	if f.obstacle == "" {
		p.Logf(env.Info, "resetting LUN %v to end writes of unknown outcome", p.LUN)
	}
	f.noteCacheSetting(p)
	r := &reset{f: f, path: p}
	// Each one that goes unanswered stays behind on the target, so try ever more rarely.
	p.Channel().Reset(&r.task, r, p.Unit, timeouts(p.Session.Settings().CommandTimeout).After(f.timeouts+1))
	return path.Fencing
}

// resetPath prefers a controller that the writes went to. It returns nil if the reset has to wait.
func (f *Fencer) resetPath() *path.Path {
	if !f.g.Any((*path.Path).Usable) {
		return f.g.StalledPath()
	}
	for len(f.controllers) > 0 {
		var best *path.Path
		coming := false
		for _, p := range f.g.Paths {
			switch {
			case p.Session.Target().IOCGUID != f.controllers[0]:
			case p.Usable() && (best == nil || !best.Usable() || p.Rank() < best.Rank()),
				best == nil && p.State() == path.NotReady && p.Standing() == path.Matched && !p.Session.Stopping() && !p.Unit.Stalled():
				best = p
			default:
				coming = coming || p.AboutToServe() || p.Session.Returning()
			}
		}
		switch {
		case best != nil && best.TakesCommand():
			return best
		case best != nil && best.Usable(), (best != nil || coming) && f.g.Now()-f.since < path.OtherPathWait:
			return nil
		}
		f.giveUpController(f.controllers[0])
	}
	return f.g.Pick((*path.Path).Usable)
}

func (f *Fencer) giveUpController(guid transport.GUID) {
	f.g.Logf(env.Warn, "controller %v cannot be reached for a reset; a write that is stuck there may yet land", guid)
	f.controllers = env.Without(f.controllers, guid)
}

// concludeReset reports whether it is known what came of the last one.
func (f *Fencer) concludeReset() bool {
	p := f.resetBy
	if p == nil {
		return true
	}
	if p.Group() == f.g && p.State() == path.Checking && !p.Unit.Stalled() {
		return false
	}
	// A reset counts only on a path that is still the disk.
	f.resetBy = nil
	if p.Group() == f.g && p.Standing() == path.Matched {
		f.keys.ResetDone(f.resetTag)
		f.controllers = env.Without(f.controllers, p.Session.Target().IOCGUID)
		if len(f.controllers) == 0 {
			f.fence = fence{}
		}
	}
	return true
}

// A reset is a LUN RESET.
type reset struct {
	channel.NoBuffer
	task channel.Task
	f    *Fencer
	path *path.Path
}

func (r *reset) Answered(ch *channel.Channel, m *srp.Message) {
	f, p := r.f, r.path
	f.g.SetPhase(path.Settling)
	if !channel.Succeeded(m) {
		if p.State() == path.NotReady {
			f.giveUpController(p.Session.Target().IOCGUID)
		} else {
			f.putOff(fmt.Sprintf("the target refuses LUN RESET (code %d); if it cannot do one, set fence = \"none\"", m.Code))
		}
		return
	}
	p.Traffic.Resets++
	if p.Live() || p.State() == path.NotReady {
		f.resetBy, f.resetTag = p, r.task.Tag()
	}
	f.obstacle, f.timeouts = "", 0
	ch.AbandonBefore(&r.task)
	// Its unit attentions can hide one for a lost cache. The inspections clear them.
	f.store.voidWrites()
	if f.g.Info.WriteCache { // What those writes have left in the cache must not be sampled.
		f.store.flush.wanted, f.store.flush.next.fenced = true, true
	}
	for _, o := range f.g.Paths {
		if o.Live() {
			o.Revalidate()
		}
	}
}

func (r *reset) Unanswered(*channel.Channel, bool) { r.f.g.SetPhase(path.Settling) }

func (r *reset) Overdue(ch *channel.Channel) {
	r.f.timeouts++
	if r.path.MayEndConnection() {
		ch.Fail(fmt.Errorf("the target did not answer a reset of LUN %v", r.path.LUN))
		return
	}
	ch.Forget(&r.task)
	r.f.g.SetPhase(path.Settling)
}
