package queue

// What a Store may know of a request.

import (
	"time"

	"srpd/initiator/internal/env"
)

// parts is the Owner of every request's commands.
type parts struct{ Transfer }

func (parts) Moved(c *Command, bytes int64) {
	switch {
	case c.Op.Modifies():
		c.q.store.Written(c, bytes)
	case c.q.store.Suspect(): // It may have missed a write that the cache has lost.
		c.requeue()
		return
	case c.mayBeDummy():
		c.unverified = bytes
		c.requeue()
		return
	}
	c.Advance(bytes)
}

func (parts) Requeue(c *Command) {
	if q := c.q; q.g.Now()-c.Began() >= q.g.Policy.Hold {
		c.Expire(ErrHoldOver)
	} else {
		q.of(c).PushFront(c)
	}
}

func (parts) Ended(c *Command, err error) {
	r := c.request
	if r.err == nil {
		r.err = err
	}
	r.pending--
	if r.pending == 0 {
		r.finish(r.err)
	}
}

// Began is when the command's request did.
func (c *Command) Began() time.Duration { return c.request.began }

// Durable reports whether that may not be answered from a cache.
func (c *Command) Durable() bool { return c.request.durable }

// AnsweredEarly has the request fail if a loss comes before its other commands have ended.
func (c *Command) AnsweredEarly() {
	if r := c.request; !r.early {
		r.early, r.losses = true, c.q.store.Losses()
	}
}

// A FlushRequest is a flush that has been started.
type FlushRequest Request

// Began is when it did.
func (f *FlushRequest) Began() time.Duration { return f.began }

// Own reports whether no user of the disk has asked for it.
func (f *FlushRequest) Own() bool { return f.own }

// Finish ends it.
func (f *FlushRequest) Finish(err error) { (*Request)(f).finish(err) }

// OwnFlush starts one that is not counted, unless it is refused or not needed.
func (q *Queue) OwnFlush(needed bool, done func(error)) {
	r := &Request{q: q, waiter: ownWaiter(done), own: true}
	if _, err := r.Begin(env.Flush, 0, 0, false); err != nil || !needed {
		q.g.Sched.Defer(func() { done(err) })
		return
	}
	r.Start()
}

type ownWaiter func(error)

func (ownWaiter) Ready()           {}
func (w ownWaiter) Done(err error) { w(err) }
