package initiator

// A disk runs one SYNCHRONIZE CACHE at a time, because Linux reports a failed write-back to only one.
// It serves the writes that wait on its path (commit.go), and all that were answered early. A client's
// flush needs a command only for the latter.

import (
	"fmt"
	"slices"
	"time"

	"srpd/initiator/internal/deque"
	"srpd/initiator/internal/scsi"
)

// maxDoublings bounds the timeout of a flush or a reset that keeps timing out.
const maxDoublings = 4

type flushState uint8

const (
	flushIdle flushState = iota
	flushSent
	// flushAnswered waits for older commands of its path, one of which may have taken a power-on attention.
	flushAnswered
)

// A backlog is what has been answered without a flush.
type backlog struct {
	entries int // Of the log.
	// untracked writes are in the cache on trust, so a failed flush loses them.
	untracked bool
	// incidental ones lose nothing that was promised: trims, and writes to a cache that was said to be off.
	incidental bool
}

type flusher struct {
	state   flushState
	command command
	wanted  bool // By the disk itself.

	// Client flushes that wait for the next command, and for the one under way.
	waiting, covered deque.Deque[*Request]
	// next is for the next command, but for its entries. covers is that of the one under way.
	next, covers backlog

	// forWrites says that it could take the one report of a write's failure.
	forWrites bool

	awaitedSince time.Duration
	urgent       bool // A client has asked for something to be stored.
	timedOut     bool
	timeouts     int // In a row.
}

// Flush has the target store what was answered early, for the caller's own sake. Unlike a request, it
// does not report a loss that is already known.
func (d *Disk) Flush(done func(error)) {
	f := &ownFlush{done: done}
	f.request = &Request{disk: d, waiter: f, own: true}
	if _, err := f.request.Begin(OpFlush, 0, 0, false); err != nil || d.preempted() || !d.hasBacklog() {
		d.in.sched.Defer(func() { done(err) })
		return
	}
	f.request.Start()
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

func (d *Disk) wantFlush() {
	d.flush.wanted, d.flush.next.incidental = true, true
	d.work.Soon()
}

func (d *Disk) noteUntracked() {
	d.flush.next.untracked = true
	d.record.SetUntracked(true)
}

func (d *Disk) hasBacklog() bool {
	return d.record.Log.Len() > 0 || d.flush.next != backlog{} || d.flush.covers != backlog{}
}

// allStored reports whether all that this host has written is on the medium, so that a read shows what is.
func (d *Disk) allStored() bool {
	return !d.unfenced() && len(d.commits.waiting) == 0 && d.record.Log.Len() == 0 && !d.record.Untracked() &&
		!d.record.Lost() && d.flush.state == flushIdle && !d.flush.wanted
}

// backlogDue reports whether a flush is needed for more than the writes that wait.
func (d *Disk) backlogDue() bool {
	return d.flush.waiting.Len() > 0 && d.hasBacklog() || d.flush.wanted || d.record.Log.HalfFull()
}

func (d *Disk) flushDue() bool {
	return d.flush.state == flushIdle && !d.preempted() && (len(d.commits.waiting) > 0 || d.backlogDue())
}

func (d *Disk) startFlush() {
	f := &d.flush
	if f.waiting.Len() > 0 && !d.preempted() && !d.hasBacklog() {
		d.answerFlushes(&f.waiting, nil)
	}
	if !d.flushDue() || d.recoveryPending() {
		return
	}
	c := &f.command
	c.disk, c.op = d, OpFlush
	f.waiting, f.covered = f.covered, f.waiting
	f.covers, f.next = f.next, backlog{}
	f.covers.entries = d.record.Log.Len()
	// The trouble of a flush that failed outlasts the replay which follows it.
	if c.trouble != nil && c.outOfPaths() {
		return
	}
	if p := d.flushPath(); p == nil || !c.send(p) {
		d.uncover()
		return
	}
	f.state, f.wanted, f.awaitedSince, f.urgent, f.timedOut = flushSent, false, 0, false, false
	f.forWrites = d.writesAwaitFlush()
}

func (d *Disk) flushPath() *lunPath {
	f := &d.flush
	if t := f.command.trouble; t == nil || len(t.failedOn) == 0 {
		if p := d.commitPath(); p != nil || f.covers == (backlog{}) {
			return p
		}
	}
	return d.pick(&f.command)
}

// uncover hands all that the flush was for on to the next.
func (d *Disk) uncover() {
	f := &d.flush
	f.next = backlog{untracked: f.next.untracked || f.covers.untracked, incidental: f.next.incidental || f.covers.incidental}
	f.covers = backlog{}
	for f.waiting.Len() > 0 {
		f.covered.PushBack(f.waiting.Pop())
	}
	f.waiting, f.covered = f.covered, f.waiting
}

func (d *Disk) tickFlush(now time.Duration) {
	if f := &d.flush; f.state == flushSent {
		f.timedOut = f.timedOut || d.flushTooSlow(now)
	}
}

// flushTooSlow says whether to abort the flush. A backend may take minutes over one, and an abort
// would stall reads and only start it again. So it has as long as nothing waits for it, the longest
// timeout while only writes do that found the log full, and otherwise one that doubles each time.
func (d *Disk) flushTooSlow(now time.Duration) bool {
	f, q := &d.flush, &d.queues
	// It may hold the only place in the LUN's queue.
	longAgo := now - min(d.policy.CommandTimeout, d.policy.Hold)/2
	stuck := func(queue *deque.Deque[*command]) bool {
		return queue.Len() > 0 && queue.Front().request.began < longAgo
	}
	f.urgent = f.urgent || f.covered.Len()+f.waiting.Len() > 0 || d.held() || stuck(&q.reads) || stuck(&q.retries) ||
		slices.ContainsFunc(d.commits.waiting, func(c *command) bool { return c.request.durable })
	if f.awaitedSince == 0 && (f.urgent || d.admission.waiting() || len(d.commits.waiting) > 0 || stuck(&q.writes)) {
		f.awaitedSince = now
	}
	doublings := maxDoublings
	if f.urgent {
		doublings = min(f.timeouts, maxDoublings)
	}
	return f.awaitedSince != 0 && now-f.awaitedSince >= d.policy.CommandTimeout<<doublings
}

// writesAwaitFlush reports whether the cache holds some that this host still has to see stored.
func (d *Disk) writesAwaitFlush() bool {
	return len(d.commits.waiting) > 0 || d.record.Log.Bytes() > 0 || d.info.WriteCache && len(d.queues.writing) > 0
}

func (d *Disk) flushAnswered() {
	f := &d.flush
	f.state, f.timeouts = flushAnswered, 0
	d.stats.flushes.add(d.in.now() - f.command.task.SentAt())
	d.endFlush()
}

// flushUnanswered is for a flush that may have failed unheard, or may be running still.
func (d *Disk) flushUnanswered(fenced bool) {
	if !fenced && d.flush.forWrites {
		d.needFence(d.flush.command.path)
	}
	d.voidWrites()
}

// flushRefused acts for the writes that the flush was for, and reports whether that leaves it no purpose.
func (d *Disk) flushRefused(r scsi.Result) (ended bool) {
	f, action := &d.flush, r.Action()
	c := &f.command
	if action == scsi.Attend || action == scsi.Unsupported || action == scsi.RetryLater && d.in.now()-c.trouble.since < retryLate {
		return false // It did not run, so another will do.
	}
	failed := r.Status == scsi.CheckCondition && (action == scsi.Retry || action == scsi.Fail)
	if failed {
		d.stats.flushes.Errors++
		if d.info.WriteCache && d.record.Untracked() {
			d.lose(fmt.Sprintf("the target failed a flush: %v", r))
		}
	}
	d.refuseCommits(c, r, failed)
	if action != scsi.RetryLater {
		d.voidWrites()
	}
	if f.covers != (backlog{}) {
		return false
	}
	d.flushOver()
	f.command = command{}
	return true
}

// voidFlush has the flush that was under way done again.
func (d *Disk) voidFlush() {
	f := &d.flush
	if f.timedOut {
		f.timeouts++
	}
	f.wanted = f.wanted || f.covers != backlog{}
	d.flushOver()
}

func (d *Disk) flushOver() {
	d.uncover()
	d.flush.state, d.flush.timedOut = flushIdle, false
	d.work.Soon()
}

// endFlush believes an answered flush, once it can.
func (d *Disk) endFlush() {
	f := &d.flush
	switch p, tag := f.command.path, f.command.task.Tag(); {
	case f.state != flushAnswered:
	case d.kept.suspect || p.disk != d || !p.link.intact || p.modeInDoubt || tag <= p.voidedAt:
		d.voidFlush()
	case p.s.ch.AnsweredBefore(p.unit, tag):
		// The log goes first: a replay after a kill must not land on a write that has been answered.
		d.record.Log.Forget(f.covers.entries)
		d.record.SetUntracked(f.next.untracked)
		f.covers = backlog{}
		d.linkPaths(tag)
		d.commit(&f.command)
		d.concludeFlush(nil)
	}
}

// flushGivenUp is for a flush that every path has failed.
func (d *Disk) flushGivenUp(err error) {
	f := &d.flush
	if log := &d.record.Log; f.covers.entries > 0 && log.Bytes() > 0 {
		d.lose("the target failed a " + err.Error())
	} else if f.covered.Len() == 0 {
		d.complain(err)
	}
	d.record.Log.Forget(f.covers.entries)
	if c := &f.command; c.path != nil {
		d.takeCommits(func(w *command) bool { return w.coveredBy(c) }, func(w *command) { w.finish(err) })
	}
	f.wanted = false
	d.concludeFlush(err)
}

func (d *Disk) concludeFlush(err error) {
	d.flush.command = command{}
	d.answerFlushes(&d.flush.covered, err)
	d.flushOver()
}

func (d *Disk) answerFlushes(requests *deque.Deque[*Request], err error) {
	for n := requests.Len(); n > 0 && requests.Len() > 0; n-- {
		if r := requests.Pop(); err == nil && !r.own && d.record.Lost() {
			r.finish(ErrLost)
		} else {
			r.finish(err)
		}
	}
}

func (d *Disk) failFlushes(before time.Duration, err error) {
	for queue, n := &d.flush.waiting, d.flush.waiting.Len(); n > 0 && queue.Front().began < before; n-- {
		queue.Pop().finish(err)
	}
}
