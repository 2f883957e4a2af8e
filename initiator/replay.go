package initiator

// Making good a cache that may have been lost, without overwriting what another host has written since.

import (
	"errors"
	"fmt"
	"slices"

	"srpd/initiator/internal/buffers"
	"srpd/initiator/internal/channel"
	"srpd/initiator/internal/deque"
	"srpd/initiator/internal/scsi"
	"srpd/initiator/internal/writelog"
)

// A read-back has buffers of its own, outside the disk's share. These bound them.
const (
	maxReadBacks     = 32
	maxReadBackBytes = 4 << 20
)

type replayer struct {
	queue deque.Deque[*command]
	// Read-backs and replays that have not ended, and the buffers of the former.
	commands int
	bytes    int64

	atOnce    []writelog.Write // To be replayed without a read-back.
	unread    []writelog.Write
	different []writelog.Write
	asking    *consultation
	// unconsulted says that a consultation has begun, and none has ended since.
	unconsulted bool
	// usersAsked counts the questions to Options.InUse that are open. They outlast a round of recovery.
	usersAsked int
	putOff     bool // This round leaves a rewrite for later.
	count      uint64
}

// A consultation finds out whether missing writes are this host's to put back.
type consultation struct {
	keysKnown bool
	keysFrom  *lunPath // Nil unless the question is under way.
	objection string
}

// mayReplay says why a kept write may not be written again, or "" if it may.
func (d *Disk) mayReplay(w *writelog.Write) (objection string) {
	switch {
	case d.preempted():
		return "this host was preempted"
	case d.info.ReadOnly:
		return "the disk is read-only"
	case d.in.now()-w.At > d.policy.ReplayWithin:
		return "the hold time has passed since"
	case !w.Awaited() && !d.policy.Cache.keeps():
		return "the settings allow no replay"
	}
	return ""
}

// replaysAtOnce includes a write whose request is still open, which is resent like any other.
func (d *Disk) replaysAtOnce(w writelog.Write) bool {
	return d.mayReplay(&w) == "" && (d.policy.Cache == CacheReplay || w.Awaited())
}

// hostActive reports whether a user of the disk is waiting to write or flush.
func (d *Disk) hostActive() bool { return d.queues.hasWrites() || d.flushAwaited() }

// passive reports whether this host has only watched since an outage, in which another may have taken over.
func (d *Disk) passive() bool { return d.cache.interrupted && !d.hostActive() }

func (d *Disk) missingDue() bool {
	return !d.cache.missing.Empty() && (d.hostActive() || d.replay.unconsulted)
}

func (d *Disk) tickReplay() {
	if !d.cache.missing.Empty() {
		if objection := d.mayReplay(&writelog.Write{At: d.cache.missing.Oldest()}); objection != "" {
			d.dropMissing(objection)
		}
	}
}

func (d *Disk) startVerifying() phase {
	d.takeSuspicion()
	r := &d.replay
	for _, w := range d.cache.kept.Newest() {
		if d.replaysAtOnce(w) {
			r.atOnce = append(r.atOnce, w)
		} else {
			r.unread = append(r.unread, w)
		}
	}
	return verifying
}

func (d *Disk) verify() phase {
	r := &d.replay
	for len(r.unread) > 0 && r.commands < maxReadBacks && r.bytes < maxReadBackBytes {
		next := &r.unread[0]
		w := next.Part(next.Offset, min(next.End(), next.Offset+buffers.ChunkBytes))
		buf, ok := d.memory.Overdraw(w.Length)
		if !ok {
			break
		}
		if *next = next.Part(w.End(), next.End()); next.Length == 0 {
			r.unread = r.unread[1:]
		}
		r.bytes += w.Length
		d.queueReplay(OpRead, w, buf)
	}
	if d.sendReplays(); len(r.unread) > 0 || r.commands > 0 || d.cache.suspect {
		return verifying
	}
	known := d.cache.missing.Bytes()
	if d.setMissing(r.different); len(r.different) > 0 {
		d.in.logf(LevelWarn, nil, d, "%d unflushed bytes read back different: the target lost its cache, or another host has written since",
			d.cache.missing.Bytes()-known)
	}
	if r.different = nil; d.cache.rewrite == rewriteFailed && d.passive() {
		d.setMissing(d.readBackEqual()) // They are not stored, but must wait for this host's turn all the same.
	}
	if d.cache.missing.Bytes() == known {
		return d.startReplaying()
	}
	if ask := d.in.opts.InUse; ask != nil && !d.hostActive() {
		r.usersAsked++
		ask(d, func(inUse bool) {
			if r.usersAsked--; !inUse {
				d.dropMissing("nothing here has the device open")
			}
			d.work.Soon()
		})
	}
	return d.startConsulting()
}

func (d *Disk) startConsulting() phase {
	d.replay.asking, d.replay.unconsulted = &consultation{}, true
	return consulting
}

func (d *Disk) consult() phase {
	d.tickReplay()
	c := d.replay.asking
	if c.objection == "" && !d.cache.missing.Empty() && (d.replay.usersAsked > 0 || !c.keysKnown) {
		d.askForKeys(c)
		return consulting
	}
	if d.replay.unconsulted = false; c.objection != "" {
		d.dropMissing(c.objection)
	}
	return d.startReplaying()
}

func (d *Disk) askForKeys(c *consultation) {
	if c.keysKnown || c.keysFrom != nil && c.keysFrom.anchors() {
		return
	}
	if c.keysFrom = d.pick(&command{op: OpFlush}); c.keysFrom == nil {
		return
	}
	p := c.keysFrom
	p.query(scsi.ReadKeys(channel.QueryBytes), channel.QueryBytes, func(data []byte, r scsi.Result) {
		switch keys, err := scsi.ParseKeys(data); {
		case r.Action() == scsi.Done && err == nil && d.othersAmong(keys), r.Status == scsi.ReservationConflict:
			c.objection = "another host is registered on it"
		case r.Action() == scsi.Done, r.Action() == scsi.Unsupported, r.Action() == scsi.Fail:
			c.keysKnown = true
		default:
			p.traffic.pausedUntil = d.in.now() + retrySoon
			c.keysFrom = nil
		}
	})
}

// readBackEqual lists the kept writes that the read-back has found in place.
func (d *Disk) readBackEqual() []writelog.Write {
	unread := map[int64]bool{}
	for _, w := range d.replay.atOnce {
		unread[w.Offset] = true
	}
	return slices.DeleteFunc(d.cache.kept.Newest(), func(w writelog.Write) bool { return unread[w.Offset] })
}

// rewrites lists those of them that a flush may have failed to store.
func (d *Disk) rewrites() []writelog.Write {
	switch why := d.cache.rewrite; {
	case why == rewriteFailed:
		return d.readBackEqual()
	case why == rewriteNone, d.passive():
		return nil
	}
	return slices.DeleteFunc(d.readBackEqual(), func(w writelog.Write) bool { return d.mayReplay(&w) != "" })
}

func (d *Disk) startReplaying() phase {
	writes := append(d.rewrites(), d.replay.atOnce...)
	d.replay.putOff = d.cache.rewrite == rewriteMaybe && d.passive() && d.policy.Cache != CacheReplay
	if d.replay.atOnce = nil; d.replay.asking != nil && d.hostActive() {
		writes = append(writes, d.cache.missing.Writes()...)
		d.keepMissingAgain()
	}
	d.replay.asking = nil
	var bytes int64
	for _, w := range writes {
		op := OpWrite
		if bytes += w.Length; w.Zero {
			op = OpZero
		}
		d.queueReplay(op, w, w.Buf.Retain())
	}
	if len(writes) > 0 {
		d.replay.count++
		d.in.logf(LevelInfo, nil, d, "replaying %d unflushed bytes in %d writes", bytes, len(writes))
	}
	return replaying
}

func (d *Disk) replayKept() phase {
	if d.sendReplays(); d.replay.commands > 0 || d.cache.suspect {
		return replaying
	}
	if d.replay.putOff {
		d.putOffRewrite()
	} else {
		d.cacheRestored()
	}
	if d.cache.kept.Len() > 0 {
		d.wantFlush()
	}
	return serving
}

func (d *Disk) queueReplay(op Op, w writelog.Write, buf buffers.Buffer) {
	w.Buf.Retain()
	d.replay.commands++
	d.replay.queue.PushBack(&command{disk: d, of: &w, op: op, offset: w.Offset, length: w.Length, buf: buf})
}

func (d *Disk) sendReplays() {
	for queue := &d.replay.queue; queue.Len() > 0 && !d.cache.suspect && !d.fenceDue(); {
		if objection := d.mayReplay(queue.Front().of); objection != "" && queue.Front().modifies() {
			queue.Pop().finish(errors.New(objection))
		} else if !d.sendFirst(queue) {
			return
		}
	}
}

func (d *Disk) requeueReplay(c *command) {
	if p := d.recovery.phase; (p == verifying || p == replaying) && !d.closed {
		d.replay.queue.PushFront(c)
	} else {
		d.releaseReplay(c) // The next round of recovery is planned afresh.
	}
}

func (d *Disk) replayCommandEnded(c *command, err error) {
	switch r := &d.replay; {
	case c.modifies() && err != nil:
		d.lose(fmt.Sprintf("an unflushed write cannot be replayed: %v", err))
	case c.modifies(), d.recovery.phase != verifying:
	case err != nil:
		r.different = append(r.different, *c.of)
	default:
		r.different = append(r.different, c.of.Differences(c.buf.Bytes(), int64(d.info.BlockBytes))...)
	}
	d.releaseReplay(c)
}

func (d *Disk) releaseReplay(c *command) {
	if d.replay.commands--; !c.modifies() {
		d.replay.bytes -= c.length
	}
	c.buf.Release()
	c.of.Buf.Release()
	d.work.Soon()
}

// cancelReplay ends verifying, consulting and replaying.
func (d *Disk) cancelReplay() {
	r := &d.replay
	for r.queue.Len() > 0 {
		d.releaseReplay(r.queue.Pop())
	}
	r.atOnce, r.unread, r.different, r.asking = nil, nil, nil, nil
	if d.recovery.phase >= verifying {
		d.setPhase(settling)
	}
}
