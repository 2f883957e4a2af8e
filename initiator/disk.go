package initiator

import (
	"errors"
	"math/bits"
	"slices"
	"sync"
	"time"
)

// minSegmentBytes keeps a target with a tiny transfer limit from splitting a request into
// thousands of commands at once. A command then takes several rounds.
const minSegmentBytes = 64 << 10

// starvedAfter is how long a request waits for buffers before any in quarantine are fetched back.
const starvedAfter = 2 * time.Second

// A Disk is one LUN over all its paths.
type Disk struct {
	in       *Initiator
	info     Info
	settings Settings
	paths    []*path
	turn     int // Rotates the choice among equal paths.

	memory       memory
	segmentBytes int64
	quarantined  int

	waiting deque[*Request] // For buffers, in order of arrival.
	queue   deque[*command] // For a path.
	writing []extent        // Commands in flight that change the medium, with all their rounds to come.
	work    step
	closed  bool

	recovery
	flusher
	kept keptLog

	ops [OpZero + 1]OpStats

	// partial makes WriteAt of part of a block atomic.
	partial sync.RWMutex
}

type extent struct {
	start, end int64
	command    *command
}

func (in *Initiator) newDisk(info Info) *Disk {
	d := &Disk{in: in, info: info, settings: Settings{}.withDefaults(), segmentBytes: chunkBytes}
	d.memory = memory{in: in, freed: &d.work}
	d.work.bind(in.sched, d.step)
	d.sync = command{disk: d, op: OpFlush}
	d.sync.owner = &d.sync
	d.former = in.unfenced[info.ID]
	d.owesFence = d.former != nil
	delete(in.unfenced, info.ID)

	in.disks = append(in.disks, d)
	in.byID[info.ID] = d
	in.byFingerprint[info.Fingerprint] = append(in.byFingerprint[info.Fingerprint], d)
	in.keepTicking()
	return d
}

// Info describes the disk as it is now. Its identity never changes, and its size never shrinks.
func (d *Disk) Info() Info { return d.info }

// refresh derives the disk's settings and description from its paths.
func (d *Disk) refresh() {
	d.work.soon()
	if len(d.paths) == 0 {
		return
	}
	d.settings = d.paths[0].s.settings
	info, size, transfer := d.info, int64(0), int64(chunkBytes)
	var protected, cached, trims bool
	for _, p := range d.paths {
		d.settings.ReadOnly = d.settings.ReadOnly || p.s.settings.ReadOnly
		if p.state != PathUp && p.state != PathChecking || p.fingerprint != info.Fingerprint || p.facts.capacity.Bytes == 0 {
			continue
		}
		if size == 0 || p.facts.capacity.Bytes < size {
			size = p.facts.capacity.Bytes
		}
		transfer = min(transfer, p.transferBytes())
		protected = protected || p.facts.mode.ReadOnly
		cached = cached || p.mayCache()
		trims = trims || p.trimForm() != formNone
		info.Rotational = p.facts.rotational
	}
	if size > 0 {
		info.ReadOnly, info.WriteCache, info.CanTrim = protected, cached, trims
		d.segmentBytes = max(int64(1)<<(bits.Len64(uint64(transfer))-1), minSegmentBytes)
	}
	info.ReadOnly = info.ReadOnly || d.settings.ReadOnly
	if size > info.SizeBytes && !slices.ContainsFunc(d.paths, func(p *path) bool { return p.state == PathChecking }) {
		d.in.logf(LevelInfo, nil, d, "grew from %d to %d bytes", info.SizeBytes, size)
		info.SizeBytes = size
	}
	if info != d.info {
		d.info = info
		d.in.changed.soon()
	}
}

// step moves everything on as far as it can go.
func (d *Disk) step() {
	d.lend()
	if d.closed {
		d.failQueued(Forever, ErrClosed)
		return
	}
	d.recover()
	if d.failing {
		d.failQueued(Forever, ErrHoldOver)
	} else if d.phase == serving {
		d.startFlush()
		d.dispatch(&d.queue)
	}
}

func (d *Disk) tick() {
	now := d.in.now()
	d.memory.shrink(keepIdleChunk)
	d.watchHold(now)
	d.failQueued(now-d.settings.Hold, ErrHoldOver)
	if len(d.kept.writes) > 0 && now-d.kept.lastAt >= flushWhenIdle && !d.syncing {
		d.wantFlush = true
	}
	if d.waiting.n > 0 && now-d.waiting.front().began >= min(starvedAfter, d.settings.Hold/2) && !d.held() {
		d.in.endQuarantine(d)
	}
	if d.phase != serving || d.queue.n > 0 || d.flushDue() {
		d.work.soon()
	}
}

// endQuarantine kills the channels whose quarantine holds memory that d could use.
func (in *Initiator) endQuarantine(d *Disk) {
	for _, s := range in.sessions {
		if s.Up() && slices.ContainsFunc(s.ch.quarantined, func(q quarantined) bool { return q.disk == d || d.memory.short }) {
			s.ch.fail(errors.New("buffers of aborted commands are needed again"))
		}
	}
}

// failQueued ends the waiting requests that began before a time. Those in flight are the target's,
// and meet their fate when they come back.
func (d *Disk) failQueued(before time.Duration, err error) {
	for n := d.queue.n; n > 0 && d.queue.front().request.began < before; n-- {
		d.queue.pop().finish(err)
	}
	for n := d.flushers.n; n > 0 && d.flushers.front().began < before; n-- {
		d.flushers.pop().finish(err)
	}
	for n := d.waiting.n; n > 0 && d.waiting.n > 0 && d.waiting.front().began < before; n-- {
		d.waiting.pop().finish(err)
		d.work.soon()
	}
}

// dispatch sends commands in order until one has to wait.
func (d *Disk) dispatch(queue *deque[*command]) {
	for phase := d.phase; queue.n > 0 && d.phase == phase && !d.owes(); {
		c := queue.front()
		if c.op != OpRead && c.request != nil && !d.mayWrite(c) {
			return
		}
		p := d.pick()
		if p == nil {
			return
		}
		queue.pop().send(p)
	}
}

// mayWrite holds a write back while an overlapping one is in flight: the target could apply the two
// in one order and answer in the other, and a replay would then change what reads had shown.
func (d *Disk) mayWrite(c *command) bool {
	if len(d.kept.writes)+len(d.writing) >= maxKeptWrites {
		return false
	}
	start, end := c.offset+c.done, c.offset+c.length
	for _, w := range d.writing {
		if start < w.end && w.start < end {
			return false
		}
	}
	return true
}

// rank orders paths; the lowest is best.
func (p *path) rank() int {
	rank := 0
	if p.facts.access == AccessNonOptimized {
		rank++
	}
	if p.s.in.now() < p.s.trustedAt {
		rank += 2
	}
	return rank
}

// pick chooses among the best paths one that can take a command now. If it finds none, it has
// arranged for the disk to be woken.
func (d *Disk) pick() *path {
	var first *path
	for _, p := range d.paths {
		if p.usable() && (first == nil || p.rank() < first.rank()) {
			first = p
		}
	}
	if first == nil || len(d.paths) == 1 || d.settings.PathPolicy == Failover {
		if first != nil && first.takesCommand() {
			return first
		}
		return nil
	}
	var best *path
	d.turn++
	for i := range d.paths {
		p := d.paths[(d.turn+i)%len(d.paths)]
		if p.usable() && p.rank() == first.rank() && (best == nil || p.s.ch.inFlight < best.s.ch.inFlight) && p.takesCommand() {
			best = p
		}
	}
	return best
}

func (p *path) takesCommand() bool {
	if p.s.in.now() < p.pausedUntil {
		return false
	}
	ch := p.s.ch
	room := ch.room(ordinary)
	if len(p.s.paths) > 1 && p.commands > 0 {
		// A LUN leaves as much as it takes, so that one which stalls cannot stop the others.
		room -= p.commands - 1
	}
	if limit := p.s.target.MaxPerLUN; room > 0 && (limit == 0 || p.commands < limit) {
		if !p.fresh() {
			p.examine(identityOnly)
		}
		return p.fresh()
	}
	if !p.starved {
		p.starved = true
		ch.starved.pushBack(p)
	}
	return false
}

// Close gives the disk up without a flush; requests fail with ErrClosed. Its sessions will find the
// LUN again unless they are closed too.
func (d *Disk) Close() {
	if d.closed {
		return
	}
	in := d.in
	if d.unfenced() {
		in.unfenced[d.info.ID] = d
	}
	d.closed, d.memory.closed = true, true
	for _, p := range d.paths {
		p.unbind()
	}
	in.disks = without(in.disks, d)
	delete(in.byID, d.info.ID)
	if in.byFingerprint[d.info.Fingerprint] = without(in.byFingerprint[d.info.Fingerprint], d); len(in.byFingerprint[d.info.Fingerprint]) == 0 {
		delete(in.byFingerprint, d.info.Fingerprint)
	}
	d.dropKept()
	d.memory.shrink(0)
	d.work.soon()
	in.changed.soon()
}

// Status returns a snapshot.
func (d *Disk) Status() DiskStatus {
	st := DiskStatus{
		Info: d.info, State: DiskServing, Ops: d.ops, Replays: d.replays, Lost: d.lost, Unfenced: d.unfenced(),
		UnflushedBytes: d.kept.bytes, BufferBytes: int64(len(d.memory.chunks)) * chunkBytes,
	}
	for _, p := range d.paths {
		st.Paths = append(st.Paths, p.status())
	}
	st.State, st.HeldFor = d.State()
	if st.State == DiskHolding || st.State == DiskFailing {
		st.Reason = d.holdReason()
	}
	return st
}

// State is the cheap part of Status.
func (d *Disk) State() (state DiskState, heldFor time.Duration) {
	if d.heldSince != 0 {
		heldFor = d.in.now() - d.heldSince
	}
	switch {
	case d.closed:
		return DiskClosed, 0
	case !d.held():
		return DiskServing, 0
	case d.failing:
		return DiskFailing, heldFor
	}
	return DiskHolding, heldFor
}

// Starved reports whether requests are waiting for buffers that other requests hold.
func (d *Disk) Starved() bool { return d.waiting.n > 0 && !d.held() }
