package initiator

// Group commit. A write that the target has taken into its cache waits here, with its request open,
// for a flush that was sent after it ended, on its own path. Whatever may have cost the cache its
// contents has the write sent again. Nobody has been told of it yet, so that is never a loss, and
// never lands on what another host wrote after being told.

import (
	"fmt"
	"slices"
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/scsi"
)

type commits struct {
	waiting []*command // In the order of their answers.
	spare   []*command
	// failedAt is the last tag that was sent before a flush failed.
	failedAt descriptors.Tag
	// alone is the write that is being tried by itself after that.
	alone *command
	// voided says that some may have to be sent again.
	voided bool
}

// A cached is the part of a command that is in a path's cache, and that no flush has covered.
type cached struct {
	on *lunPath // Nil if there is none.
	// first is the tag of its first round, and last the latest that had been sent when its last round ended.
	first, last descriptors.Tag
	since       time.Duration
	// alone says that a failed flush may have been for this write.
	alone bool
}

// voidWrites is for any sign that the path's cache may lack the writes that have been sent so far.
func (p *lunPath) voidWrites() {
	if d := p.disk; d != nil {
		p.voidedAt, d.commits.voided = d.in.lastTag, true
		d.work.Soon()
	}
}

// voidWrites does so for every path, and for the kept writes.
func (d *Disk) voidWrites() {
	for _, p := range d.paths {
		p.voidWrites()
	}
	d.suspectCache()
}

// void reports whether no flush can vouch for what the command has written.
func (c *command) void() bool {
	p := c.cached.on
	return p != nil && (c.cached.first <= p.voidedAt || p.disk != c.disk || p.state != PathChecking && !p.usable())
}

// restart has all its rounds sent again.
func (c *command) restart() {
	if c.cached.on == nil {
		return
	}
	c.done, c.cached = 0, cached{alone: c.cached.alone || c.cached.first <= c.disk.commits.failedAt}
	if c.trouble != nil {
		c.trouble.restarted = true
	}
}

// answersEarly reports whether a round that has ended well needs no flush before its request is answered.
func (d *Disk) answersEarly(c *command, moved int64) bool {
	p, r := c.path, c.request
	stored := p.quirks.noSync || !c.intoCache && !d.info.WriteCache && !p.modeInDoubt // A reset may turn the cache on.
	switch {
	case c.cached.on != nil:
		return false
	case stored:
		d.flush.next.incidental = d.flush.next.incidental || !p.quirks.noSync
		return d.keep(c, moved, true)
	case r.durable || d.policy.Cache == UnflushedFUA || c.cached.alone || c.task.Tag() <= p.voidedAt:
		return false
	case c.op == OpTrim:
		d.flush.next.incidental = true
		return d.keep(c, moved, false)
	case !r.early:
		r.early, r.losses = true, d.loss.count
	}
	if d.policy.Cache == UnflushedTrust {
		d.noteUntracked()
		return d.record.Log.Len() == 0
	}
	return d.keep(c, moved, false)
}

func (d *Disk) awaitCommit(c *command) {
	d.commits.voided = d.commits.voided || c.void()
	c.cached.last, c.cached.since = d.in.lastTag, d.in.now()
	d.commits.waiting = append(d.commits.waiting, c)
}

// takeCommits takes out the writes that match, and then visits them.
func (d *Disk) takeCommits(match func(*command) bool, visit func(*command)) {
	k := &d.commits
	taken := k.spare[:0]
	k.spare = nil
	k.waiting = slices.DeleteFunc(k.waiting, func(c *command) bool {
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

func (d *Disk) resendVoid() {
	d.commits.voided = false
	d.takeCommits((*command).void, func(c *command) {
		c.restart()
		c.again()
	})
}

// coveredBy reports whether a flush was sent after the write had ended, on its path.
func (c *command) coveredBy(flush *command) bool {
	return c.cached.on == flush.path && c.cached.last < flush.task.Tag() && c.cached.first > flush.path.voidedAt
}

// commit answers the writes that a flush has stored.
func (d *Disk) commit(flush *command) {
	now := d.in.now()
	d.takeCommits(func(c *command) bool { return c.coveredBy(flush) }, func(c *command) {
		d.stats.flushWait.add(now - c.cached.since)
		c.served()
		c.finish(nil)
	})
}

// refuseCommits makes a flush's refusal that of the writes which it covered. A failure may be any
// write's, and Linux reports it once and then calls the page clean. So each is first tried alone.
func (d *Disk) refuseCommits(flush *command, r scsi.Result, failed bool) {
	if failed {
		d.commits.failedAt = d.in.lastTag
	}
	d.takeCommits(func(c *command) bool { return c.coveredBy(flush) }, func(c *command) {
		triedAlone := c == d.commits.alone
		c.noteTrouble(r)
		c.restart()
		if failed && !triedAlone {
			c.again()
		} else {
			c.refused(r)
		}
	})
}

// earlierWriteFailed is for a deferred error. If only unanswered writes can be meant, they are tried again.
func (d *Disk) earlierWriteFailed(sense scsi.Sense) {
	if d.hasBacklog() || !d.writesAwaitFlush() {
		d.lose(fmt.Sprintf("the target reports that an earlier write failed: %v", sense))
	}
	d.commits.failedAt = d.in.lastTag
	d.voidWrites()
}

// commitAllows keeps other writes away from one that is tried alone.
func (d *Disk) commitAllows(c *command) bool {
	switch k := &d.commits; {
	case k.alone != nil:
		return k.alone == c
	case c.cached.alone:
		return len(d.queues.writing)+len(k.waiting) == 0 && d.flush.state == flushIdle
	}
	return !d.queues.retries.Any(func(o *command) bool { return o.cached.alone })
}

// commitPath names the path of the oldest write that a flush could be sent for now.
func (d *Disk) commitPath() *lunPath {
	var tried *lunPath
	for _, c := range d.commits.waiting {
		if p := c.cached.on; p != tried && p.disk == d && p.usable() && p.takesCommand() {
			return p
		}
		tried = c.cached.on
	}
	return nil
}

func (d *Disk) failCommits(before time.Duration, err error) {
	d.takeCommits(func(c *command) bool { return c.request.began < before }, func(c *command) { c.expire(err) })
}
