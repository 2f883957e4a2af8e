package initiator

// A flush succeeds only if every write answered before it is durable, even if the target lost its
// cache between the two. So the disk keeps such writes, in the buffers they came in, until a
// SYNCHRONIZE CACHE that no fault came near has covered them.

import (
	"slices"
	"sort"
	"time"
)

const (
	// The disk flushes by itself at half of maxKeptWrites, at flushAtBytes, or when it is idle.
	maxKeptWrites = 8192
	flushAtBytes  = 32 << 20
	flushWhenIdle = time.Second
)

// A keptLog is the writes since the last flush, oldest first. Which bytes are a block's newest is
// worked out only for a replay, so keeping a write costs one append.
type keptLog struct {
	writes []keptWrite
	bytes  int64 // Of buffers held.
	lastAt time.Duration
}

// A keptWrite with no buffer is a durable write or a trim: it only cancels older entries.
type keptWrite struct {
	offset, length int64
	buf            buffer
	zero           bool
}

// A flusher runs one SYNCHRONIZE CACHE at a time, for all the requests that wait for one.
type flusher struct {
	sync      command
	syncing   bool
	wantFlush bool
	flushers  deque[*Request] // Waiting for the next.
	covered   deque[*Request] // Waiting for the one in flight.
	coveredTo int             // How much of the log it covers.

	// lost makes the next flush fail, and drops counts the times that kept writes were given up.
	lost  bool
	drops uint64
}

// record notes a round that has changed the medium.
func (d *Disk) record(c *command, moved int64) {
	k := &d.kept
	if d.closed || !c.keep && len(k.writes) == 0 {
		return
	}
	w := keptWrite{offset: c.offset + c.done, length: moved, zero: c.op == OpZero}
	if c.keep {
		if r := c.request; !r.kept {
			r.kept, r.drops = true, d.drops
		}
		if w.buf = c.buf; !w.zero {
			w.buf = c.buf.slice(c.done, moved)
		}
		k.bytes += int64(w.buf.retain().length)
	}
	k.writes, k.lastAt = append(k.writes, w), d.in.now()
}

// forget drops the oldest n entries.
func (k *keptLog) forget(n int) {
	for _, w := range k.writes[:n] {
		k.bytes -= int64(w.buf.length)
		w.buf.release()
	}
	k.writes = slices.Delete(k.writes, 0, n)
}

// newest returns each block's newest bytes, where those are kept, in no overlapping pieces.
func (k *keptLog) newest() []keptWrite {
	type span struct{ start, end int64 }
	var pieces []keptWrite
	var newer []span // Sorted and apart.
	for _, w := range slices.Backward(k.writes) {
		piece := func(start, end int64) {
			if start < end && w.buf.chunk != nil {
				p := keptWrite{offset: start, length: end - start, buf: w.buf, zero: w.zero}
				if !w.zero {
					p.buf = w.buf.slice(start-w.offset, p.length)
				}
				pieces = append(pieces, p)
			}
		}
		at, whole := w.offset, span{w.offset, w.offset + w.length}
		first := sort.Search(len(newer), func(i int) bool { return newer[i].end >= w.offset })
		last := first
		for ; last < len(newer) && newer[last].start <= w.offset+w.length; last++ {
			piece(at, newer[last].start)
			at = max(at, newer[last].end)
			whole = span{min(whole.start, newer[last].start), max(whole.end, newer[last].end)}
		}
		piece(at, w.offset+w.length)
		newer = slices.Replace(newer, first, last, whole)
	}
	slices.Reverse(pieces)
	return pieces
}

func (d *Disk) flushDue() bool {
	return !d.syncing && (d.flushers.n > 0 || d.wantFlush ||
		d.kept.bytes >= flushAtBytes || len(d.kept.writes) >= maxKeptWrites/2)
}

func (d *Disk) startFlush() {
	if !d.flushDue() {
		return
	}
	if p := d.pick(); p != nil {
		d.syncing, d.wantFlush, d.coveredTo = true, false, len(d.kept.writes)
		d.flushers, d.covered = d.covered, d.flushers
		d.sync.send(p)
	}
}

// flushAgain voids the flush that was in flight.
func (d *Disk) flushAgain() {
	d.syncing, d.wantFlush = false, true
	for d.flushers.n > 0 {
		d.covered.pushBack(d.flushers.pop())
	}
	d.flushers, d.covered = d.covered, d.flushers
}

func (d *Disk) flushEnded(err error) {
	d.sync = command{task: task{owner: &d.sync}, disk: d, op: OpFlush}
	switch {
	case err != nil:
		// The cache may have let go of what it could not write, so a later success would mean nothing.
		d.kept.forget(d.coveredTo)
		d.lose()
	case d.owesReplay:
		d.flushAgain()
		return
	default:
		d.kept.forget(d.coveredTo)
	}
	d.syncing = false
	lost := d.lost
	for d.covered.n > 0 {
		r, outcome := d.covered.pop(), err
		if r.op == OpFlush && lost {
			if d.lost = false; outcome == nil {
				outcome = ErrLost
			}
		}
		r.finish(outcome)
	}
}

// lose records that an acknowledged write may not be on the medium, and cannot be put there.
func (d *Disk) lose() {
	d.lost = true
	d.drops++
}

func (d *Disk) dropKept() {
	if d.kept.bytes > 0 {
		d.lose()
	}
	d.kept.forget(len(d.kept.writes))
	d.coveredTo = 0
	d.cancelReplay()
}
