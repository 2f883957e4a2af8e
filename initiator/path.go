package initiator

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"srpd/initiator/internal/channel"
	"srpd/initiator/internal/inspect"
	"srpd/initiator/internal/scsi"
)

const (
	// A LUN that is not ready is asked again after retrySoon, and ever more slowly up to retryLate.
	retrySoon = 100 * time.Millisecond
	retryLate = time.Second
)

// A lunPath is one LUN of one session. It outlives the session's channels.
type lunPath struct {
	s    *Session
	lun  LUN
	unit *channel.Unit
	disk *Disk

	state  PathState
	reason string
	// info and fingerprint are from the latest thorough inspection that ended well.
	info        inspect.Info
	fingerprint string
	// candidate says that they describe a LUN which is not, or not yet, this path's disk.
	candidate bool
	// identityCurrent says that the latest inspection ended well, so that they describe the LUN as it is.
	identityCurrent bool
	// cacheSuspect says that the target may have lost its cache since this path was last up.
	cacheSuspect bool
	// unbroken says that a LUN with no identity has been in sight ever since it became the disk.
	unbroken bool

	inspection   *inspect.Inspection
	inspectAt    time.Duration // Of the next one out of turn; 0 means none.
	inspectPause time.Duration
	// seenAt is when the LUN last proved its identity, or was sent I/O while that proof was fresh.
	// A swap has a gap, and a command that falls into it is refused.
	seenAt time.Duration

	commands    int // The unit's tasks that are I/O.
	pausedUntil time.Duration
	stuckAt     time.Duration

	// What the LUN has turned out not to support.
	noFUA, noUnmap, noUnmapBit, noWriteSame bool
	writeSameBlocks                         uint32

	fences, requests, bytes uint64
	busy                    time.Duration
}

func (p *lunPath) status() PathStatus {
	st := PathStatus{
		Session: p.s, LUN: p.lun, Disk: p.disk, State: p.state, Reason: p.reason,
		InFlight: p.commands, Fences: p.fences, Requests: p.requests, Bytes: p.bytes, Busy: p.busy,
	}
	if p.state == PathUp || p.state == PathNotReady {
		st.Access = Access(p.info.Access)
	}
	return st
}

func (p *lunPath) usable() bool { return p.state == PathUp && !p.unit.Stuck() && !p.s.stopping() }

// starting reports whether a new LUN may be ready if we wait a little.
func (p *lunPath) starting() bool {
	return p.disk == nil && p.state == PathNotReady && p.info.Access != inspect.Standby && p.info.Access != inspect.Unavailable
}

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
	case PathChecking:
	case PathUp:
		if p.cacheSuspect {
			p.cacheSuspect = false
			p.disk.needReplay()
		}
	case PathNotReady, PathRefused, PathMissing:
		if p.disk != nil || state == PathRefused {
			p.s.in.logf(LevelWarn, p.s, p.disk, "LUN %v is %s: %s", p.lun, state, reason)
		}
		fallthrough
	case PathDown:
		p.cacheSuspect = true
		p.unbroken = p.unbroken && state == PathNotReady
	}
}

// channelLost holds the disk at once, though the commands come back only when the channel is dead.
func (p *lunPath) channelLost() {
	if d := p.disk; d != nil {
		if slices.ContainsFunc(d.writing, func(w extent) bool { return w.command.path == p }) {
			d.needFence()
		}
		d.needReplay()
	}
	p.setState(PathDown, "")
	p.inspection, p.inspectAt, p.inspectPause, p.pausedUntil = nil, 0, 0, 0
	p.candidate = false
	p.unit.ChannelLost()
	p.noFUA, p.noUnmap, p.noUnmapBit, p.noWriteSame, p.writeSameBlocks = false, false, false, false, 0
}

// Distrust keeps I/O off the path until an inspection has ended well.
func (p *lunPath) Distrust() {
	if p.state == PathUp {
		p.setState(PathChecking, "")
	}
}

// examine starts an inspection. A thorough one replaces any that is under way.
func (p *lunPath) examine(depth inspect.Depth) {
	switch {
	case !p.s.Up():
	case p.inspection == nil:
		p.inspection = inspect.Start(p, depth)
	case depth == inspect.Thorough:
		p.inspection.Restart()
	}
}

func (p *lunPath) Now() time.Duration { return p.s.in.now() }

func (p *lunPath) Ask(cdb scsi.CDB, length int, done func([]byte, scsi.Result)) {
	p.s.ch.Ask(p.unit, cdb, length, done)
}

func (p *lunPath) Aborting() {
	p.s.in.logf(LevelWarn, p.s, p.disk, "a command to LUN %v timed out; aborting it", p.lun)
}

// AbortFailed leaves the reset to the disk, because it ends commands on every path. Where no reset
// may be sent, the connection goes.
func (p *lunPath) AbortFailed() {
	switch d := p.disk; {
	case p.unit.Stuck():
	case d != nil && p.state == PathUp && d.settings.Fence == FenceLUNReset && !d.settings.ReadOnly:
		p.unit.SetStuck(true)
		p.stuckAt = d.in.now()
		d.needFence()
	default:
		p.s.ch.Fail(fmt.Errorf("a command to LUN %v timed out and could not be aborted", p.lun))
	}
}

// revalidate is for any sign that the LUN has changed.
func (p *lunPath) revalidate() {
	p.Distrust()
	p.examine(inspect.Thorough)
}

// HandleSense acts on what sense data says beyond the fate of its own command.
func (p *lunPath) HandleSense(sense scsi.Sense) {
	d := p.disk
	switch {
	case sense.Deferred && sense.Key > scsi.RecoveredError && d != nil:
		p.s.in.logf(LevelWarn, p.s, d, "the target reports that an earlier write failed: %v", sense)
		d.lose()
	case sense.Key != scsi.UnitAttention:
	case sense.Code == scsi.LUNsChanged:
		// It may be any of them that changed.
		for _, other := range p.s.paths {
			if other != p && other.state == PathUp {
				other.revalidate()
			}
		}
		p.s.scan.due = 0
	case sense.Code.ASC() == 0x28 || sense.Code.ASC() == 0x29: // It was restarted or reset.
		if p.cacheSuspect = true; d != nil {
			d.needReplay()
		}
	case sense.Code.ASC() == 0x2a && d != nil: // ALUA states and sizes change on all paths at once.
		d.examineAll(p)
	}
}

// Inspected judges the outcome of an inspection.
func (p *lunPath) Inspected(v *inspect.Inspection, err error) {
	p.inspection = nil
	defer p.s.inspectionEnded()
	var passing *inspect.Error
	if v.Depth == inspect.Thorough {
		p.identityCurrent = err == nil
	}
	switch {
	case v.Depth == inspect.IdentityOnly && err == nil && v.Fingerprint() == p.fingerprint:
		p.seenAt = v.NamedAt
		p.Wake()
	case v.Depth == inspect.IdentityOnly:
		p.revalidate()
	case errors.Is(err, inspect.ErrNoLUN):
		p.vanish()
	case errors.As(err, &passing), errors.Is(err, inspect.ErrRestless):
		// A LUN too busy for a routine look is still the disk, for as long as I/O keeps it fresh.
		if p.candidate = false; p.state != PathUp || !p.fresh() && p.commands == 0 {
			p.setState(PathNotReady, err.Error())
		}
		p.inspectLater()
	case err != nil:
		p.candidate = false
		p.setState(PathRefused, err.Error())
	default:
		p.seenAt = max(p.seenAt, v.NamedAt)
		p.learn(v.Info)
		p.judge()
	}
}

func (p *lunPath) inspectLater() {
	p.inspectPause = min(max(2*p.inspectPause, retrySoon), retryLate)
	p.inspectAt = p.s.in.now() + p.inspectPause
}

func (p *lunPath) learn(f inspect.Info) {
	if !f.Ready() {
		f.Mode = p.info.Mode // What was not asked has not changed.
	}
	if f.Access != p.info.Access {
		p.s.in.changed.Soon()
	}
	p.info, p.fingerprint = f, f.Fingerprint()
}

// judge decides whether the LUN, as last inspected, may carry the disk's I/O.
func (p *lunPath) judge() {
	d := p.disk
	p.candidate = d == nil || p.fingerprint != d.info.Fingerprint
	switch unfit := p.info.Unfit(); {
	case d != nil && p.candidate:
		p.setState(PathRefused, fmt.Sprintf("it is now another disk (serial %q, was %q); "+
			"put the old one back, or run 'srpd rescan' to use this one as a new device", scsi.Text(p.info.Serial), d.info.Serial))
	case unfit != "":
		p.setState(PathNotReady, unfit)
		if a := p.info.Access; a != inspect.Standby && a != inspect.Unavailable || d != nil && d.heldSince != 0 {
			p.inspectLater()
		}
	case d == nil: // The session admits it when the other new LUNs are known.
	case d.info.Fingerprint == "" && !p.unbroken && !p.s.settings.ResumeUnidentified:
		p.setState(PathRefused, "it has no serial or WWID to prove that it is the same disk; "+
			"give it one and log in afresh, or set resume_unidentified")
	case d.disagreement(p.info.Capacity) != "":
		p.setState(PathRefused, d.disagreement(p.info.Capacity))
	default:
		p.inspectPause, p.unbroken = 0, true
		if p.cacheSuspect {
			p.s.in.logf(LevelInfo, p.s, d, "LUN %v is up", p.lun)
		}
		p.setState(PathUp, "")
		d.refresh()
	}
}

func (p *lunPath) fresh() bool { return p.s.in.now()-p.seenAt < inspect.FreshFor }

// vanish handles a LUN that the target does not offer. A disk keeps the path, to wait for it.
func (p *lunPath) vanish() {
	p.candidate, p.inspectAt = false, 0
	p.setState(PathMissing, inspect.ErrNoLUN.Error())
	if p.disk == nil && p.unit.InFlight() == 0 && p.inspection == nil {
		p.s.paths = without(p.s.paths, p)
	}
}

func (p *lunPath) bind(d *Disk) {
	p.disk, p.cacheSuspect = d, true
	p.unit.PauseQueries(d.phase == fencing)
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
	p.disk, p.unbroken = nil, false
	p.unit.SetStuck(false)
	p.unit.PauseQueries(false)
	d.paths = without(d.paths, p)
	d.refresh()
	p.s.in.changed.Soon()
}
