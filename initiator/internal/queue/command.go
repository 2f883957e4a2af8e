package queue

import (
	"errors"
	"fmt"
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/buffers"
	"srpd/initiator/internal/channel"
	"srpd/initiator/internal/env"
	"srpd/initiator/internal/path"
	"srpd/initiator/internal/scsi"
	"srpd/initiator/internal/srp"
	"srpd/transport"
)

// An Owner is what a command is for: a request, the disk's flush, or the replay of a kept write.
type Owner interface {
	// Moved hears of a round that has ended well. For a transfer, it then calls Advance.
	Moved(c *Command, bytes int64)
	// Requeue takes a command back that has to be sent again.
	Requeue(*Command)
	Ended(*Command, error)
	// Refused reports whether it has dealt with the target's error itself.
	Refused(*Command, scsi.Result) bool
	// Unanswered says whether the target has at least ended the command.
	Unanswered(c *Command, ended bool)
	// MayAbort is asked when the command is overdue.
	MayAbort() bool
}

// Transfer gives an Owner the usual answers.
type Transfer struct{}

// Refused leaves errors to the queue.
func (Transfer) Refused(*Command, scsi.Result) bool { return false }

// MayAbort allows it.
func (Transfer) MayAbort() bool { return true }

// Unanswered asks for a fence if a write may yet land.
func (Transfer) Unanswered(c *Command, ended bool) {
	if c.Op.Modifies() && !ended {
		c.q.store.OutcomeUnknown(c.Path)
	}
}

// A Command goes in as many rounds as the limits of the paths that it meets require.
type Command struct {
	Op             env.Op
	Offset, Length int64
	Path           *path.Path // Of the latest round.
	// IntoCache says that the LUN's cache was on when that was sent.
	IntoCache bool
	Cached    Cached
	// InOrder keeps a flush on the channel of the LUN's other commands.
	InOrder bool

	task       channel.Task
	q          *Queue
	owner      Owner
	request    *Request // For the commands that the queue itself holds.
	buf        buffers.Buffer
	done       int64
	round      int64
	unverified int64 // Bytes of that round which have been read, and do not count yet.
	form       form
	retries    *retries // Nil until something goes wrong.
}

// NewCommand makes one that its owner sends. It has the buffer until Release.
func (q *Queue) NewCommand(owner Owner, op env.Op, offset, length int64, buf buffers.Buffer) Command {
	return Command{q: q, owner: owner, Op: op, Offset: offset, Length: length, buf: buf}
}

// Release gives the buffer back.
func (c *Command) Release() { c.buf.Release() }

// Tag is that of the latest round.
func (c *Command) Tag() descriptors.Tag { return c.task.Tag() }

// Behind gives the first tag that the target cannot have taken up before the round that has just been answered.
func (c *Command) Behind() descriptors.Tag {
	if c.task.Unit() == c.Path.Unit {
		return c.Tag()
	}
	return c.q.g.LastTag + 1 // Channels keep no order between them.
}

// SentAt is when the latest round was sent.
func (c *Command) SentAt() time.Duration { return c.task.SentAt() }

// Round gives where it starts, and for a write its first bytes.
func (c *Command) Round(bytes int64) (offset int64, data []byte) {
	if c.Op == env.Write {
		data = c.buf.Slice(c.done, bytes).Bytes()
	}
	return c.Offset + c.done, data
}

// Changes reports whether the command writes part of a range.
func (c *Command) Changes(start, end int64) bool {
	return c.Op.Modifies() && start < c.Offset+c.Length && c.Offset < end
}

// mayUse keeps a write's rounds on one path, so that one flush covers them.
func (c *Command) mayUse(p *path.Path) bool {
	return p.Usable() && !c.failedOn(p) && (c.Cached.On == nil || c.Cached.On == p)
}

// Pick returns a path that takes the command now, or nil.
func (c *Command) Pick() *path.Path { return c.q.g.Pick(c.mayUse) }

// Send reports whether the command has gone, or has ended. p may be nil.
func (c *Command) Send(p *path.Path) bool {
	if p == nil {
		return false
	}
	q, ch, unit := c.q, p.Channel(), p.Unit
	if c.Op == env.Flush && !c.InOrder {
		ch, unit = p.Session.Channels().ForFlush(unit)
	}
	if c.Op == env.Trim && !p.Trims() {
		c.complete() // The rest was only a hint.
		return true
	}
	cdb, data := c.plan(p)
	wire := channel.Command{CDB: cdb, Data: data, Out: c.Op.Modifies(), Timeout: p.Session.Settings().CommandTimeout}
	err := ch.Send(&c.task, (*sent)(c), unit, &wire)
	for errors.Is(err, transport.ErrMemlock) && q.g.Unpin() && ch.Up() {
		err = ch.Send(&c.task, (*sent)(c), unit, &wire)
	}
	if err != nil {
		if errors.Is(err, transport.ErrMemlock) {
			q.g.Complain(fmt.Errorf("requests are waiting for memory: %w", err))
			ch.AwaitRoom(p.Unit)
		} else {
			ch.Fail(err)
		}
		return false
	}
	c.Path = p
	if c.Op.Modifies() {
		c.IntoCache = q.g.Info.WriteCache
		q.startWriting(c)
	}
	if c.Cached.Alone {
		q.alone = c
	}
	p.Sent()
	if c.mayBeDummy() { // Right behind it, or the disk might be back by then.
		p.PresentAfter(c.Tag())
	}
	return true
}

// landed undoes Send's bookkeeping.
func (c *Command) landed() {
	c.Path.Traffic.Commands--
	c.q.g.Wake()
	if c.Op.Modifies() {
		c.q.endWriting(c)
	}
	if c.form == formUnmap && c.q.g.Now()-c.SentAt() > c.Path.Session.Settings().CommandTimeout/3 {
		c.q.slowUnmaps = true
	}
}

var errShort = errors.New("the target moved less data than it was asked to")

func (c *Command) succeeded(m *srp.Message) {
	c.Path.Traffic.PausedUntil = 0
	c.q.flushed = c.q.flushed || c.Op == env.Flush
	moved := c.round
	if c.Op != env.Flush && (m.Overflow || m.ResidualBytes > 0) {
		// Bytes inside a residual are junk, or some earlier request's.
		moved = 0
		if !m.Overflow && c.form <= formWrite {
			moved = max(c.round-int64(m.ResidualBytes), 0) &^ int64(c.q.g.Info.BlockBytes-1)
		}
		if moved == 0 {
			if c.mayBeDummy() { // Its blocks may be shorter.
				c.Path.Revalidate()
			}
			c.retry(errShort)
			return
		}
	}
	c.owner.Moved(c, moved)
}

// Advance goes on to the next round, or completes the command.
func (c *Command) Advance(moved int64) {
	if c.Cached.On == nil || c.retries != nil && !c.retries.restarted {
		c.Served()
	}
	if t := &c.Path.Traffic; c.Op <= env.Write {
		t.Requests++
		t.Bytes += uint64(moved)
		t.Busy += c.q.g.Now() - c.task.SentAt()
	}
	c.done += moved
	if c.done == c.Length {
		c.complete()
	} else {
		c.requeue()
	}
}

// complete follows the last round.
func (c *Command) complete() {
	if c.Cached.On != nil {
		c.q.store.AwaitCommit(c)
	} else {
		c.Finish(nil)
	}
}

func (c *Command) requeue() {
	c.q.g.Wake()
	c.owner.Requeue(c)
}

// Expire ends a command that can wait no longer, with what the target last said of it.
func (c *Command) Expire(err error) {
	if c.retries != nil && c.retries.cause != nil {
		err = fmt.Errorf("%w; the last answer was: %v", err, c.retries.cause)
	}
	c.Finish(err)
}

// Finish ends a command that is not in flight.
func (c *Command) Finish(err error) {
	if c.q.alone == c {
		c.q.alone = nil
	}
	c.owner.Ended(c, err)
}

// sent implements channel.Owner.
type sent Command

func (s *sent) Answered(_ *channel.Channel, m *srp.Message) {
	c := (*Command)(s)
	c.landed()
	p, r := c.Path, channel.Result(m)
	p.Traffic.HeardAt = c.q.g.Now()
	if r.Status != scsi.Good {
		p.HandleSense(r.Sense)
	}
	if r.Action() == scsi.Done {
		c.succeeded(m)
	} else {
		p.Traffic.Errors++
		c.refused(r)
	}
}

func (s *sent) Unanswered(_ *channel.Channel, ended bool) {
	c := (*Command)(s)
	c.landed()
	c.owner.Unanswered(c, ended)
	c.Path.Traffic.Errors++
	c.Again() // Only the hold time bounds this.
}

func (s *sent) Overdue(ch *channel.Channel) {
	if s.task.BeforeReset() || s.owner.MayAbort() {
		ch.Escalate(&s.task)
	}
}

// Quarantine leaves a write its buffer, whose bytes do not change, and gives a read a fresh one.
func (s *sent) Quarantine(ch *channel.Channel) bool {
	old := s.buf
	switch {
	case old.None():
		return true
	case s.q.g.Closed:
		return false
	case s.Op == env.Read || s.Op == env.Trim:
		fresh, ok := s.q.memory.Overdraw(old.Len())
		if !ok {
			return false
		}
		s.buf = fresh
		if s.Op == env.Read {
			copy(fresh.Bytes(), old.Bytes()[:s.done])
		}
	default:
		old.Retain()
	}
	ch.Quarantine(old)
	return true
}
