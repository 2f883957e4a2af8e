package durable

// Group commit. A write that the target has taken into its cache waits here, with its request open,
// for a flush that was sent after it ended, on its own path. Whatever may have cost the cache its
// contents has the write sent again. Nobody has been told of it yet, so that is never a loss, and
// never lands on what another host wrote after being told.

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/env"
	"srpd/initiator/internal/path"
	"srpd/initiator/internal/policy"
	"srpd/initiator/internal/queue"
	"srpd/initiator/internal/scsi"
)

type commits struct {
	waiting []*queue.Command // In the order of their answers.
	spare   []*queue.Command
	// voided says that some may have to be sent again.
	voided bool
	stats  queue.OpStats
}

// voidWrites is for any sign that the cache may lack the writes that have been sent so far, on any path.
func (s *Store) voidWrites() {
	for _, p := range s.g.Paths {
		p.VoidWrites()
	}
	s.commits.voided = true
	s.g.Wake()
	s.suspectCache()
}

// Written implements queue.Store.
func (s *Store) Written(c *queue.Command, moved int64) {
	switch {
	case c.Cached.On != nil:
	case !s.answersEarly(c, moved):
		c.Cached.On, c.Cached.First = c.Path, c.Tag()
	case s.hasBacklog():
		s.flush.next.note(c.Tag())
	}
}

// answersEarly reports whether a round that has ended well needs no flush before its request is answered.
func (s *Store) answersEarly(c *queue.Command, moved int64) bool {
	p := c.Path
	stored := p.Quirks.NoSync || !c.IntoCache && !s.g.Info.WriteCache && !mayHaveBeenReset(c)
	switch {
	case stored:
		s.flush.next.incidental = s.flush.next.incidental || !p.Quirks.NoSync
		return s.keep(c, moved, true)
	case c.Durable() || s.g.Policy.Cache == policy.UnflushedFUA || c.Cached.Alone || p.Voided(c.Tag()):
		return false
	case c.Op == env.Trim:
		s.flush.next.incidental = true
		return s.keep(c, moved, false)
	}
	c.AnsweredEarly()
	if s.g.Policy.Cache == policy.UnflushedTrust {
		s.noteUntracked()
		return s.record.Log.Len() == 0
	}
	return s.keep(c, moved, false)
}

// mayHaveBeenReset is for a write to a cache that was off. SCST turns that on at any host's reset, and an
// older command that is still unanswered may have taken the notice.
func mayHaveBeenReset(c *queue.Command) bool {
	p := c.Path
	return p.ModeStale() || strings.HasPrefix(p.Info().Inquiry.Vendor, "SCST") && !p.Channel().AnsweredBetween(p.Unit, 0, c.Tag())
}

// AwaitCommit implements queue.Store.
func (s *Store) AwaitCommit(c *queue.Command) {
	s.commits.voided = s.commits.voided || c.Void()
	c.Cached.Last, c.Cached.Since = s.g.LastTag, s.g.Now()
	s.commits.waiting = append(s.commits.waiting, c)
}

// Committing implements queue.Store.
func (s *Store) Committing() bool { return len(s.commits.waiting) > 0 }

// takeCommits takes out the writes that match, and then visits them.
func (s *Store) takeCommits(match func(*queue.Command) bool, visit func(*queue.Command)) {
	k := &s.commits
	if len(k.waiting) == 0 {
		return
	}
	taken := k.spare[:0]
	k.spare = nil
	k.waiting = slices.DeleteFunc(k.waiting, func(c *queue.Command) bool {
		if match(c) {
			taken = append(taken, c)
			return true
		}
		return false
	})
	for _, c := range taken {
		visit(c)
	}
	clear(taken)
	k.spare = taken
}

func (s *Store) resendVoid() {
	s.commits.voided = false
	s.takeCommits((*queue.Command).Void, func(c *queue.Command) {
		c.Restart()
		c.Again()
	})
}

// coveredByFlush reports whether the flush was sent after a write had ended, on its path.
func (s *Store) coveredByFlush(c *queue.Command) bool {
	flush := &s.flush.command
	return c.Cached.On == flush.Path && c.Cached.Last < flush.Tag() && !flush.Path.Voided(c.Cached.First)
}

// oldestCovered is the tag of the first write that the flush promises to have stored, or zero if that is not known.
func (s *Store) oldestCovered() descriptors.Tag {
	oldest := s.flush.behind
	if b := s.flush.covers; b.entries > 0 || b.untracked {
		if len(s.g.Paths) > 1 { // An older command on this path may have arrived after a write on another.
			return 0
		}
		oldest = b.first
	}
	for _, c := range s.commits.waiting {
		if s.coveredByFlush(c) {
			oldest = min(oldest, c.Cached.First)
		}
	}
	return oldest
}

// commit answers the writes that the flush has stored.
func (s *Store) commit() {
	now := s.g.Now()
	s.takeCommits(s.coveredByFlush, func(c *queue.Command) {
		s.commits.stats.Add(now - c.Cached.Since)
		c.Served()
		c.Finish(nil)
	})
}

// earlierWriteFailed is for a deferred error. If only unanswered writes can be meant, they are tried again.
func (s *Store) earlierWriteFailed(sense scsi.Sense) {
	if s.hasBacklog() || !s.writesAwaitFlush() {
		s.Lose(fmt.Sprintf("the target reports that an earlier write failed: %v", sense))
	}
	s.q.FlushFailed()
	s.voidWrites()
}

// commitPath names the path of the oldest write that a flush could be sent for now.
func (s *Store) commitPath() *path.Path {
	var tried *path.Path
	for _, c := range s.commits.waiting {
		if p := c.Cached.On; p != tried && p.Group() == s.g && p.Usable() && p.TakesCommand() {
			return p
		}
		tried = c.Cached.On
	}
	return nil
}

func (s *Store) failCommits(before time.Duration, err error) {
	s.takeCommits(func(c *queue.Command) bool { return c.Began() < before }, func(c *queue.Command) { c.Expire(err) })
}
