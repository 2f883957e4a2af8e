package initiator

import (
	"errors"
	"fmt"
	"time"

	"srpd/initiator/internal/buffers"
	"srpd/initiator/internal/channel"
	"srpd/initiator/internal/durable"
	"srpd/initiator/internal/scsi"
	"srpd/initiator/internal/srp"
	"srpd/transport"
)

// A command is part of a request, the disk's flush, or the replay of a kept write. It
// goes in as many rounds as the limits of the paths that it meets require.
type command struct {
	task           channel.Task
	disk           *Disk
	request        *Request // Nil unless it is part of one.
	op             Op
	offset, length int64
	buf            buffers.Buffer
	done           int64

	// Of the latest round.
	path      *lunPath
	round     int64
	form      form
	intoCache bool

	cached  cached
	trouble *trouble // Nil until something goes wrong.
}

// traffic is a path's share of its disk's I/O.
type traffic struct {
	commands    int // In flight.
	pausedUntil time.Duration
	// heardAt is when the LUN last answered, or was last found with nothing to answer.
	heardAt time.Duration

	requests, bytes, errors uint64
	busy                    time.Duration
}

func (c *command) modifies() bool { return c.op != OpRead && c.op != OpFlush }

// send reports whether the command has gone, or has ended.
func (c *command) send(p *lunPath) bool {
	d, ch := c.disk, p.s.ch
	if c.op == OpTrim && p.trimForm() == formNone {
		c.complete() // The rest was only a hint.
		return true
	}
	cdb, data := c.plan(p)
	wire := channel.Command{CDB: cdb, Data: data, Out: c.modifies(), Timeout: p.s.settings.CommandTimeout}
	err := ch.Send(&c.task, c, p.unit, &wire)
	for errors.Is(err, transport.ErrMemlock) && d.in.unpin() && ch.Up() {
		err = ch.Send(&c.task, c, p.unit, &wire)
	}
	if err != nil {
		if errors.Is(err, transport.ErrMemlock) {
			d.complain(fmt.Errorf("requests are waiting for memory: %w", err))
			ch.AwaitRoom(p.unit)
		} else {
			ch.Fail(err)
		}
		return false
	}
	if c.modifies() {
		d.queues.startWriting(c)
		d.samples.Overwrite(c.offset+c.done, c.offset+c.done+c.round, c.op == OpWrite)
		d.record.SetFence(durable.FenceAtOnce)
		c.intoCache = d.info.WriteCache
		d.flush.forWrites = d.flush.forWrites || c.intoCache
	}
	if c.cached.alone {
		d.commits.alone = c
	}
	if c.path = p; p.traffic.commands == 0 {
		p.traffic.heardAt = d.in.now()
	}
	p.traffic.commands++
	p.keepFresh()
	return true
}

// landed undoes send's bookkeeping.
func (c *command) landed() {
	c.path.traffic.commands--
	c.disk.work.Soon()
	if c.modifies() {
		c.disk.queues.endWriting(c)
	}
}

// Answered implements channel.Owner.
func (c *command) Answered(_ *channel.Channel, m *srp.Message) {
	c.landed()
	p, r := c.path, channel.Result(m)
	p.traffic.heardAt = c.disk.in.now()
	if r.Status != scsi.Good {
		p.HandleSense(r.Sense)
	}
	if r.Action() == scsi.Done {
		c.succeeded(m)
	} else {
		p.traffic.errors++
		c.refused(r)
	}
}

var errShort = errors.New("the target moved less data than it was asked to")

func (c *command) succeeded(m *srp.Message) {
	d, p := c.disk, c.path
	p.traffic.pausedUntil = 0
	moved := c.round
	if c.op != OpFlush && (m.Overflow || m.ResidualBytes > 0) {
		// Bytes inside a residual are junk, or some earlier request's.
		moved = 0
		if !m.Overflow && c.form <= formWrite {
			moved = max(c.round-int64(m.ResidualBytes), 0) &^ int64(d.info.BlockBytes-1)
		}
		if moved == 0 {
			c.retry(errShort)
			return
		}
	}
	if c.op == OpRead && d.kept.suspect { // It may have missed a write that the cache has lost.
		c.requeue()
		return
	}
	if c.request != nil && c.modifies() && !d.answersEarly(c, moved) && c.cached.on == nil {
		c.cached.on, c.cached.first = p, c.task.Tag()
	}
	if c.cached.on == nil || c.trouble != nil && !c.trouble.restarted {
		c.served()
	}
	if c.op == OpFlush {
		d.flushAnswered()
		return
	}
	if c.op <= OpWrite {
		p.traffic.requests++
		p.traffic.bytes += uint64(moved)
		p.traffic.busy += d.in.now() - c.task.SentAt()
	}
	if c.done += moved; c.done == c.length {
		c.complete()
	} else {
		c.requeue()
	}
}

// complete follows the last round.
func (c *command) complete() {
	if c.cached.on != nil {
		c.disk.awaitCommit(c)
	} else {
		c.finish(nil)
	}
}

// Unanswered implements channel.Owner.
func (c *command) Unanswered(_ *channel.Channel, fenced bool) {
	c.landed()
	if c.modifies() && !fenced {
		c.disk.needFence(c.path)
	}
	if c.op == OpFlush {
		c.disk.flushUnanswered(fenced)
	}
	c.path.traffic.errors++
	c.disk.countRetry(c.op)
	c.requeue() // Only the hold time bounds this.
}

// Overdue implements channel.Owner.
func (c *command) Overdue(ch *channel.Channel) {
	if c.op != OpFlush || c.task.BeforeReset() || c.disk.flush.timedOut {
		ch.Escalate(&c.task)
	}
}

// Quarantine leaves a write its buffer, whose bytes do not change, and gives a read a fresh one.
func (c *command) Quarantine(ch *channel.Channel) bool {
	d, old := c.disk, c.buf
	switch {
	case old.None():
		return true
	case d.closed:
		return false
	case c.op == OpRead || c.op == OpTrim:
		fresh, ok := d.memory.Overdraw(old.Len())
		if !ok {
			return false
		}
		if c.buf = fresh; c.op == OpRead {
			copy(fresh.Bytes(), old.Bytes()[:c.done])
		}
	default:
		old.Retain()
	}
	ch.Quarantine(old)
	return true
}

func (c *command) requeue() {
	d := c.disk
	d.work.Soon()
	switch {
	case c.op == OpFlush:
		d.voidFlush()
	case c.request == nil:
		d.requeueReplay(c)
	case d.in.now()-c.request.began >= d.policy.Hold:
		c.expire(ErrHoldOver)
	default:
		d.requeue(c)
	}
}

// expire ends a command that can wait no longer, with what the target last said of it.
func (c *command) expire(err error) {
	if c.trouble != nil && c.trouble.cause != nil {
		err = fmt.Errorf("%w; the last answer was: %v", err, c.trouble.cause)
	}
	c.finish(err)
}

func (c *command) finish(err error) {
	if c.disk.commits.alone == c {
		c.disk.commits.alone = nil
	}
	switch {
	case c.op == OpFlush:
		c.disk.flushGivenUp(err)
	case c.request != nil:
		c.request.commandEnded(err)
	default:
		c.disk.endReplayCommand(c, err)
	}
}
