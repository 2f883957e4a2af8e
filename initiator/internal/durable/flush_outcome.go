package durable

import (
	"fmt"

	"srpd/initiator/internal/env"
	"srpd/initiator/internal/queue"
	"srpd/initiator/internal/scsi"
)

// flushOwner is the queue.Owner of a store's flush.
type flushOwner struct{ *Store }

func (s flushOwner) Moved(c *queue.Command, _ int64) {
	f := &s.flush
	c.Served()
	f.state, f.behind, f.answeredAt, f.timeouts = flushAnswered, c.Behind(), s.g.Now(), 0
	f.stats.Add(s.g.Now() - c.SentAt())
	s.endFlush()
}

func (s flushOwner) MayAbort() bool { return s.flush.timedOut }

// Unanswered is for a flush that may have failed unheard, or may be running still.
func (s flushOwner) Unanswered(c *queue.Command, ended bool) {
	if !ended && s.flush.forWrites {
		s.OutcomeUnknown(c.Path)
	}
	s.voidWrites()
}

func (s flushOwner) Requeue(*queue.Command) { s.voidFlush() }

// Refused acts for the writes that the flush was for, and reports whether that leaves it no purpose.
func (s flushOwner) Refused(c *queue.Command, r scsi.Result) (ended bool) {
	f, action := &s.flush, r.Action()
	if action == scsi.Attend || action == scsi.Unsupported || action == scsi.RetryLater && c.RetriedFor() < env.RetryLate {
		return false // It did not run, so another will do.
	}
	failed := r.Status == scsi.CheckCondition && (action == scsi.Retry || action == scsi.Fail)
	if failed {
		f.stats.Errors++
		if s.g.Info.WriteCache && s.record.Untracked() {
			s.Lose(fmt.Sprintf("the target failed a flush: %v", r))
		}
		s.q.FlushFailed()
	}
	s.takeCommits(s.coveredByFlush, func(w *queue.Command) { w.FlushRefused(r, failed) })
	if action != scsi.RetryLater {
		s.voidWrites()
	}
	if f.covers != (backlog{}) {
		return false
	}
	s.flushOver()
	f.command = s.newFlush()
	return true
}

// Ended is for a flush that every path has failed.
func (s flushOwner) Ended(c *queue.Command, err error) {
	f, log := &s.flush, &s.record.Log
	if f.covers.entries > 0 && log.Bytes() > 0 {
		s.Lose("the target failed a " + err.Error())
	} else if f.covered.Len() == 0 {
		s.g.Complain(err)
	}
	log.Forget(f.covers.entries)
	if c.Path != nil {
		s.takeCommits(s.coveredByFlush, func(w *queue.Command) { w.Finish(err) })
	}
	f.wanted = false
	s.concludeFlush(err)
}
