package initiator

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/scsi"
)

const (
	// A LUN can be swapped under a live session with no unit attention, as LIO does it. So a path
	// that has been idle for freshFor proves its identity again before the next command.
	freshFor = 250 * time.Millisecond
	// A LUN that is not ready is asked again after retrySoon, and ever more slowly up to retryLate.
	retrySoon = 100 * time.Millisecond
	retryLate = time.Second
)

// A path is one LUN of one session. It outlives the session's channels.
type path struct {
	s    *Session
	lun  LUN
	wire descriptors.LUN
	disk *Disk

	state  PathState
	reason string
	// facts and fingerprint are from the latest thorough survey that ended well.
	facts       facts
	fingerprint string
	// candidate says that they describe a LUN which is not, or not yet, this path's disk.
	candidate bool
	// named says that the latest survey ended well, so that they describe the LUN as it is.
	named bool
	// joining says that the target may have lost its cache since this path was last up.
	joining bool
	// unbroken says that a LUN with no identity has been in sight ever since it became the disk.
	unbroken bool

	survey      *survey
	surveyAt    time.Duration // Of the next one out of turn; 0 means none.
	surveyPause time.Duration
	// seenAt is when the LUN last proved its identity, or was sent I/O while that proof was fresh.
	// A swap has a gap, and a command that falls into it is refused.
	seenAt time.Duration

	inFlight    int // Tasks of every kind.
	commands    int // Those of them that are I/O.
	pausedUntil time.Duration
	starved     bool
	aborting    bool
	stuck       bool // It waits for a LUN reset to end its commands.
	stuckAt     time.Duration

	// What the LUN has turned out not to support.
	noFUA, noUnmap, noUnmapBit, noWriteSame bool
	writeSameBlocks                         uint32

	fences, requests, bytes uint64
	busy                    time.Duration
}

func (p *path) status() PathStatus {
	st := PathStatus{
		Session: p.s, LUN: p.lun, Disk: p.disk, State: p.state, Reason: p.reason,
		InFlight: p.commands, Fences: p.fences, Requests: p.requests, Bytes: p.bytes, Busy: p.busy,
	}
	if p.state == PathUp || p.state == PathNotReady {
		st.Access = p.facts.access
	}
	return st
}

func (p *path) usable() bool { return p.state == PathUp && !p.stuck && !p.s.stopping() }

// starting reports whether a new LUN may be ready if we wait a little.
func (p *path) starting() bool {
	return p.disk == nil && p.state == PathNotReady && p.facts.access != AccessStandby && p.facts.access != AccessUnavailable
}

func (p *path) wakeDisk() {
	if p.disk != nil {
		p.disk.work.soon()
	}
}

func (p *path) setState(state PathState, reason string) {
	if state == p.state && reason == p.reason {
		return
	}
	p.state, p.reason = state, reason
	p.s.in.changed.soon()
	p.wakeDisk()
	switch state {
	case PathChecking:
	case PathUp:
		if p.joining {
			p.joining = false
			p.disk.oweReplay()
		}
	case PathNotReady, PathRefused, PathMissing:
		if p.disk != nil || state == PathRefused {
			p.s.in.logf(LevelWarn, p.s, p.disk, "LUN %v is %s: %s", p.lun, state, reason)
		}
		fallthrough
	case PathDown:
		p.joining = true
		p.unbroken = p.unbroken && state == PathNotReady
	}
}

// channelLost holds the disk at once, though the commands come back only when the channel is dead.
func (p *path) channelLost() {
	if d := p.disk; d != nil {
		if slices.ContainsFunc(d.writing, func(w extent) bool { return w.command.path == p }) {
			d.oweFence()
		}
		d.oweReplay()
	}
	p.setState(PathDown, "")
	p.survey, p.surveyAt, p.surveyPause, p.pausedUntil = nil, 0, 0, 0
	p.candidate, p.starved, p.stuck = false, false, false
	p.noFUA, p.noUnmap, p.noUnmapBit, p.noWriteSame, p.writeSameBlocks = false, false, false, false, 0
}

// distrust keeps I/O off the path until a survey has ended well.
func (p *path) distrust() {
	if p.state == PathUp {
		p.setState(PathChecking, "")
	}
}

// doubt is for any sign that the LUN has changed.
func (p *path) doubt() {
	p.distrust()
	p.examine(thorough)
}

// notice acts on what sense data says beyond the fate of its own command.
func (p *path) notice(sense scsi.Sense) {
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
				other.doubt()
			}
		}
		p.s.scan.due = 0
	case sense.Code.ASC() == 0x28 || sense.Code.ASC() == 0x29: // It was restarted or reset.
		if p.joining = true; d != nil {
			d.oweReplay()
		}
	case sense.Code.ASC() == 0x2a && d != nil: // ALUA states and sizes change on all paths at once.
		d.examineAll(p)
	}
}

// surveyed judges the outcome of a survey.
func (p *path) surveyed(v *survey, err error) {
	p.survey = nil
	defer p.s.surveyEnded()
	var passing *surveyError
	if v.depth == thorough {
		p.named = err == nil
	}
	switch {
	case v.depth == identityOnly && err == nil && v.fingerprint() == p.fingerprint:
		p.seenAt = v.namedAt
		p.wakeDisk()
	case v.depth == identityOnly:
		p.doubt()
	case errors.Is(err, errNoLUN):
		p.vanish()
	case errors.As(err, &passing), errors.Is(err, errRestless):
		// A LUN too busy for a routine look is still the disk, for as long as I/O keeps it fresh.
		if p.candidate = false; p.state != PathUp || !p.fresh() && p.commands == 0 {
			p.setState(PathNotReady, err.Error())
		}
		p.surveyLater()
	case err != nil:
		p.candidate = false
		p.setState(PathRefused, err.Error())
	default:
		p.seenAt = max(p.seenAt, v.namedAt)
		p.learn(v.facts)
		p.judge()
	}
}

func (p *path) surveyLater() {
	p.surveyPause = min(max(2*p.surveyPause, retrySoon), retryLate)
	p.surveyAt = p.s.in.now() + p.surveyPause
}

func (p *path) learn(f facts) {
	f.access = cmp.Or(accessOfSense[f.notReady.Code], f.access)
	if !ready(&f) {
		f.mode = p.facts.mode // What was not asked has not changed.
	}
	if f.access != p.facts.access {
		p.s.in.changed.soon()
	}
	p.facts, p.fingerprint = f, f.fingerprint()
}

// unfit says why the LUN takes no I/O on this path, or "" if it does.
func (f *facts) unfit() string {
	switch {
	case f.access != "" && f.access != AccessOptimized && f.access != AccessNonOptimized:
		return "its port group is " + string(f.access)
	case !ready(f):
		return "the target says " + f.notReady.String()
	case f.capacity.Bytes == 0:
		return "it does not report its capacity"
	}
	return ""
}

// judge decides whether the LUN, as last surveyed, may carry the disk's I/O.
func (p *path) judge() {
	d := p.disk
	p.candidate = d == nil || p.fingerprint != d.info.Fingerprint
	switch unfit := p.facts.unfit(); {
	case d != nil && p.candidate:
		p.setState(PathRefused, fmt.Sprintf("it is now another disk (serial %q, was %q); "+
			"put the old one back, or run 'srpd rescan' to use this one as a new device", scsi.Text(p.facts.serial), d.info.Serial))
	case unfit != "":
		p.setState(PathNotReady, unfit)
		if a := p.facts.access; a != AccessStandby && a != AccessUnavailable || d != nil && d.heldSince != 0 {
			p.surveyLater()
		}
	case d == nil: // The session admits it when the other new LUNs are known.
	case d.info.Fingerprint == "" && !p.unbroken && !p.s.settings.ResumeUnidentified:
		p.setState(PathRefused, "it has no serial or WWID to prove that it is the same disk; "+
			"give it one and log in afresh, or set resume_unidentified")
	case d.disagreement(p.facts.capacity) != "":
		p.setState(PathRefused, d.disagreement(p.facts.capacity))
	default:
		p.surveyPause, p.unbroken = 0, true
		if p.joining {
			p.s.in.logf(LevelInfo, p.s, d, "LUN %v is up", p.lun)
		}
		p.setState(PathUp, "")
		d.refresh()
	}
}

func (p *path) fresh() bool { return p.s.in.now()-p.seenAt < freshFor }

// vanish handles a LUN that the target does not offer. A disk keeps the path, to wait for it.
func (p *path) vanish() {
	p.candidate, p.surveyAt = false, 0
	p.setState(PathMissing, errNoLUN.Error())
	if p.disk == nil && p.inFlight == 0 && p.survey == nil {
		p.s.paths = without(p.s.paths, p)
	}
}

func (p *path) bind(d *Disk) {
	p.disk, p.joining = d, true
	d.paths = append(slices.Clone(d.paths), p)
	d.refresh()
	p.s.in.changed.soon()
}

func (p *path) unbind() {
	d := p.disk
	if d == nil {
		return
	}
	p.distrust()
	p.disk, p.unbroken, p.stuck = nil, false, false
	d.paths = without(d.paths, p)
	d.refresh()
	p.s.in.changed.soon()
}
