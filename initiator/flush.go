package initiator

// A flush succeeds only if every write answered before it is durable, even if the target lost its
// cache between the two. So the disk keeps such writes, in the buffers they came in, until a
// SYNCHRONIZE CACHE that no fault came near has covered them.

import (
	"time"

	"srpd/initiator/internal/deque"
	"srpd/initiator/internal/writelog"
)

const (
	// The disk flushes by itself at half of maxKeptWrites, at flushAtBytes, or when it is idle.
	maxKeptWrites = 8192
	flushAtBytes  = 32 << 20
	flushWhenIdle = time.Second
)

// A flusher runs one SYNCHRONIZE CACHE at a time, for all the requests that wait for one.
type flusher struct {
	sync      command
	syncing   bool
	wantFlush bool
	flushers  deque.Deque[*Request] // Waiting for the next.
	covered   deque.Deque[*Request] // Waiting for the one in flight.
	coveredTo int                   // How much of the log it covers.

	// lost makes the next flush fail, and drops counts the times that kept writes were given up.
	lost  bool
	drops uint64
}

// record notes a round that has changed the medium.
func (d *Disk) record(c *command, moved int64) {
	k := &d.kept
	if d.closed || !c.keep && k.Len() == 0 {
		return
	}
	w := writelog.Write{Offset: c.offset + c.done, Length: moved, Zero: c.op == OpZero}
	if c.keep {
		if r := c.request; !r.kept {
			r.kept, r.drops = true, d.drops
		}
		if w.Buf = c.buf; !w.Zero {
			w.Buf = c.buf.Slice(c.done, moved)
		}
	}
	k.Append(w)
	d.keptAt = d.in.now()
}

func (d *Disk) flushDue() bool {
	return !d.syncing && (d.flushers.Len() > 0 || d.wantFlush ||
		d.kept.Bytes() >= flushAtBytes || d.kept.Len() >= maxKeptWrites/2)
}

func (d *Disk) startFlush() {
	if !d.flushDue() {
		return
	}
	if p := d.pick(); p != nil {
		d.syncing, d.wantFlush, d.coveredTo = true, false, d.kept.Len()
		d.flushers, d.covered = d.covered, d.flushers
		d.sync.send(p)
	}
}

// flushAgain voids the flush that was in flight.
func (d *Disk) flushAgain() {
	d.syncing, d.wantFlush = false, true
	for d.flushers.Len() > 0 {
		d.covered.PushBack(d.flushers.Pop())
	}
	d.flushers, d.covered = d.covered, d.flushers
}

func (d *Disk) flushEnded(err error) {
	d.sync = command{disk: d, op: OpFlush}
	switch {
	case err != nil:
		// The cache may have let go of what it could not write, so a later success would mean nothing.
		d.kept.Forget(d.coveredTo)
		d.lose()
	case d.replayPending:
		d.flushAgain()
		return
	default:
		d.kept.Forget(d.coveredTo)
	}
	d.syncing = false
	lost := d.lost
	for d.covered.Len() > 0 {
		r, outcome := d.covered.Pop(), err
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
	if d.kept.Bytes() > 0 {
		d.lose()
	}
	d.kept.Forget(d.kept.Len())
	d.coveredTo = 0
	d.cancelReplay()
}
