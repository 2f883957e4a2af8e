package initiator

import (
	"errors"
	"fmt"
	"time"

	"srpd/initiator/internal/buffers"
	"srpd/initiator/internal/channel"
	"srpd/initiator/internal/scsi"
	"srpd/initiator/internal/srp"
	"srpd/initiator/internal/writelog"
	"srpd/transport"
)

// A fate is where an acknowledged round is, and what must be done about that.
type fate uint8

const (
	onMedium       fate = iota
	needsNoKeeping      // A trim, or a replay of what is kept already.
	untracked           // In the target's cache, on trust.
	kept                // There, and kept here until a flush.
	keptAwaited         // The same, but its request waits for that flush.
)

// A command is part of a request, the disk's flush, or the read-back or replay of a kept write. It
// goes in as many rounds as the limits of the paths that it meets require.
type command struct {
	task           channel.Task
	disk           *Disk
	request        *Request        // Nil unless it is part of one.
	of             *writelog.Write // What it reads back or replays.
	op             Op
	offset, length int64
	buf            buffers.Buffer
	done           int64

	// Of the latest round.
	path    *lunPath
	round   int64
	form    form
	fate    fate
	trouble *trouble // Nil until something goes wrong.
}

// traffic is a path's share of its disk's I/O.
type traffic struct {
	commands    int // In flight.
	pausedUntil time.Duration
	// heardAt is when the LUN last answered, or was last found with nothing to answer.
	heardAt time.Duration

	requests, bytes uint64
	busy            time.Duration
}

func (c *command) modifies() bool { return c.op != OpRead && c.op != OpFlush }

// send reports whether the command has gone, or has ended.
func (c *command) send(p *lunPath) bool {
	d, ch := c.disk, p.s.ch
	if c.op == OpTrim && p.trimForm() == formNone {
		c.finish(nil) // It was only a hint.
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
		d.writeSent(c)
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
		if !m.Overflow && c.form <= formWriteFUA {
			moved = max(c.round-int64(m.ResidualBytes), 0) &^ int64(d.info.BlockBytes-1)
		}
		if moved == 0 {
			c.retry(errShort)
			return
		}
	}
	if c.trouble != nil || p.rest.active() {
		c.served()
	}
	switch {
	case c.op == OpFlush:
		d.flushAnswered()
		return
	case c.op == OpRead && d.cache.suspect, // It may have missed a write that the cache has lost.
		c.modifies() && c.fate == onMedium && c.form != formWriteFUA && p.modeInDoubt: // A reset may have turned the cache on.
		c.requeue()
		return
	case c.request == nil:
	case c.op == OpRead:
		d.readSucceeded(c, moved)
	default:
		d.record(c, moved)
		d.writeSucceeded(c)
	}
	if c.op <= OpWrite {
		p.traffic.requests++
		p.traffic.bytes += uint64(moved)
		p.traffic.busy += d.in.now() - c.task.SentAt()
	}
	if c.done += moved; c.done == c.length {
		c.finish(nil)
	} else {
		c.requeue()
	}
}

func (d *Disk) readSucceeded(c *command, moved int64) {
	data := c.buf.Slice(c.done, moved).Bytes()
	if !d.cache.missing.Empty() {
		d.cache.missing.Overlay(data, c.offset+c.done)
	} else {
		d.learnWitness(c, data)
	}
}

// Unanswered implements channel.Owner.
func (c *command) Unanswered(_ *channel.Channel, fenced bool) {
	c.landed()
	if c.modifies() && !fenced {
		c.disk.needFence()
	}
	if c.flushes() {
		c.disk.flushUnanswered()
	}
	c.disk.countRetry(c.op)
	c.requeue() // Only the hold time bounds this.
}

// flushes reports whether the target may report a failure of its cache to this command, and to no
// later one. Linux does so to whichever fsync comes first, and LIO's FUA is one.
func (c *command) flushes() bool { return c.form == formSync || c.form == formWriteFUA }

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
	switch {
	case c.op == OpFlush:
		c.disk.flushGivenUp(err)
	case c.request != nil:
		c.request.commandEnded(err)
	default:
		c.disk.replayCommandEnded(c, err)
	}
}
