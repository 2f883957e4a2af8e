package initiator

import (
	"errors"
	"math/bits"
	"slices"
	"sync"
	"time"

	"srpd/initiator/internal/buffers"
	"srpd/initiator/internal/deque"
	"srpd/initiator/internal/inspect"
	"srpd/initiator/internal/step"
	"srpd/initiator/internal/writelog"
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
	paths    []*lunPath
	turn     int // Rotates the choice among equal paths.

	memory       *buffers.Account
	segmentBytes int64

	waiting deque.Deque[*Request] // For buffers, in order of arrival.
	queue   deque.Deque[*command] // For a path.
	writing []extent              // Commands in flight that change the medium, with all their rounds to come.
	work    step.Step
	closed  bool

	recovery
	flusher
	kept   writelog.Log
	keptAt time.Duration

	ops [OpZero + 1]OpStats

	// partial makes WriteAt of part of a block atomic.
	partial sync.RWMutex
}

type extent struct {
	start, end int64
	command    *command
}

func (in *Initiator) newDisk(info Info) *Disk {
	d := &Disk{in: in, info: info, settings: Settings{}.withDefaults(), segmentBytes: buffers.ChunkBytes}
	d.memory = in.pool.NewAccount(d.work.Soon)
	d.work.Bind(in.sched, d.step)
	d.sync = command{disk: d, op: OpFlush}
	d.former = in.unfenced[info.ID]
	d.fencePending = d.former != nil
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
	d.work.Soon()
	if len(d.paths) == 0 {
		return
	}
	d.settings = d.paths[0].s.settings
	info, size, transfer := d.info, int64(0), int64(buffers.ChunkBytes)
	var protected, cached, trims bool
	for _, p := range d.paths {
		d.settings.ReadOnly = d.settings.ReadOnly || p.s.settings.ReadOnly
		if p.state != PathUp && p.state != PathChecking || p.fingerprint != info.Fingerprint || p.info.Capacity.Bytes == 0 {
			continue
		}
		if size == 0 || p.info.Capacity.Bytes < size {
			size = p.info.Capacity.Bytes
		}
		transfer = min(transfer, p.transferBytes())
		protected = protected || p.info.Mode.ReadOnly
		cached = cached || p.mayCache()
		trims = trims || p.trimForm() != formNone
		info.Rotational = p.info.Rotational
	}
	if size > 0 {
		info.ReadOnly, info.WriteCache, info.CanTrim = protected, cached, trims
		d.segmentBytes = max(int64(1)<<(bits.Len64(uint64(transfer))-1), minSegmentBytes)
	}
	info.ReadOnly = info.ReadOnly || d.settings.ReadOnly
	if size > info.SizeBytes && !slices.ContainsFunc(d.paths, func(p *lunPath) bool { return p.state == PathChecking }) {
		d.in.logf(LevelInfo, nil, d, "grew from %d to %d bytes", info.SizeBytes, size)
		info.SizeBytes = size
	}
	if info != d.info {
		d.info = info
		d.in.changed.Soon()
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
	d.memory.Shrink(keepIdleChunk)
	d.watchHold(now)
	d.failQueued(now-d.settings.Hold, ErrHoldOver)
	if d.kept.Len() > 0 && now-d.keptAt >= flushWhenIdle && !d.syncing {
		d.wantFlush = true
	}
	if d.waiting.Len() > 0 && now-d.waiting.Front().began >= min(starvedAfter, d.settings.Hold/2) && !d.held() {
		d.in.endQuarantine(d)
	}
	if d.phase != serving || d.queue.Len() > 0 || d.flushDue() {
		d.work.Soon()
	}
}

// endQuarantine kills the channels whose quarantine holds memory that d could use.
func (in *Initiator) endQuarantine(d *Disk) {
	for _, s := range in.sessions {
		if s.Up() && (s.ch.Quarantines(d.memory) || d.memory.Short() && s.ch.Quarantines(nil)) {
			s.ch.Fail(errors.New("buffers of aborted commands are needed again"))
		}
	}
}

// failQueued ends the waiting requests that began before a time. Those in flight are the target's,
// and meet their fate when they come back.
func (d *Disk) failQueued(before time.Duration, err error) {
	for n := d.queue.Len(); n > 0 && d.queue.Front().request.began < before; n-- {
		d.queue.Pop().finish(err)
	}
	for n := d.flushers.Len(); n > 0 && d.flushers.Front().began < before; n-- {
		d.flushers.Pop().finish(err)
	}
	for n := d.waiting.Len(); n > 0 && d.waiting.Len() > 0 && d.waiting.Front().began < before; n-- {
		d.waiting.Pop().finish(err)
		d.work.Soon()
	}
}

// dispatch sends commands in order until one has to wait.
func (d *Disk) dispatch(queue *deque.Deque[*command]) {
	for phase := d.phase; queue.Len() > 0 && d.phase == phase && !d.recoveryPending(); {
		c := queue.Front()
		if c.op != OpRead && c.request != nil && !d.mayWrite(c) {
			return
		}
		p := d.pick()
		if p == nil {
			return
		}
		queue.Pop().send(p)
	}
}

// mayWrite holds a write back while an overlapping one is in flight: the target could apply the two
// in one order and answer in the other, and a replay would then change what reads had shown.
func (d *Disk) mayWrite(c *command) bool {
	if d.kept.Len()+len(d.writing) >= maxKeptWrites {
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
func (p *lunPath) rank() int {
	rank := 0
	if p.info.Access == inspect.NonOptimized {
		rank++
	}
	if p.s.in.now() < p.s.trustedAt {
		rank += 2
	}
	return rank
}

// pick chooses among the best paths one that can take a command now. If it finds none, it has
// arranged for the disk to be woken.
func (d *Disk) pick() *lunPath {
	var first *lunPath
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
	var best *lunPath
	d.turn++
	for i := range d.paths {
		p := d.paths[(d.turn+i)%len(d.paths)]
		if p.usable() && p.rank() == first.rank() && (best == nil || p.s.ch.InFlight() < best.s.ch.InFlight()) && p.takesCommand() {
			best = p
		}
	}
	return best
}

func (p *lunPath) takesCommand() bool {
	if p.s.in.now() < p.pausedUntil {
		return false
	}
	ch := p.s.ch
	room := ch.Room()
	if len(p.s.paths) > 1 && p.commands > 0 {
		// Cap a LUN at half the free credits, so that a stalled one cannot starve the others.
		room -= p.commands - 1
	}
	if limit := p.s.target.MaxPerLUN; room > 0 && (limit == 0 || p.commands < limit) {
		if !p.fresh() {
			p.examine(inspect.IdentityOnly)
		}
		return p.fresh()
	}
	ch.AwaitRoom(p.unit)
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
	d.closed = true
	d.memory.Close()
	for _, p := range d.paths {
		p.unbind()
	}
	in.disks = without(in.disks, d)
	delete(in.byID, d.info.ID)
	if in.byFingerprint[d.info.Fingerprint] = without(in.byFingerprint[d.info.Fingerprint], d); len(in.byFingerprint[d.info.Fingerprint]) == 0 {
		delete(in.byFingerprint, d.info.Fingerprint)
	}
	d.dropKept()
	d.memory.Shrink(0)
	d.work.Soon()
	in.changed.Soon()
}

// Status returns a snapshot.
func (d *Disk) Status() DiskStatus {
	st := DiskStatus{
		Info: d.info, State: DiskServing, Ops: d.ops, Replays: d.replays, Lost: d.lost, Unfenced: d.unfenced(),
		UnflushedBytes: d.kept.Bytes(), BufferBytes: d.memory.Bytes(),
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
func (d *Disk) Starved() bool { return d.waiting.Len() > 0 && !d.held() }
