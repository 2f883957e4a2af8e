package durable

// A disk runs one SYNCHRONIZE CACHE at a time, because Linux reports a failed write-back to only one.
// It serves the writes that wait on its path (commit.go), and all that were answered early. A client's
// flush needs a command only for the latter.

import (
	"slices"
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/buffers"
	"srpd/initiator/internal/deque"
	"srpd/initiator/internal/env"
	"srpd/initiator/internal/path"
	"srpd/initiator/internal/queue"
	"srpd/internal/backoff"
)

// rewriteAfter is how long an answered flush waits for a slow command. Its writes are then sent again, behind that.
const rewriteAfter = 2 * time.Second

// timeouts are those of a flush or a reset that keeps timing out.
func timeouts(first time.Duration) backoff.Schedule {
	return backoff.Schedule{First: first, Limit: 16 * first}
}

type flushState uint8

const (
	flushIdle flushState = iota
	flushSent
	// flushAnswered waits for the commands that came between its writes and itself. One may have taken a power-on attention.
	flushAnswered
)

// A backlog is what a flush is for, besides the writes that wait for it.
type backlog struct {
	entries int // Of the log.
	// untracked writes are in the cache on trust, so a failed flush loses them.
	untracked bool
	// incidental ones lose nothing that was promised: trims, and writes to a cache that was said to be off.
	incidental bool
	// fenced ones had an unknown outcome. Nobody was told that they are stored, so no client's flush is for them.
	fenced bool
	// first is the tag of the oldest write, or zero if none is known.
	first descriptors.Tag
}

func (b *backlog) note(tag descriptors.Tag) {
	if b.first == 0 || tag != 0 && tag < b.first {
		b.first = tag
	}
}

type flusher struct {
	state   flushState
	command queue.Command
	stats   queue.OpStats
	wanted  bool // By the disk itself.
	// behind is the first tag that an answered flush need not wait for.
	behind     descriptors.Tag
	answeredAt time.Duration
	// delayed says that a slow command has held one up, and that none has been believed since.
	delayed bool

	// Client flushes that wait for the next command, and for the one under way.
	waiting, covered deque.Deque[*queue.FlushRequest]
	// next is for the next command, but for its entries. covers is that of the one under way.
	next, covers backlog

	// forWrites says that it could take the one report of a write's failure.
	forWrites bool

	awaitedSince time.Duration
	urgent       bool // A client has asked for something to be stored.
	timedOut     bool
	timeouts     int // In a row.
}

func (s *Store) newFlush() queue.Command {
	return s.q.NewCommand(flushOwner{s}, env.Flush, 0, 0, buffers.Buffer{})
}

// Flush has the target store what was answered early, for the caller's own sake. Unlike a request, it
// does not report a loss that is already known.
func (s *Store) Flush(done func(error)) { s.q.OwnFlush(!s.keys.Preempted() && s.hasBacklog(), done) }

// AwaitFlush implements queue.Store.
func (s *Store) AwaitFlush(r *queue.FlushRequest) { s.flush.waiting.PushBack(r) }

// Flushing implements queue.Store.
func (s *Store) Flushing() bool { return s.flush.state != flushIdle }

// wantFlush has the disk flush for its own sake.
func (s *Store) wantFlush() {
	s.flush.wanted, s.flush.next.incidental = true, true
	s.g.Wake()
}

// CacheCameOn flushes the writes that were taken for stored, since it may have come on before them.
func (s *Store) CacheCameOn() {
	if s.q.WritesSent() > 0 {
		s.wantFlush()
	}
}

func (s *Store) noteUntracked() {
	s.flush.next.untracked = true
	s.record.SetUntracked(true)
}

// hasBacklog reports whether something has been answered without a flush.
func (s *Store) hasBacklog() bool {
	f := &s.flush
	return s.record.Log.Len() > 0 || f.next.untracked || f.next.incidental || f.covers.untracked || f.covers.incidental
}

// backlogDue reports whether a flush is needed for more than the writes that wait.
func (s *Store) backlogDue() bool {
	return s.flush.waiting.Len() > 0 && s.hasBacklog() || s.flush.wanted || s.record.Log.FlushDue()
}

func (s *Store) flushDue() bool {
	return s.flush.state == flushIdle && !s.keys.Preempted() && (len(s.commits.waiting) > 0 || s.backlogDue())
}

// StartFlush sends one if it is due.
func (s *Store) StartFlush() {
	f := &s.flush
	if f.waiting.Len() > 0 && !s.keys.Preempted() && !s.hasBacklog() {
		s.answerFlushes(&f.waiting, nil)
	}
	if !s.flushDue() || s.RecoveryPending() {
		return
	}
	c := &f.command
	f.waiting, f.covered = f.covered, f.waiting
	f.covers, f.next = f.next, backlog{}
	f.covers.entries = s.record.Log.Len()
	// The retries of a flush that failed outlast the replay which follows it.
	if c.OutOfPaths() {
		return
	}
	c.InOrder = f.delayed
	// Until the cache setting has been read again, no flush would be believed.
	if p := s.flushPath(); p == nil || p.ModeStale() || !c.Send(p) {
		s.uncover()
		return
	}
	f.state, f.wanted, f.awaitedSince, f.urgent, f.timedOut = flushSent, false, 0, false, false
	f.forWrites = s.writesAwaitFlush()
}

func (s *Store) flushPath() *path.Path {
	f := &s.flush
	if !f.command.Failing() {
		if p := s.commitPath(); p != nil || f.covers == (backlog{}) {
			return p
		}
	}
	return f.command.Pick()
}

// uncover hands all that the flush was for on to the next.
func (s *Store) uncover() {
	f := &s.flush
	f.next.untracked, f.next.incidental = f.next.untracked || f.covers.untracked, f.next.incidental || f.covers.incidental
	f.next.fenced = f.next.fenced || f.covers.fenced
	f.next.note(f.covers.first)
	f.covers = backlog{}
	for f.waiting.Len() > 0 {
		f.covered.PushBack(f.waiting.Pop())
	}
	f.waiting, f.covered = f.covered, f.waiting
}

// flushTooSlow says whether to abort the flush. A backend may take minutes over one, and an abort
// would stall reads and only start it again. So it has as long as nothing waits for it, the longest
// timeout while only writes do that found the log full, and otherwise one that doubles each time.
func (s *Store) flushTooSlow(now time.Duration) bool {
	f := &s.flush
	// It may hold the only place in the LUN's queue.
	writeStuck, otherStuck := s.q.WaitingSince(now - min(s.g.Policy.CommandTimeout, s.g.Policy.Hold)/2)
	f.urgent = f.urgent || f.covered.Len()+f.waiting.Len() > 0 || s.q.Held() || otherStuck ||
		slices.ContainsFunc(s.commits.waiting, (*queue.Command).Durable)
	if f.awaitedSince == 0 && (f.urgent || s.q.Admitting() > 0 || s.Committing() || writeStuck) {
		f.awaitedSince = now
	}
	schedule := timeouts(s.g.Policy.CommandTimeout)
	timeout := schedule.Limit
	if f.urgent {
		timeout = schedule.After(f.timeouts + 1)
	}
	return f.awaitedSince != 0 && now-f.awaitedSince >= timeout
}

// writesAwaitFlush reports whether the cache holds some that this host still has to see stored.
func (s *Store) writesAwaitFlush() bool {
	return len(s.commits.waiting) > 0 || s.record.Log.Bytes() > 0 || s.g.Info.WriteCache && s.q.Writing()
}

// voidFlush has the flush that was under way done again.
func (s *Store) voidFlush() {
	f := &s.flush
	if f.timedOut {
		f.timeouts++
	}
	f.wanted = f.wanted || f.covers != backlog{}
	s.flushOver()
}

func (s *Store) flushOver() {
	s.uncover()
	s.flush.state, s.flush.timedOut = flushIdle, false
	s.g.Wake()
}

// endFlush believes an answered flush, once it can.
func (s *Store) endFlush() {
	f := &s.flush
	switch p, tag := f.command.Path, f.command.Tag(); {
	case f.state != flushAnswered:
	case s.kept.suspect || p.Group() != s.g || !s.Linked(p) || p.Unit.Stalled() || p.ModeStale() || p.Voided(tag):
		s.voidFlush()
	case p.Channel().AnsweredBetween(p.Unit, s.oldestCovered(), f.behind):
		// The log goes first: a replay after a kill must not land on a write that has been answered.
		s.record.Log.Forget(f.covers.entries)
		s.record.SetUntracked(f.next.untracked)
		f.covers, f.delayed = backlog{}, false
		s.linkPaths(tag)
		s.commit()
		s.concludeFlush(nil)
	case s.g.Now()-f.answeredAt >= rewriteAfter && !f.delayed:
		if f.delayed = true; !s.hasBacklog() {
			s.commits.voided = true
			p.VoidWrites()
			s.voidFlush()
		}
	}
}

func (s *Store) concludeFlush(err error) {
	s.flush.command = s.newFlush()
	s.answerFlushes(&s.flush.covered, err)
	s.flushOver()
}

func (s *Store) answerFlushes(requests *deque.Deque[*queue.FlushRequest], err error) {
	for n := requests.Len(); n > 0 && requests.Len() > 0; n-- {
		if r := requests.Pop(); err == nil && !r.Own() && s.record.Lost() {
			r.Finish(queue.ErrLost)
		} else {
			r.Finish(err)
		}
	}
}
