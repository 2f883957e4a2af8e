package queue

// An error belongs to the path or to the disk, and only another path can tell which. So a command
// that one path fails is tried on every other, and fails when all have answered so. Only a target's
// own "wait", or the lack of a path, holds it for longer.

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"srpd/initiator/internal/env"
	"srpd/initiator/internal/path"
	"srpd/initiator/internal/scsi"
)

const (
	// A path gets maxTries retries of a command, but only two tries if failing takes it slowFailures.
	maxTries     = 5
	slowFailures = time.Second
	// A LUN may stay busy for this many command timeouts.
	busyTimeouts = 4
	// longRetry is how long a command is retried before that is counted and logged.
	longRetry = 2 * time.Second
)

// retries is what has gone wrong with a command's round.
type retries struct {
	since    time.Duration
	cause    error
	blame    blame
	failedOn []*path.Path
	failedAt time.Duration // On the last of those.

	tries       int
	spent       time.Duration // By those tries.
	attentions  int
	busyAt      time.Duration // When it was last put off,
	busyFor     time.Duration // and for how long in all.
	recheckedOn []*path.Path  // They refused the command, and were inspected for that.
	unsupported bool          // Some path does not know its form, which is no fault.
	rewritten   bool
	restarted   bool // So a round that succeeds is no progress, and only a flush ends the retries.
	reported    bool
	conflicted  bool
}

// blame says what follows when no path is left to try.
type blame uint8

const (
	blameDisk   blame = iota // The command fails.
	blamePath                // It waits for a path that is down, if there is one.
	blameNobody              // The target has asked it to wait, so it goes round again.
)

// Failing reports whether some path has failed the command, and others are being tried.
func (c *Command) Failing() bool { return c.retries != nil && len(c.retries.failedOn) > 0 }

// RetriedFor is for a command that has just been refused.
func (c *Command) RetriedFor() time.Duration { return c.q.g.Now() - c.retries.since }

func (c *Command) failedOn(p *path.Path) bool {
	return c.retries != nil && slices.Contains(c.retries.failedOn, p)
}

func (c *Command) noteError(cause error) *retries {
	now := c.q.g.Now()
	if c.retries == nil {
		c.retries = &retries{since: now}
	}
	t := c.retries
	t.cause = cause
	if now-t.since >= longRetry && !t.reported {
		t.reported = true
		c.q.countDelay(c, cause)
	}
	return t
}

func (c *Command) refused(r scsi.Result) {
	p, action := c.Path, r.Action()
	t := c.noteError(r)
	if c.owner.Refused(c, r) || r.Status == scsi.ReservationConflict && c.conflicted() {
		return
	}
	switch action {
	case scsi.Retry:
		c.retry(r)
	case scsi.RetryLater:
		c.retryLater(r)
	case scsi.Attend:
		p.Attend(r.Sense)
		t.attentions++
		if t.attentions > path.MaxAttentions {
			c.retryLater(r)
		} else {
			c.Again()
		}
	case scsi.Unreachable:
		p.Revalidate()
		c.wait(env.RetrySoon)
	case scsi.PathFault:
		c.rest(p, r)
		c.tryElsewhere(blamePath)
	case scsi.Done, scsi.Unsupported, scsi.Fail:
		c.rejected(r)
	}
}

// rejected handles a definite error. One that a different LUN would explain is believed only after
// an inspection: LIO puts a write-protected dummy at LUN 0 when the real disk is unmapped.
func (c *Command) rejected(r scsi.Result) {
	p, t := c.Path, c.retries
	aboutTheLUN := r.Sense.Key == scsi.IllegalRequest || r.Sense.Key == scsi.DataProtect && r.Sense.Code != scsi.OutOfSpace
	unsupported := r.Action() == scsi.Unsupported
	t.unsupported = t.unsupported || unsupported
	switch {
	case aboutTheLUN && !slices.Contains(t.recheckedOn, p):
		t.recheckedOn = append(t.recheckedOn, p)
		p.Revalidate()
		c.Again()
	case unsupported && c.form == formSync && !c.q.flushed:
		if p.Info().Mode.WriteCache {
			p.Logf(env.Warn, "LUN %v says that its write cache is on, but has no command to flush it", p.LUN)
		}
		p.Quirks.NoSync = true // There is nothing to wait for.
		c.owner.Moved(c, 0)
	case unsupported && c.fallBack(r):
		c.Again()
	case c.Op == env.Flush && !t.rewritten && c.q.store.Suspect():
		t.rewritten = true // The next flush comes after the kept writes have been written again.
		c.Again()
	default:
		c.tryElsewhere(blameDisk)
	}
}

// conflicted reports whether it has dealt with a RESERVATION CONFLICT.
func (c *Command) conflicted() bool {
	again := c.q.keys.Conflict(c.Path, c.Op == env.Read, c.retries.conflicted)
	c.retries.conflicted = true
	if again {
		c.Again()
	}
	return again
}

func (c *Command) rest(p *path.Path, cause error) {
	p.Rest(c.Op, c.Offset+c.done%max(c.Length, 1), cause) // A write that waited for a flush has done it all.
}

// Again counts a retry, and has the command sent again.
func (c *Command) Again() {
	c.q.stats[c.Op].Retries++
	c.requeue()
}

func (c *Command) retry(cause error) {
	t := c.noteError(cause)
	if r, ok := errors.AsType[scsi.Result](cause); ok && r.Status == scsi.CheckCondition {
		t.spent += c.q.g.Now() - c.task.SentAt()
	}
	t.tries++
	if t.tries > maxTries || t.tries > 1 && t.spent >= slowFailures {
		c.tryElsewhere(blameDisk)
	} else {
		c.Again()
	}
}

func (c *Command) retryLater(cause error) {
	t, now := c.retries, c.q.g.Now()
	// A wait longer than any pause had another cause, such as an outage.
	if waited := now - t.busyAt; t.busyAt != 0 && waited <= 2*env.RetryLate {
		t.busyFor += waited
	}
	t.busyAt = now
	if t.busyFor >= busyTimeouts*c.q.g.Policy.CommandTimeout {
		c.giveUp()
		return
	}
	c.wait(min(max(t.busyFor/4, time.Millisecond), env.RetryLate))
}

// wait pauses the path, until another command succeeds on it. If that goes on, other paths are tried.
func (c *Command) wait(pause time.Duration) {
	now := c.q.g.Now()
	c.Path.Traffic.PausedUntil = now + pause
	if now-c.retries.since >= env.RetryLate && len(c.q.g.Paths) > 1 {
		c.tryElsewhere(blameNobody)
	} else {
		c.Again()
	}
}

func (c *Command) tryElsewhere(b blame) {
	t := c.retries
	if len(t.failedOn) > 0 && t.blame == blameNobody {
		b = blameNobody // That path has not failed it.
	}
	t.failedOn, t.failedAt, t.blame = append(t.failedOn, c.Path), c.q.g.Now(), b
	t.tries, t.spent = 0, 0
	c.Restart()
	if !c.OutOfPaths() {
		c.Again()
	}
}

// OutOfPaths fails the command, and says so, if no path is left that might serve it.
func (c *Command) OutOfPaths() bool {
	q, t := c.q, c.retries
	if !c.Failing() {
		return false
	}
	waited, down := q.g.Now()-t.failedAt, false
	for _, p := range q.g.Paths {
		switch {
		case c.failedOn(p):
		case c.mayUse(p), p.AboutToServe() && waited < path.OtherPathWait && t.blame != blameNobody:
			return false
		default:
			down = true
		}
	}
	switch {
	case t.blame == blamePath && down && waited < env.RetryLate:
	case t.blame == blamePath && down, t.blame == blameNobody:
		t.failedOn, t.recheckedOn = t.failedOn[:0], nil
	default:
		c.giveUp()
		return true
	}
	return false
}

// Served rests the paths that failed what this one has just done.
func (c *Command) Served() {
	if t := c.retries; t != nil {
		if !t.unsupported {
			t.failedOn = append(t.failedOn, t.recheckedOn...)
		}
		for _, p := range t.failedOn {
			if p != c.Path && p.Group() == c.q.g && p.Live() {
				c.rest(p, t.cause)
			}
		}
	}
	c.retries = nil
	c.Path.Served(c.Op, c.task.SentAt())
}

func (c *Command) giveUp() {
	err := c.retries.cause
	if r, ok := errors.AsType[scsi.Result](err); ok && r.Sense.Key == scsi.DataProtect {
		err = fmt.Errorf("%w: %w", ErrReadOnly, r)
		if r.Sense.Code == scsi.OutOfSpace {
			err = fmt.Errorf("%w: %w", ErrNoSpace, r)
		}
	}
	c.Finish(c.q.g.OpError(c.Op, c.Offset+c.done, err))
}
