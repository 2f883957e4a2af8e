package seeds

import (
	"cmp"
	"errors"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

// A volume is one LUN, seen from the target, from the initiator and by the model.
type volume struct {
	*model
	number, firstNumber initiator.LUN
	lun                 *sim.LUN
	stranger            *sim.LUN // What a swap puts in its place.
	swapped             bool
	cached              bool // From the start.
	clients             []*client
	scratch             []byte
	longest             int // Blocks in one request.

	// hurt: a command has been failed for good, so requests may fail too. lost: the disk has reported
	// a loss, which entitles one flush to fail once all is well again.
	hurt, lost bool
	// aborted: a host has begun to give up commands.
	aborted, writeBackFails bool
	// Reads that begin before blindUntil may overtake the news that the cache was lost.
	blindUntil time.Duration
	// reserved says that a host outside the simulation keeps both from writing.
	reserved bool
}

// A client keeps one request going at a time.
type client struct {
	world   *world
	volume  *volume
	host    *host // Nil means whichever is active.
	once    bool  // It makes no request by itself.
	on      *host
	disk    *initiator.Disk
	request *initiator.Request
	naps    int // Voids the wake-up of an earlier nap.

	orphaned     bool // Its host is being fenced, so the outcome of its request is unknown.
	busy, inCall bool
	op           initiator.Op
	first, count int
	fua          bool
	since        moment
	began        time.Duration
	change       *change
	err          error
}

func (c *client) nap() {
	w := c.world
	d := w.upTo(w.pause)
	if !w.oneIn(4) {
		d = w.upTo(200 * time.Microsecond)
	}
	c.naps++
	naps := c.naps
	w.clock.After(d, func() {
		if naps == c.naps {
			c.wake()
		}
	})
}

func (c *client) canBegin() bool {
	w := c.world
	return !c.busy && !w.pair.switching && cmp.Or(c.host, w.active).disks[c.volume.id] != nil
}

func (c *client) wake() {
	w, blocks := c.world, len(c.volume.blocks)
	if c.busy || w.healed {
		return
	}
	if !c.canBegin() {
		c.nap()
		return
	}
	count := 1 + w.rand.IntN(pick(w, 1, 4, 4, 16, blocks))
	count = min(count, c.volume.longest)
	first := w.rand.IntN(blocks - count + 1)
	if w.oneIn(2) {
		first = min(first, w.rand.IntN(4)) // Races need company.
	}
	op := w.mix[w.rand.IntN(len(w.mix))]
	if op == initiator.OpTrim && !c.volume.lun.Config().Thin {
		op = initiator.OpWrite
	}
	c.begin(op, first, count, op != initiator.OpRead && op != initiator.OpFlush && w.oneIn(6))
}

func (c *client) begin(op initiator.Op, first, count int, fua bool) {
	w, v := c.world, c.volume
	if op == initiator.OpFlush {
		first, count = 0, 0
	}
	c.on, c.began = cmp.Or(c.host, w.active), w.clock.Now()
	if d := c.on.disks[v.id]; c.disk != d {
		c.disk, c.request = d, d.NewRequest(c)
	}
	c.op, c.first, c.count, c.fua, c.change = op, first, count, fua, nil
	c.busy, c.inCall = true, true
	w.busy++
	ready, err := c.request.Begin(op, int64(first*v.blockBytes), int64(count*v.blockBytes), fua)
	c.inCall = false
	if err != nil {
		c.judge(err)
		c.end()
	} else if ready {
		c.Ready()
	} else if !w.healed && !c.once && w.oneIn(10) { // A client that goes away while it waits.
		c.release()
	}
}

func (c *client) Ready() {
	w, v := c.world, c.volume
	c.checkCallback()
	if c.orphaned || !w.healed && !c.once && w.oneIn(50) { // A client that goes away before it starts.
		c.release()
		return
	}
	if c.op == initiator.OpRead || c.op == initiator.OpFlush {
		c.since = v.tick()
	} else {
		c.change, c.on.wrote = v.begin(c.op, c.first, c.count), true
		c.since = c.change.start
	}
	if c.op == initiator.OpWrite {
		c.eachBlock(func(p []byte, block int) { v.stamp(p, block, c.since) })
	}
	if w.trace != nil {
		w.trace("client: lun %d: %s %d+%d fua=%v starts as %d", v.number, opNames[c.op], c.first, c.count, c.fua, c.since)
	}
	c.inCall = true
	c.request.Start()
	c.inCall = false
}

func (c *client) checkCallback() {
	if c.inCall || !c.busy {
		c.world.failf("a waiter was called from inside its request, or with no request open")
	}
}

func (c *client) eachBlock(visit func(p []byte, block int)) {
	block, size := c.first, c.volume.blockBytes
	for _, b := range c.request.Buffers() {
		for ; len(b) >= size; b, block = b[size:], block+1 {
			visit(b[:size], block)
		}
	}
	if block != c.first+c.count {
		c.world.failf("a request of %d blocks has buffers for %d", c.count, block-c.first)
	}
}

func (c *client) Done(err error) {
	w, v := c.world, c.volume
	c.checkCallback()
	if w.trace != nil {
		w.trace("client: lun %d: %s %d ends: %v", v.number, opNames[c.op], c.since, err)
	}
	if c.orphaned {
		c.release()
		return
	}
	c.judge(err)
	durable := c.fua || w.settings.CacheRule() == initiator.UnflushedFUA && (c.op == initiator.OpWrite || c.op == initiator.OpZero)
	if c.change != nil {
		v.finish(c.change, err == nil, durable)
	}
	switch {
	case err != nil:
		if c.op == initiator.OpFlush && !errors.Is(err, initiator.ErrClosed) {
			if v.flushFailed(); w.oneIn(2) {
				w.acknowledge(c.on, v)
			}
		}
	case c.op == initiator.OpFlush:
		if c.on.lossStands[v.id] {
			w.failf("wrong data: a flush of lun %d succeeded though its loss was never acknowledged", v.number)
		}
		if w.pair.guard != bySharing { // There, every write is checked as it ends.
			w.checkMedium(v, "a flush", 0, len(v.blocks), c.since, afterFlush)
			v.flushed(c.since)
		}
	case durable:
		w.checkMedium(v, "a write that is answered as stored", c.first, c.count, v.tick(), afterLoss)
	case c.op == initiator.OpRead:
		c.checkRead()
		if !w.healed && w.oneIn(8) { // A slow reader: its buffers must stay as they are.
			c.inCall = true
			w.clock.After(w.upTo(2*w.settings.CommandTimeout), func() { c.inCall = false; c.checkRead(); c.release() })
			return
		}
	}
	c.release()
}

func (c *client) checkRead() {
	reflects := byRead
	if c.began <= c.volume.blindUntil {
		reflects = func(*change) bool { return false }
	}
	c.eachBlock(func(p []byte, block int) {
		if err := c.volume.check(p, block, c.since, reflects); err != nil {
			c.world.failf("wrong data: a read of lun %d: %v", c.volume.number, err)
		}
	})
}

// judge allows an error only if something has happened that explains it.
func (c *client) judge(err error) {
	w, v := c.world, c.volume
	c.err = err
	w.noticeLoss(c.on, v)
	switch {
	case err == nil:
		w.succeeded++
	case errors.Is(err, initiator.ErrClosed) && c.disk != c.on.disks[v.id]:
	case v.lost && (c.op == initiator.OpFlush || errors.Is(err, initiator.ErrLost) && !w.recovered):
	case v.writeBackFails && (c.op == initiator.OpFlush || c.fua): // Its report may have been waiting.
	case w.recovered:
		w.failf("a %s failed though the disk had recovered: %v", opNames[c.op], err)
	case errors.Is(err, initiator.ErrHoldOver) && w.clock.Now()-w.began >= w.settings.Hold:
	case v.hurt:
	case errors.Is(err, initiator.ErrReadOnly) && w.pair.guard == byReadOnly && len(c.on.retired) > 0: // As it was adopted.
	default:
		w.failf("a %s of lun %d failed without cause: %v", opNames[c.op], v.number, err)
	}
}

func (c *client) release() {
	c.request.Release()
	c.end()
}

func (c *client) end() {
	c.busy, c.orphaned = false, false
	c.world.busy--
	if !c.world.healed && !c.once {
		c.nap()
	}
}

func (w *world) checkMedium(v *volume, after string, first, count int, since moment, reflects view) {
	for block := first; block < first+count; block++ {
		v.lun.PeekMedium(v.scratch, int64(block*v.blockBytes))
		if err := v.check(v.scratch, block, since, reflects); err != nil {
			w.failf("wrong data: the medium of lun %d after %s: %v", v.number, after, err)
		}
	}
}
