package initiator

// When a path inspects its LUN, and what it makes of the outcome.

import (
	"errors"
	"time"

	"srpd/initiator/internal/inspect"
	"srpd/initiator/internal/scsi"
)

const (
	// A LUN that is not ready is asked again after retrySoon, and ever more slowly up to retryLate.
	retrySoon = 100 * time.Millisecond
	retryLate = time.Second
)

// A standing says how a path's info relates to the LUN as it is now.
type standing uint8

const (
	unknown   standing = iota // The latest inspection did not end well, or there has been none.
	candidate                 // It describes a LUN which is not, or not yet, this path's disk.
	matched                   // The LUN has the disk's name.
)

// knowledge is what a path knows of its LUN.
type knowledge struct {
	// info and fingerprint are from the latest thorough inspection that ended well.
	info        inspect.Info
	fingerprint string
	standing    standing
	// appearedAt is when the LUN first gave that fingerprint, since it was last missing.
	appearedAt time.Duration
	// seenAt is when the LUN last gave its name, or was sent I/O while that was fresh. A swap has a
	// gap, and a command that falls into it is refused.
	seenAt time.Duration

	inspection *inspect.Inspection
	inspectAt  time.Duration // Of the next; 0 means none.
	pause      time.Duration // Before the next, while the LUN is not ready.
	// awaited says that a login or a rescan waits for the next outcome.
	awaited bool
	// changeKnown says that another LUN has reported the change of LUNs which this one has yet to.
	changeKnown bool
}

// Now implements inspect.LUN.
func (p *lunPath) Now() time.Duration { return p.s.in.now() }

// Ask implements inspect.LUN.
func (p *lunPath) Ask(cdb scsi.CDB, length int, done func([]byte, scsi.Result)) {
	p.s.ch.Ask(p.unit, cdb, length, done)
}

// Neighbour implements inspect.LUN.
func (p *lunPath) Neighbour() *inspect.Info { return &p.s.scan.latest }

// Distrust keeps I/O off the path until an inspection has ended well.
func (p *lunPath) Distrust() {
	if p.state == PathUp {
		p.setState(PathChecking, "")
	}
}

func (p *lunPath) fresh() bool { return p.Now()-p.seenAt < inspect.FreshFor }
func (p *lunPath) keepFresh()  { p.seenAt = p.Now() }
func (p *lunPath) goStale()    { p.seenAt = 0 }

// freshen reports whether the LUN's name is fresh, and if not has it read again.
func (p *lunPath) freshen() bool {
	if !p.fresh() {
		p.inspect(inspect.IdentityOnly)
	}
	return p.fresh()
}

// inspect starts an inspection. A thorough one replaces any that is under way.
func (p *lunPath) inspect(depth inspect.Depth) {
	switch {
	case !p.s.Up():
	case p.inspection == nil:
		p.inspection = inspect.Start(p, depth, &p.info)
	case depth == inspect.Thorough:
		p.inspection.Restart()
	}
}

// inspectForScan is for a login or a rescan, which ends when all such have.
func (p *lunPath) inspectForScan() {
	p.awaited = true
	p.inspect(inspect.Thorough)
}

// revalidate is for any sign that the LUN has changed.
func (p *lunPath) revalidate() {
	p.Distrust()
	p.inspect(inspect.Thorough)
}

// attend follows a unit attention.
func (p *lunPath) attend(sense scsi.Sense) {
	if sense.Code != scsi.LUNsChanged {
		p.revalidate()
	}
}

// expectChange is for every LUN of a session when one reports that they have changed. It may be any
// of them, so each gives its name again before its next command.
func (p *lunPath) expectChange(reporter bool) {
	p.changeKnown = !reporter
	p.goStale()
	if p.inspection != nil && p.inspection.NamedAt != 0 {
		p.inspection.Restart()
	}
}

func (p *lunPath) inspectSoon() {
	if p.inspection == nil && p.state != PathMissing {
		p.inspectAt = p.Now()
	}
}

func (p *lunPath) inspectLater() {
	p.pause = min(max(2*p.pause, retrySoon), retryLate)
	p.inspectAt = p.Now() + p.pause
}

func (p *lunPath) tickInspection(now time.Duration) {
	if p.inspectAt != 0 && now >= p.inspectAt && p.inspection == nil {
		p.inspectAt = 0
		p.inspect(inspect.Thorough)
	}
}

func (p *lunPath) stopInspecting() { p.standing, p.inspectAt, p.awaited = unknown, 0, false }

func (p *lunPath) forgetInspections() {
	p.stopInspecting()
	p.inspection, p.pause, p.changeKnown = nil, 0, false
}

// lookForPath asks often after the paths that take no I/O, for a disk that has no other.
func (d *Disk) lookForPath(now time.Duration) {
	for _, p := range d.paths {
		switch {
		case p.state == PathNotReady && p.inspectAt > now+retryLate:
			p.inspectSoon()
		case p.state == PathRefused && p.standing == candidate && now-p.seenAt >= retryLate:
			p.freshen()
		}
	}
}

// inspectAll takes a fresh look on every path but one, without stopping I/O.
func (d *Disk) inspectAll(except *lunPath) {
	for _, p := range d.paths {
		if p != except {
			p.inspectSoon()
		}
	}
}

// Inspected implements inspect.LUN.
func (p *lunPath) Inspected(v *inspect.Inspection, err error) {
	p.inspection = nil
	defer p.s.concludeSoon()
	if v.Depth == inspect.IdentityOnly {
		if err != nil || v.Fingerprint() != p.fingerprint {
			p.revalidate()
			return
		}
		p.seenAt = v.NamedAt
		p.Wake()
		return
	}
	p.awaited, p.standing, p.inspectAt = false, unknown, p.Now()+p.s.scanPeriod()
	switch _, passing := errors.AsType[*inspect.Error](err); {
	case errors.Is(err, inspect.ErrNoLUN):
		p.vanish()
	case passing, errors.Is(err, inspect.ErrRestless):
		// A LUN too busy for a routine look is still the disk, for as long as I/O keeps it fresh.
		if p.state != PathUp || !p.fresh() && p.traffic.commands == 0 {
			p.setState(PathNotReady, err.Error())
		}
		p.inspectLater()
	case err != nil:
		p.setState(PathRefused, err.Error())
	default:
		p.seenAt = max(p.seenAt, v.NamedAt)
		p.learn(v.Info)
		p.judge()
	}
}

func (p *lunPath) learn(f inspect.Info) {
	fingerprint := f.Fingerprint()
	if !f.Ready() {
		f.Mode = p.info.Mode // What was not asked has not changed.
	} else if f.Capacity.Bytes == 0 && fingerprint == p.fingerprint && p.disk != nil {
		f.Capacity = p.info.Capacity // A disk that fails even this must still fail its requests, not hold them.
	}
	if f.Access != p.info.Access {
		p.s.in.changed.Soon()
	}
	if fingerprint != p.fingerprint || p.state == PathMissing || p.appearedAt == 0 {
		p.appearedAt = p.Now()
	}
	if was := p.info.Mode; f.Mode.WriteCache && was.CacheKnown && !was.WriteCache && fingerprint == p.fingerprint {
		p.s.in.logf(LevelWarn, p.s, p.disk, "the target has turned on the write cache of LUN %v, as SCST does at a reset; "+
			"this host now flushes it, but one that has not noticed does not", p.lun)
	}
	p.info, p.fingerprint, p.s.scan.latest = f, fingerprint, f
}

// judge decides whether the LUN, as last inspected, has its disk's name and takes I/O.
func (p *lunPath) judge() {
	d := p.disk
	if p.standing = candidate; d != nil && d.hasName(p) {
		p.standing = matched
	}
	switch unfit := p.info.Unfit(); {
	case d != nil && p.standing == candidate:
		if p.state != PathRefused {
			defer p.s.seekMoved()
		}
		p.setState(PathRefused, d.nameChange(p))
	case p.state == PathUnconfirmed && d == nil:
	case unfit != "":
		p.setState(PathNotReady, unfit)
		if !p.info.Access.Passive() || d != nil && d.hold.since != 0 {
			p.inspectLater()
		}
	case d == nil: // The session admits it when the other new LUNs are known.
	case d.disagreement(p.info.Capacity) != "":
		p.setState(PathRefused, d.disagreement(p.info.Capacity))
	default:
		p.pause, p.modeInDoubt = 0, false
		if !p.link.intact && p.state != PathUp {
			p.s.in.logf(LevelInfo, p.s, d, "LUN %v is up", p.lun)
		}
		p.setState(PathUp, "")
		d.vetPaths()
		d.refresh()
	}
}

// describesDisk reports whether what the LUN says here counts for the disk.
func (p *lunPath) describesDisk() bool {
	return (p.state == PathUp || p.state == PathChecking) && p.info.Capacity.Bytes > 0 &&
		p.vetted() && p.disk.hasName(p)
}

// starting reports whether a new LUN may be ready if we wait a little.
func (p *lunPath) starting() bool {
	return p.disk == nil && p.state == PathNotReady && !p.info.Access.Passive()
}
