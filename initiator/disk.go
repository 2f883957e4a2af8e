package initiator

import (
	"math/bits"
	"slices"
	"strings"
	"sync"

	"srpd/initiator/internal/buffers"
	"srpd/initiator/internal/durable"
	"srpd/initiator/internal/step"
)

// minSegmentBytes keeps a target with a tiny transfer limit from splitting a request into
// thousands of commands at once. A command then takes several rounds.
const minSegmentBytes = 64 << 10

// A Disk is one LUN over all its paths.
type Disk struct {
	in     *Initiator
	paths  []*lunPath
	memory *buffers.Account
	work   step.Step
	closed bool

	// Derived from the paths, by refresh.
	info         Info
	policy       Policy
	conflicts    string
	protected    bool // As the target last said.
	segmentBytes int64

	record *durable.Record

	// Grouped by concern. The file that declares each type tells its story.
	names        names
	samples      sampler
	users        users
	admission    admission
	queues       queues
	commits      commits
	kept         kept
	flush        flusher
	loss         loss
	recovery     recovery
	fence        fence
	cacheSetting cacheSetting
	replay       replayer
	hold         hold
	stats        stats
	reservation  reservation
	holes        holes

	// partial makes WriteAt of part of a block atomic.
	partial sync.RWMutex
}

// newDisk reports whether an earlier process has left a record. Call resume once the disk has its paths.
func (in *Initiator) newDisk(info Info) (d *Disk, found bool) {
	d = &Disk{in: in, info: info, protected: info.ReadOnly, policy: Settings{}.withDefaults().policy(), segmentBytes: buffers.ChunkBytes}
	d.memory = in.pool.NewAccount(d.work.Soon)
	d.work.Bind(in.sched, d.step)
	in.disks = append(in.disks, d)
	in.byID[info.ID] = d
	d.addName(Name{Fingerprint: info.Fingerprint, WWID: info.WWID, Serial: info.Serial})
	in.keepTicking()
	found = d.openRecord()
	d.restoreFence()
	d.inheritKey()
	return d, found
}

// Info describes the disk as it is now. Its identity never changes, and its size never shrinks.
func (d *Disk) Info() Info { return d.info }

// refresh derives the disk's settings and description from its paths.
func (d *Disk) refresh() {
	d.work.Soon()
	if len(d.paths) > 0 {
		d.refreshPolicy()
		d.refreshInfo()
	}
}

func (d *Disk) refreshPolicy() {
	paths := d.paths
	d.policy = paths[0].settings().policy()
	for _, p := range paths[1:] {
		d.policy = d.policy.safer(p.settings().policy())
	}
	var overruled []string
	for _, p := range paths {
		overruled = append(overruled, d.policy.overruled(p.settings().policy())...)
	}
	slices.Sort(overruled)
	if conflicts := strings.Join(slices.Compact(overruled), ", "); conflicts != d.conflicts {
		if d.conflicts = conflicts; conflicts != "" {
			d.in.logf(LevelWarn, nil, d, "its targets' settings disagree, so the safer ones hold: %s", conflicts)
		}
		d.in.changed.Soon()
	}
}

func (d *Disk) refreshInfo() {
	info, size, transfer := d.info, int64(0), int64(buffers.ChunkBytes)
	var protected, cached, trims bool
	for _, p := range d.paths {
		if !p.describesDisk() {
			continue
		}
		if size == 0 || p.info.Capacity.Bytes < size {
			size = p.info.Capacity.Bytes
		}
		transfer = min(transfer, p.transferBytes())
		protected = protected || p.info.Mode.ReadOnly
		cached = cached || p.mayCache()
		trims = trims || p.trimForm() != formNone
		info.Rotational, info.Geometry = p.info.Rotational, geometryOf(&p.info)
	}
	if size > 0 {
		if cached && !info.WriteCache && d.queues.writesSent > 0 {
			d.wantFlush() // The cache may have come on before writes that were taken for stored.
		}
		d.protected, info.WriteCache, info.CanTrim = protected, cached, trims
		d.segmentBytes = max(int64(1)<<(bits.Len64(uint64(transfer))-1), minSegmentBytes)
	}
	info.ReadOnly = d.protected || d.policy.ReadOnly
	if size > info.SizeBytes && !slices.ContainsFunc(d.paths, func(p *lunPath) bool { return p.state == PathChecking }) {
		d.in.logf(LevelInfo, nil, d, "grew from %d to %d bytes", info.SizeBytes, size)
		info.SizeBytes = size
		d.samples.Resize(size)
	}
	if info != d.info {
		d.info = info
		d.in.changed.Soon()
	}
}

// step moves everything on as far as it can go.
func (d *Disk) step() {
	d.lend()
	d.askAboutHoles()
	if d.closed {
		d.endFlush()
		d.failQueued(Forever, ErrClosed)
		return
	}
	d.vetPaths()
	d.linkPaths(0)
	d.endFlush()
	if d.commits.voided {
		d.resendVoid()
	}
	d.tendReservations()
	d.recover()
	if d.hold.over() && !d.held() {
		d.watchHold(d.in.now())
	}
	if d.hold.over() {
		d.failQueued(Forever, d.hold.err)
	} else if d.recovery.phase == serving {
		d.startFlush()
		d.restoreCacheSetting()
		d.dispatch()
	}
	d.recordFence()
}

func (d *Disk) tick() {
	now := d.in.now()
	d.memory.Shrink(keepIdleChunk)
	if d.watchHold(now); d.hold.since != 0 && !slices.ContainsFunc(d.paths, (*lunPath).usable) {
		d.lookForPath(now)
	}
	d.failQueued(now-d.policy.Hold, ErrHoldOver)
	d.resendVoid()
	d.tickUsers(now)
	d.tickSamples(now)
	d.tickKept(now)
	d.tickFlush(now)
	d.tickAdmission(now)
	d.tickStats(now)
	d.tickReservations(now)
	if d.recovery.phase != serving || d.recoveryPending() || d.queues.len() > 0 || d.flushDue() || d.cacheSetting.tries > 0 ||
		slices.ContainsFunc(d.paths, (*lunPath).joining) || d.holes.questions.Len() > 0 {
		d.work.Soon()
	}
}

// Close gives the disk up without a flush; requests fail with ErrClosed. Its sessions will find the
// LUN again unless they are closed too.
func (d *Disk) Close() {
	if d.closed {
		return
	}
	in := d.in
	d.saveFence()
	d.closed = true
	d.expireCalls()
	d.bequeathKey()
	d.memory.Close()
	for _, p := range d.paths {
		p.unbind()
		p.inspectSoon() // The LUN may still be there, and is found as a new disk.
	}
	in.disks = without(in.disks, d)
	delete(in.byID, d.info.ID)
	d.dropNames()
	d.closeRecord(true)
	d.memory.Shrink(0)
	d.work.Soon()
	in.changed.Soon()
}

// Status returns a snapshot.
func (d *Disk) Status() DiskStatus {
	log := &d.record.Log
	st := DiskStatus{
		Info: d.info, Policy: d.policy, Conflicts: d.conflicts, Twin: d.in.isTwin(d), Aliases: slices.Clone(d.names.all[1:]),
		Ops: d.stats.ops, Flushes: d.stats.flushes, FlushWait: d.stats.flushWait, Replays: d.replay.count,
		Unfenced: d.unfenced(), AtRisk: log.MemoryBytes() > 0, Stored: d.allStored(),
		UnflushedBytes: log.Bytes(), BufferBytes: d.memory.Bytes(), Reservation: d.reservationStatus(),
		Queued: d.admission.reads.Len() + d.admission.writes.Len() + d.queues.len() + d.flush.waiting.Len(),
	}
	for _, p := range d.paths {
		st.Paths = append(st.Paths, p.status())
	}
	st.State, st.HeldFor = d.State()
	if st.Loss.Reason, st.Lost = d.record.Loss(); st.Lost {
		st.LostFor = d.in.now() - d.loss.since
	}
	st.Loss.Serial = d.loss.count
	if st.State == DiskServing && d.fence.obstacle != "" && d.queues.hasWrites() {
		st.State, st.HeldFor = DiskHolding, d.in.now()-d.fence.since // Reads still pass.
	}
	if st.State == DiskHolding || st.State == DiskFailing {
		st.Reason = d.holdReason()
	}
	return st
}
