package durable

// Writing the kept writes again, after the cache may have been lost.

import (
	"fmt"

	"srpd/initiator/internal/deque"
	"srpd/initiator/internal/env"
	"srpd/initiator/internal/path"
	"srpd/initiator/internal/policy"
	"srpd/initiator/internal/queue"
)

// maxReplays bounds the commands under way, whose buffers are outside the disk's share.
const maxReplays = 16

// A Replayer is one disk's.
type Replayer struct {
	store    *Store
	unsent   []Write
	waiting  deque.Deque[*queue.Command]
	commands int // That have not ended.
	count    uint64
}

// objection says why the kept writes may not be written again, or "" if they may.
func (r *Replayer) objection() (objection string, known bool) {
	s := r.store
	inUse, useKnown := s.inUse()
	switch {
	case !s.Keeping():
		return "", true
	case s.keys.Preempted():
		return "this host was preempted", true
	case s.g.Info.ReadOnly:
		return "the disk is read-only", true
	case s.g.Uptime()-s.record.Log.Oldest() > s.g.Policy.ReplayWithin:
		return "the hold time has passed since", true
	case s.g.Policy.Cache == policy.UnflushedReplay:
		return "", true
	case !s.kept.saved:
		return "the settings allow no replay", true
	case useKnown && !inUse:
		return "nothing here has the device open", true
	case !useKnown || !s.keys.KeysAreFresh():
		return "", false
	case s.keys.OthersRegistered():
		return "another host is registered on the LUN", true
	}
	return "", true
}

// Start returns the phase that follows.
func (r *Replayer) Start() path.Phase {
	s := r.store
	objection, known := r.objection()
	switch {
	case objection != "":
		s.DropKept(objection)
		return path.Serving
	case !known || !s.Fenced() && s.Keeping():
		return path.Settling
	}
	s.kept.suspect, r.unsent = false, s.record.Log.Newest()
	if len(r.unsent) > 0 {
		s.flush.next.first = s.g.LastTag
	}
	var bytes int64
	for _, w := range r.unsent {
		bytes += w.Length
	}
	if bytes > 0 {
		r.count++
		s.g.Logf(env.Info, "replaying %d unflushed bytes in %d writes", bytes, len(r.unsent))
	}
	return path.Replaying
}

// Continue returns the phase that follows.
func (r *Replayer) Continue() path.Phase {
	s := r.store
	if s.RecoveryPending() {
		r.cancel()
		s.suspectCache()
		return path.Settling
	}
	if len(r.unsent)+r.waiting.Len() > 0 && (s.g.Info.ReadOnly || s.keys.Preempted()) {
		s.suspectCache() // The next round gives them up.
	}
	for len(r.unsent) > 0 && r.commands < maxReplays && r.enqueue(r.unsent[0]) {
		r.unsent = r.unsent[1:]
	}
	for r.waiting.Len() > 0 && !s.RecoveryPending() {
		if c := r.waiting.Pop(); !c.OutOfPaths() && !c.Send(c.Pick()) {
			r.waiting.PushFront(c)
			break
		}
	}
	if len(r.unsent) > 0 || r.commands > 0 || s.kept.suspect {
		return path.Replaying
	}
	s.kept.saved = false
	if s.record.Log.Len() > 0 {
		s.wantFlush()
	}
	return path.Serving
}

func (r *Replayer) enqueue(w Write) bool {
	s := r.store
	op, size := env.Write, w.Length
	if w.Kind == Zeroes {
		op, size = env.Zero, min(w.Length, queue.ZeroBytes)
	}
	buf, ok := s.q.Memory().Overdraw(size)
	if ok {
		clear(buf.Bytes()[copy(buf.Bytes(), w.Data):])
		r.commands++
		r.waiting.PushBack(new(s.q.NewCommand(replayOwner{s: s}, op, w.Offset, w.Length, buf)))
	}
	return ok
}

func (r *Replayer) cancel() {
	s := r.store
	for r.waiting.Len() > 0 {
		r.waiting.Pop().Finish(nil)
	}
	r.unsent = nil
	if s.g.Phase == path.Replaying {
		s.g.SetPhase(path.Settling)
	}
}

// replayOwner is the queue.Owner of a store's replays.
type replayOwner struct {
	queue.Transfer
	s *Store
}

func (replayOwner) Moved(c *queue.Command, bytes int64) { c.Advance(bytes) }

func (o replayOwner) Requeue(c *queue.Command) {
	if g := o.s.g; g.Phase == path.Replaying && !g.Closed {
		o.s.Replay.waiting.PushFront(c)
	} else {
		c.Finish(nil) // The next round of recovery is planned afresh.
	}
}

func (o replayOwner) Ended(c *queue.Command, err error) {
	if err != nil {
		o.s.Lose(fmt.Sprintf("an unflushed write cannot be replayed: %v", err))
	}
	o.s.Replay.commands--
	c.Release()
	o.s.g.Wake()
}
