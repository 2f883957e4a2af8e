package path

// A session lists its LUNs at every login and every few seconds after, and each path inspects its
// LUN as often, because LIO gives no notice of growth.

import (
	"slices"
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/channel"
	"srpd/initiator/internal/env"
	"srpd/initiator/internal/inspect"
	"srpd/initiator/internal/scsi"
)

const (
	// MaxLUNs is the most LUNs that a session uses.
	MaxLUNs = 4096

	scanEvery = 5 * time.Second
	// lunsPerPeriod slows the inspections of a large target down, to keep their cost level.
	lunsPerPeriod = 64
	// missedEvery is how often the list is read while a disk waits for its LUN.
	missedEvery = 500 * time.Millisecond
	// slowAfter is how long one LUN's answers may keep a scan of the others waiting.
	slowAfter = 5 * time.Second

	// A target that lists nothing is asked for the first few LUNs, and for each that follows one found.
	guessedLUNs, maxGuessedLUN = 8, 255
	// shortListBytes is what Linux first asks for.
	shortListBytes = 4096
	// ascEventStatus covers notices, such as a thin LUN's threshold, that change nothing.
	ascEventStatus = 0x38
)

// A scanStage says how far the scan of a login or a rescan has come.
type scanStage uint8

const (
	scanListing scanStage = iota
	scanInspecting
	scanDone
)

type scanState struct {
	stage scanStage
	// acceptSwaps lets a LUN that has replaced another become a new disk.
	acceptSwaps bool
	concluding  bool
	latest      inspect.Info // Of any LUN.
	samples     int          // Being read.
	caching     bool         // Some LUN may.

	listing  *listing // Nil if no answer is awaited.
	listedAt time.Duration
	due      time.Duration
	// What the target has shown of its REPORT LUNS.
	shortOnly, unlisted, tooMany bool
}

// A listing is one REPORT LUNS.
type listing struct {
	unit     *channel.Unit
	began    time.Duration
	outdated bool
}

// Rescan examines every LUN again. With acceptSwaps, one that has replaced another becomes a new disk.
// AwaitLogin tells when it has finished.
func (t *Table) Rescan(acceptSwaps bool) {
	if !t.session.Up() {
		t.session.DialNow()
		return
	}
	t.acceptSwaps = t.acceptSwaps || acceptSwaps
	t.startScan()
}

func (t *Table) startScan() {
	t.stage = scanListing
	for _, p := range t.paths {
		p.InspectForScan()
	}
	t.listLUNs()
}

func (t *Table) resetScan() { t.scanState = scanState{acceptSwaps: t.acceptSwaps} }

func (t *Table) listSoon() { t.due = 0 }

// ScanPeriod is how often each path inspects its LUN.
func (t *Table) ScanPeriod() time.Duration {
	return scanEvery * time.Duration(1+len(t.paths)/lunsPerPeriod)
}

// Tick implements session.LUNs.
func (t *Table) Tick(now time.Duration) {
	missed := false
	for _, p := range t.paths {
		if t.session.Up() {
			p.tick(now)
		}
		missed = missed || p.group != nil && p.state == Missing
	}
	switch l := t.listing; {
	case !t.session.Up():
		return
	case l == nil && (now >= t.due || missed && now-t.listedAt >= missedEvery):
		t.listLUNs()
	case l == nil || now-l.began < slowAfter:
	case t.idleUnit() != l.unit && t.idleUnit().InFlight() == 0:
		t.listing = nil // That LUN may be stuck, so ask another.
		t.listLUNs()
	case t.stage == scanListing:
		t.found(t.guess(), false)
	}
	if t.stage != scanDone {
		t.ConcludeSoon()
	}
}

// idleUnit names the LUN that is likeliest to answer a question about the whole target. Every target
// has to answer at LUN 0, but SCST does not while a reset of that LUN waits.
func (t *Table) idleUnit() *channel.Unit {
	best, bestScore := t.lun0, 0
	for _, p := range t.paths {
		score := 1
		switch {
		case p.group == nil || p.group.owner.ResetDue() || p.Unit.Stalled():
			continue
		case p.state == Checking:
		case p.state != Up:
			continue
		case p.Unit.InFlight() == 0:
			return p.Unit
		case p.env.Now()-p.Traffic.HeardAt < quietFor:
			score = 3
		default:
			score = 2
		}
		if score > bestScore {
			best, bestScore = p.Unit, score
		}
	}
	return best
}

func (t *Table) listLUNs() {
	if l := t.listing; l != nil {
		l.outdated = true
		return
	}
	l, length := &listing{unit: t.idleUnit(), began: t.env.Now()}, channel.LUNListBytes
	if t.shortOnly {
		length = shortListBytes
	}
	t.listing, t.listedAt, t.due = l, l.began, l.began+scanEvery
	t.session.Channels().For(l.unit).Ask(l.unit, scsi.ReportLUNs(length), length, func(data []byte, r scsi.Result) {
		if t.listing == l {
			t.listing = nil
			t.listed(l, data, r)
		}
	})
}

func (t *Table) listed(l *listing, data []byte, r scsi.Result) {
	wires, count, err := scsi.ParseLUNs(data)
	switch action := r.Action(); {
	case action == scsi.Attend || action == scsi.RetryLater || r.Sense.Code == scsi.NoSuchLUN && l.unit != t.lun0:
		t.AsyncEvent(l.unit.LUN(), r.Sense) // It may have taken that LUN's unit attention.
		t.due = t.env.Now() + env.RetrySoon
	case r.Status == scsi.TaskAborted:
		t.due = t.env.Now() + env.RetryLate
	case l.outdated:
		t.listLUNs()
	case action == scsi.Unsupported && !t.shortOnly:
		t.shortOnly = true
		t.listLUNs()
	case action != scsi.Done || err != nil:
		if !t.unlisted {
			t.session.Logf(env.Info, "the target does not list its LUNs; trying them in turn")
		}
		t.unlisted = true
		t.found(t.guess(), false)
	default:
		t.unlisted = false
		if count > len(wires) && !t.tooMany {
			t.tooMany = true
			t.session.Logf(env.Warn, "the target has %d LUNs; only the first %d are used", count, len(wires))
		}
		luns := make([]env.LUN, len(wires))
		for i, wire := range wires {
			luns[i] = env.LUN(scsi.SwapLUN(wire))
		}
		t.found(luns, count == len(luns))
	}
}

// guess lists the LUNs worth trying.
func (t *Table) guess() []env.LUN {
	if len(t.session.Settings().LUNs) > 0 {
		return t.session.Settings().LUNs
	}
	var luns []env.LUN
	for lun := range env.LUN(guessedLUNs) {
		luns = append(luns, lun)
	}
	for _, p := range t.paths {
		if p.state != Missing && p.LUN < maxGuessedLUN {
			luns = append(luns, p.LUN+1)
		}
	}
	return luns
}

// found takes in a list of LUNs; whole says that there are no others.
func (t *Table) found(luns []env.LUN, whole bool) {
	offered := make(map[env.LUN]bool, len(luns))
	for _, lun := range luns {
		offered[lun] = true
	}
	for _, p := range t.paths {
		switch {
		case p.group == nil && !t.session.Settings().Wants(p.LUN), whole && !offered[p.LUN] && p.inspection == nil:
			p.vanish()
		case p.state == Missing && p.inspection == nil:
			p.InspectForScan()
		}
	}
	for _, lun := range luns {
		if _, known := t.find(lun); !known && t.session.Settings().Wants(lun) && len(t.paths) < MaxLUNs {
			t.At(lun).InspectForScan()
		}
	}
	t.stage = max(t.stage, scanInspecting)
	t.ConcludeSoon()
}

// tryNext goes on past a LUN that was found by guessing.
func (t *Table) tryNext(p *Path) {
	if _, known := t.find(p.LUN + 1); t.unlisted && !known && p.LUN < maxGuessedLUN && t.session.Settings().Wants(p.LUN+1) {
		t.At(p.LUN + 1).InspectForScan()
	}
}

// AsyncEvent handles sense data that came with no command of that LUN.
func (t *Table) AsyncEvent(wire descriptors.LUN, sense scsi.Sense) {
	// A target may send an event only to return credits, and so with every answer to an inspection.
	if !sense.Deferred && (sense.Key <= scsi.RecoveredError || sense.Code.ASC() == ascEventStatus) {
		return
	}
	switch i, known := t.find(env.LUN(scsi.SwapLUN(uint64(wire)))); {
	case sense.Code == scsi.LUNsChanged:
		t.lunsChanged(nil)
		if known {
			t.paths[i].Freshen()
		}
	case known:
		p := t.paths[i]
		p.HandleSense(sense)
		if p.state != NotReady || p.notReady == 0 {
			p.Revalidate() // Otherwise its next inspection is due soon enough.
		}
	}
}

// seekMoved is for a disk whose LUN has gone. It may be behind the number of one that is idle.
func (t *Table) seekMoved() {
	for _, p := range t.paths {
		if p.state == Up || p.state == Refused {
			p.Freshen()
		}
	}
}

// lunsChanged acts once on a change that every LUN reports in its turn.
func (t *Table) lunsChanged(reporter *Path) {
	if reporter != nil && reporter.changeKnown {
		reporter.expectChange(true)
		return
	}
	for _, p := range t.paths {
		p.expectChange(p == reporter)
	}
	if t.listing != nil {
		t.listing.outdated = true
	}
	t.listSoon()
}

// ConcludeSoon is for news that may decide about a LUN, or end a scan.
func (t *Table) ConcludeSoon() {
	if !t.concluding {
		t.concluding = true
		t.env.Sched.Defer(t.conclude)
	}
}

// conclude admits new LUNs together, in LUN order, so that the outcome does not depend on which
// answered first. Then it notes the end of a scan.
func (t *Table) conclude() {
	t.concluding = false
	now := t.env.Now()
	prompt := func(p *Path) bool { return p.inspection != nil && now-p.inspection.Began < slowAfter }
	if !t.session.Up() || t.session.Stopping() || t.stage == scanListing ||
		slices.ContainsFunc(t.paths, func(p *Path) bool { return p.group == nil && prompt(p) }) {
		return
	}
	for _, p := range t.paths {
		if p.standing == Candidate && p.Unit.InFlight() == 0 {
			p.undecided = t.registry.Admit(p, t.acceptSwaps)
			t.tryNext(p)
		}
	}
	if t.stage == scanInspecting && !slices.ContainsFunc(t.paths, func(p *Path) bool {
		return p.awaited && (prompt(p) || !t.serves(p)) || p.group != nil && p.group.owner.Vetting(p) ||
			p.standing == Candidate && p.undecided && now-p.appearedAt < slowAfter
	}) {
		t.stage, t.acceptSwaps = scanDone, false
		t.session.Changed.Soon()
		t.session.ReportLogin()
	}
}
