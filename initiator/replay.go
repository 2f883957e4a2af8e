package initiator

// Writing the kept writes again, after the cache may have been lost.

import (
	"fmt"
	"slices"

	"srpd/initiator/internal/deque"
	"srpd/initiator/internal/durable"
	"srpd/initiator/internal/identity"
)

// maxReplays bounds the commands under way, whose buffers are outside the disk's share.
const maxReplays = 16

type replayer struct {
	unsent   []durable.Write
	queue    deque.Deque[*command]
	commands int // That have not ended.
	count    uint64
}

// replayObjection says why the kept writes may not be written again, or "" if they may.
func (d *Disk) replayObjection() (objection string, known bool) {
	switch {
	case d.record.Log.Bytes() == 0:
		return "", true
	case d.preempted():
		return "this host was preempted", true
	case d.info.ReadOnly:
		return "the disk is read-only", true
	case d.in.uptime()-d.record.Log.Oldest() > d.policy.ReplayWithin:
		return "the hold time has passed since", true
	case d.policy.Cache == UnflushedReplay:
		return "", true
	case !d.kept.saved:
		return "the settings allow no replay", true
	case d.users.answer == identity.Unused:
		return "nothing here has the device open", true
	case d.users.answer == identity.UseUnknown || !d.keysAreFresh():
		return "", false
	case slices.ContainsFunc(d.reservation.seen.Keys, func(k Key) bool { return k != d.ownKey() }):
		return "another host is registered on the LUN", true
	}
	return "", true
}

// startReplay returns the phase that follows.
func (d *Disk) startReplay() phase {
	objection, known := d.replayObjection()
	switch {
	case objection != "":
		d.dropKept(objection)
		return serving
	case !known || d.fence.due != durable.FenceNotDue && d.record.Log.Bytes() > 0:
		return settling
	}
	d.kept.suspect, d.replay.unsent = false, d.record.Log.Newest()
	var bytes int64
	for _, w := range d.replay.unsent {
		bytes += w.Length
	}
	if bytes > 0 {
		d.replay.count++
		d.in.logf(LevelInfo, nil, d, "replaying %d unflushed bytes in %d writes", bytes, len(d.replay.unsent))
	}
	return replaying
}

func (d *Disk) continueReplay() phase {
	r := &d.replay
	if len(r.unsent)+r.queue.Len() > 0 && (d.info.ReadOnly || d.preempted()) {
		d.suspectCache() // The next round gives them up.
	}
	for len(r.unsent) > 0 && r.commands < maxReplays && d.queueReplay(r.unsent[0]) {
		r.unsent = r.unsent[1:]
	}
	for r.queue.Len() > 0 && !d.recoveryPending() && d.sendFirst(&r.queue) {
	}
	if len(r.unsent) > 0 || r.commands > 0 || d.kept.suspect {
		return replaying
	}
	if d.kept.saved = false; d.record.Log.Len() > 0 {
		d.wantFlush()
	}
	return serving
}

func (d *Disk) queueReplay(w durable.Write) bool {
	op, size := OpWrite, w.Length
	if w.Kind == durable.Zeroes {
		op, size = OpZero, min(w.Length, zeroBytes)
	}
	buf, ok := d.memory.Overdraw(size)
	if ok {
		clear(buf.Bytes()[copy(buf.Bytes(), w.Data):])
		d.replay.commands++
		d.replay.queue.PushBack(&command{disk: d, op: op, offset: w.Offset, length: w.Length, buf: buf})
	}
	return ok
}

func (d *Disk) requeueReplay(c *command) {
	if d.recovery.phase == replaying && !d.closed {
		d.replay.queue.PushFront(c)
	} else {
		d.endReplayCommand(c, nil) // The next round of recovery is planned afresh.
	}
}

func (d *Disk) endReplayCommand(c *command, err error) {
	if err != nil {
		d.lose(fmt.Sprintf("an unflushed write cannot be replayed: %v", err))
	}
	d.replay.commands--
	c.buf.Release()
	d.work.Soon()
}

func (d *Disk) cancelReplay() {
	r := &d.replay
	for r.queue.Len() > 0 {
		d.endReplayCommand(r.queue.Pop(), nil)
	}
	if r.unsent = nil; d.recovery.phase == replaying {
		d.setPhase(settling)
	}
}
