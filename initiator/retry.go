package initiator

// An error belongs to the path or to the disk, and only another path can tell which. So a command
// that one path fails is tried on every other, and fails when all have answered so. Only a target's
// own "wait", or the lack of a path, holds it for longer.

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"srpd/initiator/internal/scsi"
)

const (
	// A path gets maxTries retries of a command, but only two tries if failing takes it slowFailures.
	maxTries     = 5
	slowFailures = time.Second
	// maxAttentions bounds the unit attentions that a command is resent for without a pause.
	maxAttentions = 16
	// A LUN may stay busy for this many command timeouts.
	busyTimeouts = 4
	// otherPathWait is how long a failed command waits for a path that is being checked.
	otherPathWait = 1500 * time.Millisecond
	// longRetry is how long a command is retried before that is counted and logged.
	longRetry = 2 * time.Second
)

// trouble is what has gone wrong with a command's round.
type trouble struct {
	since    time.Duration
	cause    error
	blame    blame
	failedOn []*lunPath
	failedAt time.Duration // On the last of those.

	tries       int
	spent       time.Duration // By those tries.
	attentions  int
	busyAt      time.Duration // When it was last put off,
	busyFor     time.Duration // and for how long in all.
	recheckedOn []*lunPath    // They refused the command, and were inspected for that.
	unsupported bool          // Some path does not know its form, which is no fault.
	rewritten   bool
	restarted   bool // So a round that succeeds is no progress, and only a flush ends the trouble.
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

func (c *command) failedOn(p *lunPath) bool {
	return c.trouble != nil && slices.Contains(c.trouble.failedOn, p)
}

func (c *command) noteTrouble(cause error) *trouble {
	now := c.disk.in.now()
	if c.trouble == nil {
		c.trouble = &trouble{since: now}
	}
	t := c.trouble
	if t.cause = cause; now-t.since >= longRetry && !t.reported {
		t.reported = true
		c.disk.countDelay(c, cause)
	}
	return t
}

func (c *command) refused(r scsi.Result) {
	d, p, action := c.disk, c.path, r.Action()
	t := c.noteTrouble(r)
	if c.op == OpFlush && d.flushRefused(r) || r.Status == scsi.ReservationConflict && c.conflicted() {
		return
	}
	switch action {
	case scsi.Retry:
		c.retry(r)
	case scsi.RetryLater:
		c.retryLater(r)
	case scsi.Attend:
		p.attend(r.Sense)
		if t.attentions++; t.attentions > maxAttentions {
			c.retryLater(r)
		} else {
			c.again()
		}
	case scsi.Unreachable:
		p.revalidate()
		c.wait(retrySoon)
	case scsi.PathFault:
		p.startRest(c, r)
		c.tryElsewhere(blamePath)
	case scsi.Done, scsi.Unsupported, scsi.Fail:
		c.rejected(r)
	}
}

// rejected handles a definite error. One that a different LUN would explain is believed only after
// an inspection: LIO puts a write-protected stand-in at LUN 0 when the real disk is unmapped.
func (c *command) rejected(r scsi.Result) {
	p, t := c.path, c.trouble
	aboutTheLUN := r.Sense.Key == scsi.IllegalRequest || r.Sense.Key == scsi.DataProtect && r.Sense.Code != scsi.OutOfSpace
	unsupported := r.Action() == scsi.Unsupported
	t.unsupported = t.unsupported || unsupported
	switch {
	case aboutTheLUN && !slices.Contains(t.recheckedOn, p):
		t.recheckedOn = append(t.recheckedOn, p)
		p.revalidate()
		c.again()
	case unsupported && c.form == formSync:
		p.quirks.noSync = true // There is nothing to wait for.
		c.disk.flushAnswered()
	case unsupported && c.fallBack(r):
		c.again()
	case c.op == OpFlush && !t.rewritten && c.disk.kept.suspect:
		t.rewritten = true // The next flush comes after the kept writes have been written again.
		c.again()
	default:
		c.tryElsewhere(blameDisk)
	}
}

func (c *command) again() {
	c.disk.countRetry(c.op)
	c.requeue()
}

func (c *command) retry(cause error) {
	t := c.noteTrouble(cause)
	if r, ok := errors.AsType[scsi.Result](cause); ok && r.Status == scsi.CheckCondition {
		t.spent += c.disk.in.now() - c.task.SentAt()
	}
	if t.tries++; t.tries > maxTries || t.tries > 1 && t.spent >= slowFailures {
		c.tryElsewhere(blameDisk)
	} else {
		c.again()
	}
}

func (c *command) retryLater(cause error) {
	t, now := c.trouble, c.disk.in.now()
	// A wait longer than any pause had another cause, such as an outage.
	if waited := now - t.busyAt; t.busyAt != 0 && waited <= 2*retryLate {
		t.busyFor += waited
	}
	if t.busyAt = now; t.busyFor >= busyTimeouts*c.disk.policy.CommandTimeout {
		c.giveUp()
		return
	}
	c.wait(min(max(t.busyFor/4, time.Millisecond), retryLate))
}

// wait pauses the path, until another command succeeds on it. If that goes on, other paths are tried.
func (c *command) wait(pause time.Duration) {
	now := c.disk.in.now()
	c.path.traffic.pausedUntil = now + pause
	if now-c.trouble.since >= retryLate && len(c.disk.paths) > 1 {
		c.tryElsewhere(blameNobody)
	} else {
		c.again()
	}
}

func (c *command) tryElsewhere(b blame) {
	t := c.trouble
	if len(t.failedOn) > 0 && t.blame == blameNobody {
		b = blameNobody // That path has not failed it.
	}
	t.failedOn, t.failedAt, t.blame = append(t.failedOn, c.path), c.disk.in.now(), b
	t.tries, t.spent = 0, 0
	c.restart()
	if !c.outOfPaths() {
		c.again()
	}
}

// outOfPaths fails the command, and says so, if no path is left that might serve it.
func (c *command) outOfPaths() bool {
	d, t := c.disk, c.trouble
	if len(t.failedOn) == 0 {
		return false
	}
	waited, down := d.in.now()-t.failedAt, false
	for _, p := range d.paths {
		switch {
		case c.failedOn(p):
		case c.mayUse(p), p.aboutToServe() && waited < otherPathWait && t.blame != blameNobody:
			return false
		default:
			down = true
		}
	}
	switch {
	case t.blame == blamePath && down && waited < retryLate:
	case t.blame == blamePath && down, t.blame == blameNobody:
		t.failedOn, t.recheckedOn = t.failedOn[:0], nil
	default:
		c.giveUp()
		return true
	}
	return false
}

// served rests the paths that failed what this one has just done.
func (c *command) served() {
	if t := c.trouble; t != nil {
		if !t.unsupported {
			t.failedOn = append(t.failedOn, t.recheckedOn...)
		}
		for _, p := range t.failedOn {
			if p != c.path && p.disk == c.disk && (p.state == PathUp || p.state == PathChecking) {
				p.startRest(c, t.cause)
			}
		}
	}
	c.trouble = nil
	c.path.served(c)
}

func (c *command) giveUp() {
	err := c.trouble.cause
	if r, ok := errors.AsType[scsi.Result](err); ok && r.Sense.Key == scsi.DataProtect {
		if err = fmt.Errorf("%w: %w", ErrReadOnly, r); r.Sense.Code == scsi.OutOfSpace {
			err = fmt.Errorf("%w: %w", ErrNoSpace, r)
		}
	}
	c.finish(c.disk.opError(c.op, c.offset+c.done, err))
}
