package queue

import (
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/path"
	"srpd/initiator/internal/scsi"
)

// Cached is the part of a command that is in a path's cache, and that no flush has covered.
type Cached struct {
	On *path.Path // Nil if there is none.
	// First is the tag of its first round, and Last the latest that had been sent when its last round ended.
	First, Last descriptors.Tag
	Since       time.Duration
	// Alone says that a failed flush may have been for this write.
	Alone bool
}

// Void reports whether no flush can show that what the command has written is stored.
func (c *Command) Void() bool {
	p := c.Cached.On
	return p != nil && (p.Voided(c.Cached.First) || p.Group() != c.q.g || p.State() != path.Checking && !p.Usable())
}

// Restart has all its rounds sent again.
func (c *Command) Restart() {
	if c.Cached.On == nil {
		return
	}
	c.done, c.Cached = 0, Cached{Alone: c.Cached.Alone || c.Cached.First <= c.q.flushFailedAt}
	if c.retries != nil {
		c.retries.restarted = true
	}
}

// FlushFailed has each write that is in a cache now tried alone, when it is restarted. The failure may
// be any write's, and Linux reports it once and then calls the page clean.
func (q *Queue) FlushFailed() { q.flushFailedAt = q.g.LastTag }

// FlushRefused makes the answer to a flush that of a write which it covered.
func (c *Command) FlushRefused(r scsi.Result, failed bool) {
	triedAlone := c == c.q.alone
	c.noteError(r)
	c.Restart()
	if failed && !triedAlone {
		c.Again()
	} else {
		c.refused(r)
	}
}

// leavesAlone keeps other writes away from one that is tried alone.
func (q *Queue) leavesAlone(c *Command) bool {
	switch {
	case q.alone != nil:
		return q.alone == c
	case c.Cached.Alone:
		return !q.Writing() && !q.store.Committing() && !q.store.Flushing()
	}
	return !q.retries.Any(func(o *Command) bool { return o.Cached.Alone })
}
