package initiator

// Commands wait here for a path. Reads never wait behind a write that is held back, and neither
// waits behind a command that is looking for a path which will not fail it.

import (
	"slices"
	"time"

	"srpd/initiator/internal/deque"
	"srpd/initiator/internal/durable"
	"srpd/initiator/internal/inspect"
)

type queues struct {
	reads, writes deque.Deque[*command]
	retries       deque.Deque[*command] // Those that some path has failed.
	// writing holds the commands in flight that change the medium, with all their rounds to come.
	writing    []extent
	turn       int // Rotates the choice among equal paths.
	writesSent uint64
}

type extent struct {
	start, end int64
	command    *command
}

func (q *queues) len() int { return q.reads.Len() + q.writes.Len() + q.retries.Len() }

func (q *queues) of(c *command) *deque.Deque[*command] {
	switch {
	case c.cached.alone, c.trouble != nil && len(c.trouble.failedOn) > 0:
		return &q.retries
	case c.op == OpRead:
		return &q.reads
	}
	return &q.writes
}

func (q *queues) hasWrites() bool { return q.writes.Len() > 0 || q.retries.Any((*command).modifies) }

func (q *queues) overlapsWriting(start, end int64) bool {
	for _, w := range q.writing {
		if start < w.end && w.start < end {
			return true
		}
	}
	return false
}

func (q *queues) startWriting(c *command) {
	q.writing = append(q.writing, extent{c.offset + c.done, c.offset + c.length, c})
	q.writesSent++
}

func (q *queues) endWriting(c *command) {
	i, last := slices.IndexFunc(q.writing, func(w extent) bool { return w.command == c }), len(q.writing)-1
	q.writing[i], q.writing = q.writing[last], q.writing[:last]
}

func (d *Disk) enqueue(c *command) {
	d.queues.of(c).PushBack(c)
	d.work.Soon()
}

func (d *Disk) requeue(c *command) { d.queues.of(c).PushFront(c) }

func (d *Disk) failCommands(before time.Duration, err error) {
	q := &d.queues
	for _, queue := range [...]*deque.Deque[*command]{&q.reads, &q.writes} {
		for n := queue.Len(); n > 0 && queue.Front().request.began < before; n-- {
			queue.Pop().expire(err)
		}
	}
	for n := q.retries.Len(); n > 0; n-- {
		if c := q.retries.Pop(); c.request.began < before {
			c.expire(err)
		} else {
			q.retries.PushBack(c)
		}
	}
}

// dispatch sends the commands of requests, oldest first, until all have to wait.
func (d *Disk) dispatch() {
	q := &d.queues
	for n := q.retries.Len(); n > 0 && !d.recoveryPending(); n-- {
		if c := q.retries.Pop(); !d.trySend(c) {
			q.retries.PushBack(c)
		}
	}
	reads, writes := true, true
	for !d.recoveryPending() {
		reads, writes = reads && q.reads.Len() > 0, writes && q.writes.Len() > 0
		switch {
		case reads && (!writes || q.reads.Front().request.began <= q.writes.Front().request.began):
			reads = d.sendFirst(&q.reads)
		case writes:
			writes = d.sendFirst(&q.writes)
		default:
			return
		}
	}
}

func (d *Disk) sendFirst(queue *deque.Deque[*command]) (sent bool) {
	c := queue.Pop()
	if sent = d.trySend(c); !sent {
		queue.PushFront(c)
	}
	return sent
}

// trySend reports whether c has been sent, or has ended.
func (d *Disk) trySend(c *command) bool {
	if c.trouble != nil && c.outOfPaths() {
		return true
	}
	if c.void() {
		c.restart()
	}
	if c.request != nil && c.modifies() && !d.mayWrite(c) {
		return false
	}
	p := d.pick(c)
	return p != nil && c.send(p)
}

// mayWrite holds a write back while an overlapping one is in flight: the target could apply the two
// in one order and answer in the other, and a replay would then change what reads had shown.
func (d *Disk) mayWrite(c *command) bool {
	return !d.preempted() && d.fence.due == durable.FenceNotDue && !d.queues.overlapsWriting(c.offset+c.done, c.offset+c.length) &&
		d.commitAllows(c)
}

// mayUse keeps a write's rounds on one path, so that one flush covers them.
func (c *command) mayUse(p *lunPath) bool {
	return p.usable() && !c.failedOn(p) && (c.cached.on == nil || c.cached.on == p)
}

// rank orders paths; the lowest is best.
func (p *lunPath) rank() int {
	rank := 0
	if p.info.Access == inspect.NonOptimized {
		rank++
	}
	if p.s.in.now() < p.s.trustedAt {
		rank += 2
	}
	if p.rest.active() {
		rank += 4
	}
	return rank
}

// pick chooses among the best paths one that can take c now. If it finds none, it has arranged for
// the disk to be woken.
func (d *Disk) pick(c *command) *lunPath {
	var first *lunPath
	for _, p := range d.paths {
		if c.mayUse(p) && (first == nil || p.rank() < first.rank()) {
			first = p
		}
	}
	if first == nil || len(d.paths) == 1 || d.policy.Paths == Failover {
		if first != nil && first.takesCommand() {
			return first
		}
		return nil
	}
	var best *lunPath
	d.queues.turn++
	for i := range d.paths {
		p := d.paths[(d.queues.turn+i)%len(d.paths)]
		if c.mayUse(p) && p.rank() == first.rank() && (best == nil || p.s.ch.InFlight() < best.s.ch.InFlight()) && p.takesCommand() {
			best = p
		}
	}
	return best
}

func (p *lunPath) takesCommand() bool {
	if p.s.in.now() < p.traffic.pausedUntil {
		return false
	}
	ch, commands := p.s.ch, p.traffic.commands
	room := ch.Room()
	if len(p.s.paths) > 1 && commands > 0 {
		// Cap a LUN at half the free credits, so that a stalled one cannot starve the others.
		room -= commands - 1
	}
	if limit := p.s.target.MaxPerLUN; room > 0 && (limit == 0 || commands < limit) {
		return p.freshen()
	}
	ch.AwaitRoom(p.unit)
	return false
}
