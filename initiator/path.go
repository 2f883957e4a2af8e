package initiator

import (
	"fmt"
	"slices"
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/channel"
	"srpd/initiator/internal/inspect"
	"srpd/initiator/internal/scsi"
)

// quietFor is how long a LUN may sit on commands before it is asked for unit attentions. Another
// host's reset may have dropped them all, and only a new command can tell.
const quietFor = 500 * time.Millisecond

// A lunPath is one LUN of one session. It outlives the session's channels.
type lunPath struct {
	s    *Session
	lun  LUN
	unit *channel.Unit
	disk *Disk

	state  PathState
	reason string
	// modeInDoubt says that the LUN has been reset or changed since it last described its cache.
	modeInDoubt bool
	fences      uint64
	nudged      bool // A question for unit attentions is under way.
	// voidedAt is the last tag that was sent before the cache may have lost what it had.
	voidedAt descriptors.Tag
	// undecided says that a fact is awaited which tells whose path this is.
	undecided bool

	// Grouped by concern. The file that declares each type tells its story.
	knowledge
	veto    veto
	link    link
	quirks  quirks
	traffic traffic
	rest    rest

	enrolment enrolment
}

func newPath(s *Session, lun LUN) *lunPath {
	p := &lunPath{s: s, lun: lun, state: PathDown}
	p.unit = channel.NewUnit(descriptors.LUN(scsi.SwapLUN(uint64(lun))), p)
	if s.Up() {
		p.state = PathChecking
	}
	return p
}

func (p *lunPath) status() PathStatus {
	t := &p.traffic
	st := PathStatus{
		Session: p.s, LUN: p.lun, Disk: p.disk, State: p.state, Reason: p.reason, Errors: t.errors,
		InFlight: t.commands, Fences: p.fences, Requests: t.requests, Bytes: t.bytes, Busy: t.busy,
		Registered: p.enrolment.registered,
	}
	if p.s.Up() {
		st.Oldest = p.s.ch.Oldest(p.unit)
	}
	if p.state == PathUnconfirmed {
		for _, d := range p.namesakes() {
			st.Namesakes = append(st.Namesakes, d.info.ID)
		}
	}
	if p.state == PathUp || p.state == PathNotReady {
		st.Access = Access(p.info.Access)
	}
	switch {
	case p.unit.Stalled():
		st.State, st.Reason = PathNotReady, "it answers neither its commands nor their abort"
	case p.state != PathUp:
	case p.veto.state == vetoed:
		st.State, st.Reason = PathRefused, reasonVetoed
	case p.disk != nil && !p.enrolled() && p.enrolment.problem != nil:
		st.State, st.Reason = PathNotReady, p.enrolment.problem.Error()
	case !p.vetted(), p.disk != nil && !p.enrolled():
		st.State = PathChecking
	case p.rest.active():
		st.State, st.Reason = PathResting, "it failed a "+p.rest.cause.Error()
	case p.info.Mode.ReadOnly:
		st.Reason = "write-protected on this path"
	}
	return st
}

// responsive reports whether the LUN answers to the disk's name here, and takes commands.
func (p *lunPath) responsive() bool { return p.state == PathUp && !p.unit.Stalled() && !p.s.stopping() }

// usable reports whether the path can carry I/O.
func (p *lunPath) usable() bool {
	return p.responsive() && p.link.intact && p.vetted() && p.enrolled() && p.disk.keyAwaited() == 0
}

// joining reports whether the path is up, and has yet to be let in.
func (p *lunPath) joining() bool { return p.state == PathUp && !(p.link.intact && p.vetted()) }

// aboutToServe reports whether the path lacks only a check that takes moments.
func (p *lunPath) aboutToServe() bool {
	return p.state == PathChecking || p.responsive() && p.veto.state != vetoed
}

// Wake implements channel.UnitOwner.
func (p *lunPath) Wake() {
	if p.disk != nil {
		p.disk.work.Soon()
	}
}

func (p *lunPath) setState(state PathState, reason string) {
	if state == p.state && reason == p.reason {
		return
	}
	p.state, p.reason = state, reason
	p.s.in.changed.Soon()
	p.Wake()
	switch state {
	case PathChecking, PathResting:
	case PathUp:
		p.modeInDoubt = false
		p.link.upAt = p.s.in.lastTag
	case PathNotReady, PathRefused, PathMissing, PathUnconfirmed:
		if p.disk != nil || state == PathRefused || state == PathUnconfirmed {
			p.s.in.logf(LevelWarn, p.s, p.disk, "LUN %v is %s: %s", p.lun, state, reason)
		}
		fallthrough
	case PathDown:
		p.unlink()
		p.unvet()
		p.doubtRegistration()
	}
}

// channelLost holds the disk at once, though the commands come back only when the channel is dead.
func (p *lunPath) channelLost() {
	if d := p.disk; d != nil && (p.unit.HoldsWrites() ||
		slices.ContainsFunc(d.queues.writing, func(w extent) bool { return w.command.path == p })) {
		d.needFence(p)
	}
	p.setState(PathDown, "")
	p.forgetInspections()
	p.unit.ChannelLost()
	p.quirks, p.traffic.pausedUntil, p.nudged = quirks{}, 0, false
}

func (p *lunPath) tick(now time.Duration) {
	p.tickInspection(now)
	p.tickRest(now)
	if t := &p.traffic; t.commands > 0 && now-t.heardAt >= quietFor && !p.nudged && p.responsive() {
		p.nudged = true
		p.query(scsi.TestUnitReady(), 0, func([]byte, scsi.Result) { p.nudged, t.heardAt = false, p.Now() })
	}
}

// query asks the LUN something outside an inspection, and starts one if the answer calls for it.
func (p *lunPath) query(cdb scsi.CDB, length int, done func([]byte, scsi.Result)) {
	p.Ask(cdb, length, func(data []byte, r scsi.Result) {
		p.react(r)
		done(data, r)
	})
}

func (p *lunPath) react(r scsi.Result) {
	switch r.Action() {
	case scsi.Attend:
		p.attend(r.Sense)
	case scsi.Unreachable:
		p.revalidate()
	default:
	}
}

// HandleSense acts on what sense data says beyond the fate of its own command.
func (p *lunPath) HandleSense(sense scsi.Sense) {
	d := p.disk
	p.noticeSense(sense)
	switch {
	case sense.Deferred && sense.Key > scsi.RecoveredError && d != nil:
		if p.vetted() {
			d.earlierWriteFailed(sense)
		}
	case sense.Key != scsi.UnitAttention:
	case sense.Code == scsi.LUNsChanged:
		p.s.lunsChanged(p)
	case sense.Code.ASC() == 0x28 || sense.Reset():
		// SCST greets every login so. That says nothing of a cache which another path has in sight.
		if p.modeInDoubt = true; d != nil && p.link.intact && sense.PowerOn() {
			d.voidWrites()
		}
	case sense.Code.ASC() == 0x2a && d != nil: // ALUA states and sizes change on all paths at once.
		p.modeInDoubt = true
		d.inspectAll(p)
	}
}

// ResponseLost implements channel.UnitOwner.
func (p *lunPath) ResponseLost() {
	if p.disk != nil && p.link.intact {
		p.disk.voidWrites()
	}
}

// Aborting implements channel.UnitOwner.
func (p *lunPath) Aborting() {
	if p.disk != nil {
		p.disk.complain(fmt.Errorf("a command to LUN %v timed out; aborting it", p.lun))
	} else {
		p.s.in.logf(LevelWarn, p.s, nil, "a command to LUN %v timed out; aborting it", p.lun)
	}
}

// Stalled implements channel.UnitOwner.
func (p *lunPath) Stalled() {
	if p.mayEndConnection() {
		p.s.ch.Fail(fmt.Errorf("a command to LUN %v timed out and could not be aborted", p.lun))
	}
}

// mayEndConnection allows the last rung of error recovery, unless it would cost a working LUN its
// session, or lose sight of a write that is still running.
func (p *lunPath) mayEndConnection() bool {
	return (!p.s.serves(p) || p.s.ch.Choked()) && (!p.s.holdsWrites() || p.disk != nil && p.disk.policy.Fence == FenceNone)
}

// vanish handles a LUN that the target does not offer. A disk keeps the path, to wait for it.
func (p *lunPath) vanish() {
	p.stopInspecting()
	p.setState(PathMissing, inspect.ErrNoLUN.Error())
	if p.disk == nil && p.unit.InFlight() == 0 && p.inspection == nil {
		p.s.paths = without(p.s.paths, p)
	}
}

func (p *lunPath) bind(d *Disk) {
	p.disk = d
	d.addPlace(p.place())
	p.unit.PauseQueries(d.recovery.phase == fencing)
	d.paths = append(slices.Clone(d.paths), p)
	d.refresh()
	p.s.in.changed.Soon()
}

func (p *lunPath) unbind() {
	d := p.disk
	if d == nil {
		return
	}
	p.Distrust()
	p.unlink()
	p.unvet()
	p.doubtRegistration()
	p.disk, p.rest = nil, rest{}
	p.unit.PauseQueries(false)
	d.paths = without(d.paths, p)
	d.refresh()
	p.s.in.changed.Soon()
}
