package initiator

import (
	"math/bits"
	"slices"
	"strings"
	"sync"

	"srpd/initiator/internal/buffers"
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

	// Grouped by concern. The file that declares each type tells its story.
	names     names
	proof     prover
	admission admission
	queues    queues
	cache     cache
	flush     flusher
	loss      loss
	recovery  recovery
	replay    replayer
	hold      hold
	stats     stats

	reservation reservation
	holes       holes

	// partial makes WriteAt of part of a block atomic.
	partial sync.RWMutex
}

func (in *Initiator) newDisk(info Info) *Disk {
	d := &Disk{in: in, info: info, protected: info.ReadOnly, policy: Settings{}.withDefaults().policy(), segmentBytes: buffers.ChunkBytes}
	d.memory = in.pool.NewAccount(d.work.Soon)
	d.work.Bind(in.sched, d.step)
	in.disks = append(in.disks, d)
	in.byID[info.ID] = d
	d.addName(Name{info.Fingerprint, info.WWID, info.Serial})
	d.inheritFence()
	d.inheritKey()
	d.noteAnchor()
	in.keepTicking()
	return d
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
	paths := slices.DeleteFunc(slices.Clone(d.paths), func(p *lunPath) bool { return p.proof.newcomer })
	if len(paths) == 0 {
		paths = d.paths
	}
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
		if cached && !info.WriteCache && d.proof.writes > 0 {
			d.wantFlush() // The cache may have come on before writes that were taken for stored.
			d.work.Soon()
		}
		d.protected, info.WriteCache, info.CanTrim = protected, cached, trims
		d.segmentBytes = max(int64(1)<<(bits.Len64(uint64(transfer))-1), minSegmentBytes)
	}
	info.ReadOnly = d.protected || d.policy.ReadOnly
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
	d.askAboutHoles()
	if d.closed {
		d.endFlush()
		d.failQueued(Forever, ErrClosed)
		return
	}
	d.prove()
	d.linkPaths()
	d.endFlush()
	d.tendReservations()
	d.recover()
	if d.hold.over() && !d.held() {
		d.watchHold(d.in.now())
	}
	if d.hold.over() {
		d.failQueued(Forever, ErrHoldOver)
	} else if d.recovery.phase == serving {
		d.startFlush()
		d.dispatch()
	}
}

func (d *Disk) tick() {
	now := d.in.now()
	d.memory.Shrink(keepIdleChunk)
	if d.watchHold(now); d.hold.since != 0 && !slices.ContainsFunc(d.paths, (*lunPath).usable) {
		d.lookForPath(now)
	}
	d.failQueued(now-d.policy.Hold, ErrHoldOver)
	d.tickProof(now)
	d.tickReplay()
	d.tickCache(now)
	d.tickFlush(now)
	d.tickAdmission(now)
	d.tickStats(now)
	d.tickReservations(now)
	if d.recovery.phase != serving || d.recoveryPending() || d.queues.len() > 0 || d.flushDue() || d.cache.joining ||
		d.holes.questions.Len() > 0 {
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
	d.bequeathFence()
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
	d.dropKept("the disk was closed")
	d.memory.Shrink(0)
	d.work.Soon()
	in.changed.Soon()
}

// Status returns a snapshot.
func (d *Disk) Status() DiskStatus {
	st := DiskStatus{
		Info: d.info, Policy: d.policy, Conflicts: d.conflicts, Twin: d.in.isTwin(d),
		Ops: d.stats.ops, Replays: d.replay.count, Unfenced: d.unfenced(),
		Lost: d.loss.stands(), Loss: d.loss.status(), AtRisk: d.atRisk(), Stored: d.allStored(),
		UnflushedBytes: d.cache.kept.Bytes() + d.cache.missing.Bytes(), MissingBytes: d.cache.missing.Bytes(),
		BufferBytes: d.memory.Bytes(), Reservation: d.reservationStatus(),
		Queued: d.admission.reads.Len() + d.admission.writes.Len() + d.queues.len() + d.flush.waiting.Len(),
	}
	for _, p := range d.paths {
		st.Paths = append(st.Paths, p.status())
	}
	st.State, st.HeldFor = d.State()
	if d.loss.stands() {
		st.LostFor = d.in.now() - d.loss.since
	}
	if st.State == DiskHolding || st.State == DiskFailing {
		st.Reason = d.holdReason()
	}
	return st
}
