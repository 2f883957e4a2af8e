package initiator

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"srpd/initiator/internal/buffers"
	"srpd/initiator/internal/channel"
	"srpd/initiator/internal/scsi"
	"srpd/initiator/internal/srp"
)

const (
	// maxTries bounds the retries of a command that the target fails.
	maxTries = 5
	// maxAttentions bounds the unit attentions that a command is resent for without a pause.
	maxAttentions = 16
	// A LUN may stay busy for this many command timeouts.
	busyTimeouts = 4
	// maxQuarantined is how many buffers of one disk may wait for a channel's death.
	maxQuarantined = 16

	// These keep one command well inside its timeout. The first is also LIO's limit for a file,
	// which it does not always state.
	unstatedWriteSameBlocks = 4096
	maxWriteSameBytes       = 32 << 20
	maxUnmapBytes           = 256 << 20
)

// A form is the SCSI command that carries a round.
type form uint8

const (
	formNone form = iota
	formRead
	formWrite
	formWriteFUA
	formWriteSame
	formUnmap
	formUnmapBit // WRITE SAME with the UNMAP bit.
	formSync
)

// A command is part of a request, a replayed write or the disk's flush. It goes in as many rounds
// as the limits of the paths that it meets require.
type command struct {
	task           channel.Task
	path           *lunPath // Of the latest round.
	disk           *Disk
	request        *Request // Nil for a replay or a flush.
	op             Op
	offset, length int64
	buf            buffers.Buffer

	done  int64
	round int64
	form  form
	keep  bool // The round must be kept until a flush.

	tries      int
	attentions int
	busyAt     time.Duration // When it was last put off,
	busyFor    time.Duration // and for how long in all.
	rechecked  bool
}

func (p *lunPath) mayCache() bool { return p.info.Mode.WriteCache || !p.info.Mode.CacheKnown }

// blocks turns a limit in blocks, of which zero is none, into bytes.
func (p *lunPath) blocks(limit uint32, mostBytes int64) int64 {
	if limit == 0 {
		return mostBytes
	}
	return min(int64(limit)*int64(p.info.Capacity.BlockBytes), mostBytes)
}

func (p *lunPath) transferBytes() int64 {
	block := int64(p.info.Capacity.BlockBytes)
	asked := cmp.Or(int64(p.s.target.MaxTransferBytes), buffers.ChunkBytes)
	return p.blocks(p.info.Limits.Transfer, max(min(asked, buffers.ChunkBytes)&^(block-1), block))
}

func (p *lunPath) trimForm() form {
	f := &p.info
	switch {
	case !f.Capacity.Thin:
		return formNone
	case !p.noUnmap && f.Limits.Unmap > 0 && (f.Provisioning.Unmap || !f.Provisioning.Known):
		return formUnmap
	case !p.noUnmapBit && (f.Provisioning.WriteSame || !f.Provisioning.Known):
		return formUnmapBit
	}
	return formNone
}

// plan chooses the next round's form and length, and returns its CDB and data.
func (c *command) plan(p *lunPath) (cdb scsi.CDB, data buffers.Buffer) {
	d, block := c.disk, int64(c.disk.info.BlockBytes)
	lba, left := scsi.LBA((c.offset+c.done)/block), c.length-c.done
	sameBytes := p.blocks(cmp.Or(p.writeSameBlocks, p.info.Limits.WriteSame, unstatedWriteSameBlocks), maxWriteSameBytes)
	durable := c.request != nil && (c.request.durable || d.settings.Unflushed == UnflushedFUA && c.op != OpTrim)

	switch {
	case c.op == OpFlush:
		c.form = formSync
		return scsi.SynchronizeCache(), buffers.Buffer{}
	case c.op == OpRead:
		c.form, c.round = formRead, min(left, p.transferBytes())
		return scsi.Read(lba, uint32(c.round/block)), c.buf.Slice(c.done, c.round)
	case c.op == OpTrim && p.trimForm() == formUnmap:
		c.form, c.round = formUnmap, min(left, p.blocks(p.info.Limits.Unmap, maxUnmapBytes))
		data = c.buf.Slice(0, scsi.UnmapBytes)
		cdb = scsi.Unmap(data.Bytes(), lba, uint32(c.round/block))
	case c.op == OpTrim:
		c.form, c.round = formUnmapBit, min(left, sameBytes)
		cdb, data = scsi.WriteSame(lba, uint32(c.round/block), true), c.buf.Slice(0, block)
		clear(data.Bytes()) // A target may write it instead, and an earlier round may have used it.
	case c.op == OpZero && !p.noWriteSame:
		c.form, c.round = formWriteSame, min(left, sameBytes)
		cdb, data = scsi.WriteSame(lba, uint32(c.round/block), false), c.buf.Slice(0, block)
	default:
		c.form, c.round = formWrite, min(left, p.transferBytes(), c.buf.Len())
		if data = c.buf.Slice(0, c.round); c.op == OpWrite {
			data = c.buf.Slice(c.done, c.round)
		}
		// LIO refuses the FUA bit unless its cache is on.
		if durable && p.mayCache() && p.info.Mode.FUA && !p.noFUA {
			c.form = formWriteFUA
		}
		cdb = scsi.Write(lba, uint32(c.round/block), c.form == formWriteFUA)
	}
	cached := d.info.WriteCache && c.form != formWriteFUA
	if durable && cached {
		c.request.needsFlush = true
	}
	c.keep = cached && c.op != OpTrim && c.request != nil && (durable || d.settings.Unflushed == UnflushedReplay)
	return cdb, data
}

func (c *command) send(p *lunPath) {
	d, ch := c.disk, p.s.ch
	if c.op == OpTrim && p.trimForm() == formNone {
		c.finish(nil) // It was only a hint.
		return
	}
	cdb, data := c.plan(p)
	scsiCommand := channel.Command{CDB: cdb, Data: data, Out: c.op != OpRead, Timeout: p.s.settings.CommandTimeout}
	if c.op == OpFlush {
		scsiCommand.Timeout *= 2
	}
	if err := ch.Send(&c.task, c, p.unit, &scsiCommand); err != nil {
		ch.Fail(err)
		c.retry(err)
		return
	}
	if c.op != OpRead && c.op != OpFlush {
		d.writing = append(d.writing, extent{c.offset + c.done, c.offset + c.length, c})
	}
	c.path = p
	p.commands++
	p.seenAt = d.in.now()
}

// landed undoes send's bookkeeping.
func (c *command) landed() {
	d := c.disk
	c.path.commands--
	d.work.Soon()
	if c.op == OpRead || c.op == OpFlush {
		return
	}
	for i := range d.writing {
		if d.writing[i].command == c {
			last := len(d.writing) - 1
			d.writing[i], d.writing = d.writing[last], d.writing[:last]
			return
		}
	}
}

func (c *command) Answered(_ *channel.Channel, m *srp.Message) {
	c.landed()
	p, r := c.path, channel.Result(m)
	if r.Status != scsi.Good {
		p.HandleSense(r.Sense)
	}
	switch r.Action() {
	case scsi.Done:
		c.succeeded(m)
	case scsi.Retry:
		c.retry(r)
	case scsi.RetryLater:
		c.retryLater(r)
	case scsi.Attend:
		p.revalidate()
		if c.attentions++; c.attentions > maxAttentions {
			c.retryLater(r)
		} else {
			c.requeue()
		}
	case scsi.Unreachable:
		p.revalidate()
		p.pausedUntil = p.s.in.now() + retrySoon
		c.requeue()
	case scsi.Unsupported, scsi.Fail:
		c.refused(r)
	}
}

func (c *command) succeeded(m *srp.Message) {
	d, p := c.disk, c.path
	p.pausedUntil = 0
	if c.op == OpFlush {
		c.finish(nil)
		return
	}
	if c.op == OpRead && d.replayPending {
		c.requeue() // It may have missed a write that has yet to be replayed.
		return
	}
	moved := c.round
	if m.Overflow || m.ResidualBytes > 0 {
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
	if c.op <= OpWrite {
		p.requests++
		p.bytes += uint64(moved)
		p.busy += d.in.now() - c.task.SentAt()
	}
	if c.op != OpRead && c.request != nil {
		d.record(c, moved)
	}
	if c.done += moved; c.done == c.length {
		c.finish(nil)
		return
	}
	c.tries, c.attentions, c.busyAt, c.busyFor = 0, 0, 0, 0
	c.requeue()
}

var errShort = errors.New("the target moved less data than it was asked to")

// refused handles a definite error. It is believed only from a LUN that has been examined since:
// LIO puts a write-protected stand-in at LUN 0, for one, when the real disk is unmapped.
func (c *command) refused(r scsi.Result) {
	p := c.path
	if !c.rechecked {
		c.rechecked = true
		p.revalidate()
		c.requeue()
		return
	}
	if r.Action() == scsi.Unsupported {
		if c.form == formSync && !p.info.Mode.WriteCache {
			c.finish(nil) // It claims no cache, and has no way to flush one.
			return
		}
		if c.fallBack(r) {
			c.requeue()
			return
		}
	}
	var err error = r
	switch {
	case r.Sense.Code == scsi.OutOfSpace:
		err = fmt.Errorf("%w: %w", ErrNoSpace, r)
	case r.Sense.Key == scsi.DataProtect:
		err = fmt.Errorf("%w: %w", ErrReadOnly, r)
	}
	c.giveUp(err)
}

// fallBack notes that the path does not take this form, if there is another way.
func (c *command) fallBack(r scsi.Result) bool {
	p := c.path
	blocks := uint32(c.round / int64(c.disk.info.BlockBytes))
	switch c.form {
	case formWriteFUA:
		p.noFUA = true
	case formUnmap:
		p.noUnmap = true
	case formUnmapBit:
		p.noUnmapBit = true
	case formWriteSame:
		if r.Sense.Code == scsi.InvalidField && c.buf.Len() < c.round/2 {
			p.writeSameBlocks = blocks / 2 // It may have a limit that it does not state.
		} else {
			p.noWriteSame = true
		}
	default:
		return false
	}
	return true
}

func (c *command) Unanswered(ch *channel.Channel, fenced bool) {
	c.landed()
	if c.op != OpRead && c.op != OpFlush && !fenced {
		c.disk.needFence()
	}
	c.requeue() // Only the hold time bounds this.
}

func (c *command) Overdue(ch *channel.Channel) { ch.Escalate(&c.task) }

// Quarantine leaves a write its buffer, whose bytes do not change, and gives a read a fresh one.
func (c *command) Quarantine(ch *channel.Channel) bool {
	d, old := c.disk, c.buf
	if old.None() {
		return true
	}
	if d.memory.Quarantined() >= maxQuarantined || old.InReserve() || d.closed {
		return false
	}
	if c.op == OpRead || c.op == OpTrim {
		fresh, ok := d.memory.Take(old.Len())
		if !ok {
			return false
		}
		if c.buf = fresh; c.op == OpRead {
			copy(fresh.Bytes(), old.Bytes()[:c.done])
		}
	} else {
		old.Retain()
	}
	ch.Quarantine(old)
	return true
}

func (c *command) retry(cause error) {
	if c.tries++; c.tries > maxTries {
		c.giveUp(cause)
		return
	}
	c.requeue()
}

func (c *command) retryLater(cause error) {
	now := c.disk.in.now()
	// A wait longer than any pause had another cause, such as an outage.
	if waited := now - c.busyAt; c.busyAt != 0 && waited <= 2*retryLate {
		c.busyFor += waited
	}
	if c.busyAt = now; c.busyFor >= busyTimeouts*c.disk.settings.CommandTimeout {
		c.giveUp(cause)
		return
	}
	// The pause ends early if another command succeeds.
	c.path.pausedUntil = now + min(max(c.busyFor/4, time.Millisecond), retryLate)
	c.requeue()
}

func (c *command) requeue() {
	d := c.disk
	d.work.Soon()
	switch {
	case c.op == OpFlush:
		d.flushAgain()
	case c.request == nil && (d.phase != replaying || d.closed):
		c.finish(nil) // The next replay is planned afresh.
	case c.request == nil:
		d.replay.PushFront(c)
	case d.in.now()-c.request.began >= d.settings.Hold:
		c.finish(ErrHoldOver)
	default:
		d.queue.PushFront(c)
	}
}

var opNames = [...]string{OpRead: "read", OpWrite: "write", OpFlush: "flush", OpTrim: "trim", OpZero: "zeroing"}

func (c *command) giveUp(cause error) {
	d := c.disk
	err := fmt.Errorf("%s at byte %d: %w", opNames[c.op], c.offset+c.done, cause)
	if now := d.in.now(); now >= d.quietUntil {
		d.quietUntil = now + time.Second
		d.in.logf(LevelWarn, nil, d, "%v", err)
	}
	c.finish(err)
}

func (c *command) finish(err error) {
	switch {
	case c.op == OpFlush:
		c.disk.flushEnded(err)
	case c.request != nil:
		c.request.commandEnded(err)
	default:
		if err != nil {
			c.disk.lose()
		}
		c.buf.Release()
	}
}
