package path

// When a path inspects its LUN, and what it makes of the outcome.

import (
	"errors"
	"time"

	"srpd/initiator/internal/env"
	"srpd/initiator/internal/inspect"
	"srpd/initiator/internal/scsi"
	"srpd/internal/backoff"
)

const keepFreshFor = time.Second

// A Standing says how a path's info relates to the LUN as it is now.
type Standing uint8

// The standings.
const (
	Unknown   Standing = iota // The latest inspection did not end well, or there has been none.
	Candidate                 // It describes a LUN which is not, or not yet, this path's disk.
	Matched                   // The LUN has the disk's name.
)

// knowledge is what a path knows of its LUN.
type knowledge struct {
	// info and fingerprint are from the latest thorough inspection that ended well.
	info        inspect.Info
	fingerprint string
	standing    Standing
	// appearedAt is when the LUN first gave that fingerprint, since it was last missing.
	appearedAt time.Duration
	// seenAt is when the LUN last gave its name, or was sent I/O while that was fresh. A swap has a
	// gap, and a command that falls into it is refused.
	seenAt time.Duration

	inspection *inspect.Inspection
	inspectAt  time.Duration // Of the next; 0 means none.
	notReady   int           // How many in a row have found the LUN so.
	// awaited says that a login or a rescan waits for the next outcome.
	awaited bool
	// undecided says that a fact is awaited which tells whose path this is.
	undecided bool
	// changeKnown says that another LUN has reported the change of LUNs which this one has yet to.
	changeKnown bool
}

// inspected implements inspect.LUN.
type inspected struct{ p *Path }

func (i inspected) Now() time.Duration                         { return i.p.env.Now() }
func (i inspected) Neighbour() *inspect.Info                   { return &i.p.table.latest }
func (i inspected) Distrust()                                  { i.p.distrust() }
func (i inspected) Inspected(v *inspect.Inspection, err error) { i.p.endInspection(v, err) }

func (i inspected) Ask(cdb scsi.CDB, length int, done func([]byte, scsi.Result)) {
	i.p.Channel().Ask(i.p.Unit, cdb, length, done)
}

// Info is from the latest thorough inspection that ended well. The caller must not change it.
func (p *Path) Info() *inspect.Info { return &p.info }

// Fingerprint is that of Info.
func (p *Path) Fingerprint() string { return p.fingerprint }

// Standing says what Info is worth.
func (p *Path) Standing() Standing { return p.standing }

// ConfirmsSince reports whether the LUN has given its name since another appeared. If not, it is asked.
func (p *Path) ConfirmsSince(other *Path) bool {
	if p.seenAt >= other.appearedAt {
		return true
	}
	p.seenAt = 0
	p.Freshen()
	return false
}

// distrust keeps I/O off the path until an inspection has ended well.
func (p *Path) distrust() {
	if p.state == Up {
		p.SetState(Checking, "")
	}
}

// Fresh reports whether the LUN has just given its name.
func (p *Path) Fresh() bool { return p.env.Now()-p.seenAt < inspect.FreshFor }

// Freshen reports whether the LUN's name is fresh, and if not has it read again.
func (p *Path) Freshen() bool {
	if !p.Fresh() {
		p.inspect(inspect.IdentityOnly)
	}
	return p.Fresh()
}

// inspect starts an inspection. A thorough one replaces any that is under way.
func (p *Path) inspect(depth inspect.Depth) {
	switch {
	case !p.Session.Up():
	case p.inspection == nil:
		p.inspection = inspect.Start(inspected{p}, depth, &p.info)
	case depth == inspect.Thorough:
		p.inspection.Restart()
	}
}

// InspectForScan is for a login or a rescan, which ends when all such have.
func (p *Path) InspectForScan() {
	p.awaited, p.activation = true, activation{}
	p.inspect(inspect.Thorough)
}

// Revalidate is for any sign that the LUN has changed.
func (p *Path) Revalidate() {
	p.distrust()
	p.inspect(inspect.Thorough)
}

// expectChange is for every LUN of a session when one reports that they have changed. It may be any
// of them, so each gives its name again before its next command.
func (p *Path) expectChange(reporter bool) {
	p.changeKnown = !reporter
	p.seenAt = 0
	if p.inspection != nil && p.inspection.NamedAt != 0 {
		p.inspection.Restart()
	}
}

// InspectSoon takes a fresh look, without stopping I/O.
func (p *Path) InspectSoon() {
	if p.inspection == nil && p.state != Missing {
		p.inspectAt = p.env.Now()
	}
}

func (p *Path) inspectLater() {
	p.notReady++
	p.inspectAt = p.env.Now() + backoff.Schedule{First: env.RetrySoon, Limit: env.RetryLate}.After(p.notReady)
}

func (p *Path) tickInspection(now time.Duration) {
	// Recovery needs a moment with nothing in flight, which on a slow target a routine look would never leave.
	recovering := p.state == Up && p.group.Phase == Settling && p.group.owner.ResetDue()
	if p.inspectAt != 0 && now >= p.inspectAt && p.inspection == nil && !recovering {
		p.inspectAt = 0
		p.inspect(inspect.Thorough)
	}
	// A LUN that has just had I/O is likely to get more, which should not have to wait for its name.
	if t := &p.Traffic; p.state == Up && t.Commands == 0 && now-t.sentAt < keepFreshFor && now-p.seenAt >= inspect.FreshFor-2*env.TickEvery {
		p.inspect(inspect.IdentityOnly)
	}
}

func (p *Path) stopInspecting() { p.standing, p.inspectAt, p.awaited = Unknown, 0, false }

func (p *Path) forgetInspections() {
	p.stopInspecting()
	p.inspection, p.notReady, p.changeKnown, p.activation = nil, 0, false, activation{}
}

func (p *Path) endInspection(v *inspect.Inspection, err error) {
	p.inspection = nil
	defer p.table.ConcludeSoon()
	if v.Depth == inspect.IdentityOnly {
		if err != nil || v.Fingerprint() != p.fingerprint {
			p.Revalidate()
			return
		}
		p.seenAt = v.NamedAt
		p.Wake()
		return
	}
	p.awaited, p.standing, p.inspectAt = false, Unknown, p.env.Now()+p.table.ScanPeriod()
	switch _, passing := errors.AsType[*inspect.Error](err); {
	case errors.Is(err, inspect.ErrNoLUN):
		p.vanish()
	case passing, errors.Is(err, inspect.ErrRestless):
		// A LUN too busy for a routine look is still the disk, for as long as I/O keeps it fresh.
		if p.state != Up || !p.Fresh() && p.Traffic.Commands == 0 {
			p.SetState(NotReady, err.Error())
		}
		p.inspectLater()
	case err != nil:
		p.SetState(Refused, err.Error())
	default:
		p.seenAt = max(p.seenAt, v.NamedAt)
		p.learn(v.Info)
		p.Judge()
	}
}

func (p *Path) learn(f inspect.Info) {
	fingerprint := f.Fingerprint()
	if !f.Ready() {
		f.Mode = p.info.Mode // What was not asked has not changed.
	} else if f.Capacity.Bytes == 0 && fingerprint == p.fingerprint && p.group != nil {
		f.Capacity = p.info.Capacity // A disk that fails even this must still fail its requests, not hold them.
	}
	if f.Access != p.info.Access {
		p.Changed()
	}
	if fingerprint != p.fingerprint || p.state == Missing || p.appearedAt == 0 {
		p.appearedAt, p.Quirks = p.env.Now(), Quirks{}
	}
	if was := p.info.Mode; f.Mode.WriteCache && was.CacheKnown && !was.WriteCache && fingerprint == p.fingerprint {
		p.Logf(env.Warn, "the target has turned on the write cache of LUN %v, as SCST does at a reset; "+
			"this host now flushes it, but one that has not noticed does not", p.LUN)
	}
	p.info, p.fingerprint, p.table.latest = f, fingerprint, f
	p.table.caching = p.table.caching || f.Ready() && p.mayCache()
}

// Judge decides whether the LUN, as last inspected, has its disk's name and takes I/O.
func (p *Path) Judge() {
	g := p.group
	p.standing = Candidate
	if g != nil && g.owner.HasName(p) {
		p.standing = Matched
	}
	switch unfit := p.info.Unfit(); {
	case g != nil && p.standing == Candidate:
		if p.state != Refused {
			defer p.table.seekMoved()
		}
		p.SetState(Refused, g.owner.NameChange(p))
	case p.state == Unconfirmed && g == nil:
	case unfit != "":
		if p.info.Inquiry.ExplicitALUA && p.info.Access == inspect.Standby && (p.announced || p.activation.yielded) {
			p.activation.yielded, unfit = true, unfit+reasonYielded
		}
		p.SetState(NotReady, unfit)
		if !p.info.Access.Passive() || g != nil && g.owner.Holding() {
			p.inspectLater()
		}
	case g == nil: // The table admits it when the other new LUNs are known.
	case g.Disagreement(p.info.Capacity) != "":
		p.SetState(Refused, g.Disagreement(p.info.Capacity))
	default:
		if !p.announced {
			p.Logf(env.Info, "LUN %v is up", p.LUN)
		}
		p.notReady, p.modeStale, p.announced, g.served = 0, false, true, true
		p.SetState(Up, "")
		g.owner.Inspected(p)
		g.Refresh()
	}
}
