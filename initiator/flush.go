package initiator

// A flush succeeds only if every write answered before it is durable. A disk runs one SYNCHRONIZE
// CACHE at a time, for all the requests that wait for one, and believes it only if no fault came near.

import (
	"slices"
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/deque"
)

const (
	// flushWhenIdle is how long after its last write a disk flushes by itself.
	flushWhenIdle = time.Second
	// maxDoublings bounds the timeout of a flush or a reset that keeps timing out.
	maxDoublings = 4
)

type flushState uint8

const (
	flushIdle flushState = iota
	flushSent
	// flushAnswered waits for the answers that it may have overtaken: an older command of its path may
	// have taken the power-on attention, and a FUA write on any path the error.
	flushAnswered
)

type flusher struct {
	state   flushState
	command command
	wanted  bool // By the disk itself.

	waiting deque.Deque[*Request] // For the next.
	covered deque.Deque[*Request] // For the one under way,
	// which covers so much of the log, and perhaps writes that are not in it.
	coveredTo       int
	coversUntracked bool

	answeredAfter descriptors.Tag // The last that was sent before its answer came.

	awaitedSince time.Duration
	urgent       bool // More than writes have waited for it.
	timedOut     bool
	timeouts     int // In a row.
}

// Flush has the target store what its cache holds, for the caller's own sake. Unlike a request, it
// replays no missing write and does not report a loss that is already known.
func (d *Disk) Flush(done func(error)) {
	f := &ownFlush{done: done}
	f.request = &Request{disk: d, waiter: f, own: true}
	switch _, err := f.request.Begin(OpFlush, 0, 0, false); {
	case err != nil, d.preempted(), d.cache.kept.Len() == 0 && !d.cache.untracked && d.flush.state == flushIdle && !d.info.WriteCache:
		d.in.sched.Defer(func() { done(err) })
	default:
		f.request.Start()
	}
}

type ownFlush struct {
	request *Request
	done    func(error)
}

func (f *ownFlush) Ready()         {}
func (f *ownFlush) Done(err error) { f.done(err) }

func (d *Disk) awaitFlush(r *Request) {
	d.flush.waiting.PushBack(r)
	d.work.Soon()
}

// flushAwaited reports whether a user of the disk is waiting for a flush.
func (d *Disk) flushAwaited() bool {
	byUser := func(r *Request) bool { return !r.own }
	return d.flush.waiting.Any(byUser) || d.flush.covered.Any(byUser)
}

func (d *Disk) wantFlush() { d.flush.wanted = true }

func (d *Disk) wantIdleFlush() { d.flush.wanted = d.flush.wanted || d.flush.state == flushIdle }

func (d *Disk) tickFlush(now time.Duration) {
	if d.cache.kept.Len() > 0 && now-d.cache.keptAt >= flushWhenIdle {
		d.wantIdleFlush()
	}
	if f := &d.flush; f.state == flushSent {
		f.timedOut = f.timedOut || d.flushTooSlow(now)
	}
}

func (d *Disk) flushDue() bool {
	f, kept := &d.flush, &d.cache.kept
	wanted := f.wanted || kept.Bytes() >= d.keptLimit()/2 || kept.Len() >= maxKeptWrites/2
	return f.state == flushIdle && !d.preempted() && (f.waiting.Len() > 0 || wanted && d.cache.rewriteBy == 0)
}

func (d *Disk) startFlush() {
	if !d.flushDue() || d.recoveryPending() {
		return
	}
	f := &d.flush
	c := &f.command
	c.disk, c.op = d, OpFlush
	// The trouble of a flush that failed outlasts the replay which follows it.
	f.waiting, f.covered, f.coveredTo = f.covered, f.waiting, d.cache.kept.Len()
	if c.trouble != nil && c.outOfPaths() {
		return
	}
	if p := d.pick(c); p == nil || !c.send(p) {
		f.waiting, f.covered = f.covered, f.waiting
		return
	}
	f.state, f.wanted, f.awaitedSince, f.urgent, f.timedOut = flushSent, false, 0, false, false
	f.coversUntracked = d.coverUntracked()
	d.proof.witnesses.FlushStarted()
}

// flushTooSlow says whether to abort the flush. A backend may take minutes over one, and an abort
// would stall reads and only start it again. So it has as long as nothing waits for it, the longest
// timeout while only writes do, and otherwise one that doubles each time.
func (d *Disk) flushTooSlow(now time.Duration) bool {
	f, q := &d.flush, &d.queues
	// It may hold the only place in the LUN's queue.
	longAgo := now - min(d.policy.CommandTimeout, d.policy.Hold)/2
	stuck := func(queue *deque.Deque[*command]) bool {
		return queue.Len() > 0 && queue.Front().request.began < longAgo
	}
	f.urgent = f.urgent || f.covered.Len()+f.waiting.Len() > 0 || d.held() || stuck(&q.reads) || stuck(&q.retries)
	if f.awaitedSince == 0 && (f.urgent || d.admission.waiting() || d.keptFull() || stuck(&q.writes)) {
		f.awaitedSince = now
	}
	doublings := maxDoublings
	if f.urgent {
		doublings = min(f.timeouts, maxDoublings)
	}
	return f.awaitedSince != 0 && now-f.awaitedSince >= d.policy.CommandTimeout<<doublings
}

func (d *Disk) flushAnswered() {
	d.flush.state, d.flush.timeouts, d.flush.answeredAfter = flushAnswered, 0, d.in.lastTag
	d.endFlush()
}

// voidFlush has the flush that was under way done again.
func (d *Disk) voidFlush() {
	f := &d.flush
	if f.timedOut {
		f.timeouts++
	}
	d.flushOver(false)
	f.wanted = true
	for f.waiting.Len() > 0 {
		f.covered.PushBack(f.waiting.Pop())
	}
	f.waiting, f.covered = f.covered, f.waiting
}

func (d *Disk) flushOver(stored bool) {
	f := &d.flush
	if f.coversUntracked && !stored {
		d.uncoverUntracked()
	}
	f.state, f.coversUntracked, f.timedOut = flushIdle, false, false
	d.work.Soon()
}

// endFlush believes an answered flush, once it can.
func (d *Disk) endFlush() {
	f := &d.flush
	switch p := f.command.path; {
	case f.state != flushAnswered:
	case d.cache.suspect || p.disk != d || !p.link.intact:
		d.voidFlush()
	case slices.ContainsFunc(d.queues.writing, func(w extent) bool {
		return w.command.flushes() && w.command.task.Tag() <= f.answeredAfter && (f.coveredTo > 0 || f.coversUntracked)
	}):
	case p.s.ch.AnsweredBefore(p.unit, f.command.task.Tag()):
		d.proof.witnesses.Flushed()
		d.concludeFlush(nil)
	}
}

// flushGivenUp is for a flush that every path has failed.
func (d *Disk) flushGivenUp(err error) {
	if d.cache.kept.Bytes() > 0 && d.flush.coveredTo > 0 {
		d.lose("the target failed a " + err.Error())
	} else if d.flush.covered.Len() == 0 {
		d.complain(err)
	}
	d.concludeFlush(err)
}

func (d *Disk) concludeFlush(err error) {
	f := &d.flush
	d.forgetKept(f.coveredTo)
	d.flushOver(err == nil)
	f.command, f.coveredTo, f.wanted = command{}, 0, f.wanted && err == nil
	lost := d.loss.stands()
	for f.covered.Len() > 0 {
		r, outcome := f.covered.Pop(), err
		if r.op == OpFlush && !r.own && lost {
			d.lossReported()
			if outcome == nil {
				outcome = ErrLost
			}
		}
		r.finish(outcome)
	}
}

// keptForgotten says that the flush under way no longer covers any of the log.
func (d *Disk) keptForgotten() { d.flush.coveredTo = 0 }

func (d *Disk) failFlushes(before time.Duration, err error) {
	for queue, n := &d.flush.waiting, d.flush.waiting.Len(); n > 0 && queue.Front().began < before; n-- {
		queue.Pop().finish(err)
	}
}
