package initiator

// A session lists its LUNs at every login and every few seconds after, and each path inspects its
// LUN as often, because LIO gives no notice of growth.

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/channel"
	"srpd/initiator/internal/durable"
	"srpd/initiator/internal/inspect"
	"srpd/initiator/internal/scsi"
)

const (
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
func (s *Session) Rescan(acceptSwaps bool) {
	if !s.Up() {
		s.retryAt = 0
		return
	}
	s.scan.acceptSwaps = s.scan.acceptSwaps || acceptSwaps
	s.startScan()
}

func (s *Session) startScan() {
	s.scan.stage = scanListing
	for _, p := range s.paths {
		p.inspectForScan()
	}
	s.listLUNs()
}

func (s *Session) resetScan() { s.scan = scanState{acceptSwaps: s.scan.acceptSwaps} }

func (s *Session) listSoon() { s.scan.due = 0 }

func (s *Session) scanPeriod() time.Duration {
	return scanEvery * time.Duration(1+len(s.paths)/lunsPerPeriod)
}

func (s *Session) tickScan(now time.Duration) {
	missed := false
	for _, p := range s.paths {
		if s.Up() {
			p.tick(now)
		}
		missed = missed || p.disk != nil && p.state == PathMissing
	}
	switch l := s.scan.listing; {
	case !s.Up():
		return
	case l == nil && (now >= s.scan.due || missed && now-s.scan.listedAt >= missedEvery):
		s.listLUNs()
	case l == nil || now-l.began < slowAfter:
	case s.idleUnit() != l.unit && s.idleUnit().InFlight() == 0:
		s.scan.listing = nil // That LUN may be stuck, so ask another.
		s.listLUNs()
	case s.scan.stage == scanListing:
		s.found(s.guess(), false)
	}
	if s.scan.stage != scanDone {
		s.concludeSoon()
	}
}

// idleUnit names the LUN that is likeliest to answer a question about the whole target. Every target
// has to answer at LUN 0, but SCST does not while a reset of that LUN waits.
func (s *Session) idleUnit() *channel.Unit {
	best, bestScore := s.lun0, 0
	for _, p := range s.paths {
		score := 1
		switch {
		case p.disk == nil || p.disk.fence.due == durable.FenceAtOnce || p.unit.Stalled():
			continue
		case p.state == PathChecking:
		case p.state != PathUp:
			continue
		case p.unit.InFlight() == 0:
			return p.unit
		case p.Now()-p.traffic.heardAt < quietFor:
			score = 3
		default:
			score = 2
		}
		if score > bestScore {
			best, bestScore = p.unit, score
		}
	}
	return best
}

func (s *Session) listLUNs() {
	if l := s.scan.listing; l != nil {
		l.outdated = true
		return
	}
	l, length := &listing{unit: s.idleUnit(), began: s.in.now()}, channel.LUNListBytes
	if s.scan.shortOnly {
		length = shortListBytes
	}
	s.scan.listing, s.scan.listedAt, s.scan.due = l, l.began, l.began+scanEvery
	s.ch.Ask(l.unit, scsi.ReportLUNs(length), length, func(data []byte, r scsi.Result) {
		if s.scan.listing == l {
			s.scan.listing = nil
			s.listed(l, data, r)
		}
	})
}

func (s *Session) listed(l *listing, data []byte, r scsi.Result) {
	wires, count, err := scsi.ParseLUNs(data)
	switch action := r.Action(); {
	case action == scsi.Attend || action == scsi.RetryLater || r.Sense.Code == scsi.NoSuchLUN && l.unit != s.lun0:
		s.asyncEvent(l.unit.LUN(), r.Sense) // It may have taken that LUN's unit attention.
		s.scan.due = s.in.now() + retrySoon
	case r.Status == scsi.TaskAborted:
		s.scan.due = s.in.now() + retryLate
	case l.outdated:
		s.listLUNs()
	case action == scsi.Unsupported && !s.scan.shortOnly:
		s.scan.shortOnly = true
		s.listLUNs()
	case action != scsi.Done || err != nil:
		if !s.scan.unlisted {
			s.in.logf(LevelInfo, s, nil, "the target does not list its LUNs; trying them in turn")
		}
		s.scan.unlisted = true
		s.found(s.guess(), false)
	default:
		if s.scan.unlisted = false; count > len(wires) && !s.scan.tooMany {
			s.scan.tooMany = true
			s.in.logf(LevelWarn, s, nil, "the target has %d LUNs; only the first %d are used", count, len(wires))
		}
		luns := make([]LUN, len(wires))
		for i, wire := range wires {
			luns[i] = LUN(scsi.SwapLUN(wire))
		}
		s.found(luns, count == len(luns))
	}
}

// guess lists the LUNs worth trying.
func (s *Session) guess() []LUN {
	if len(s.settings.LUNs) > 0 {
		return s.settings.LUNs
	}
	var luns []LUN
	for lun := range LUN(guessedLUNs) {
		luns = append(luns, lun)
	}
	for _, p := range s.paths {
		if p.state != PathMissing && p.lun < maxGuessedLUN {
			luns = append(luns, p.lun+1)
		}
	}
	return luns
}

// found takes in a list of LUNs; whole says that there are no others.
func (s *Session) found(luns []LUN, whole bool) {
	offered := make(map[LUN]bool, len(luns))
	for _, lun := range luns {
		offered[lun] = true
	}
	for _, p := range s.paths {
		switch {
		case p.disk == nil && !s.settings.wants(p.lun), whole && !offered[p.lun] && p.inspection == nil:
			p.vanish()
		case p.state == PathMissing && p.inspection == nil:
			p.inspectForScan()
		}
	}
	for _, lun := range luns {
		if _, known := s.find(lun); !known && s.settings.wants(lun) && len(s.paths) < MaxLUNs {
			s.pathAt(lun).inspectForScan()
		}
	}
	s.scan.stage = max(s.scan.stage, scanInspecting)
	s.concludeSoon()
}

// tryNext goes on past a LUN that was found by guessing.
func (s *Session) tryNext(p *lunPath) {
	if _, known := s.find(p.lun + 1); s.scan.unlisted && !known && p.lun < maxGuessedLUN && s.settings.wants(p.lun+1) {
		s.pathAt(p.lun + 1).inspectForScan()
	}
}

func (s *Session) find(lun LUN) (int, bool) {
	return slices.BinarySearchFunc(s.paths, lun, func(p *lunPath, lun LUN) int { return cmp.Compare(p.lun, lun) })
}

func (s *Session) pathAt(lun LUN) *lunPath {
	i, ok := s.find(lun)
	if !ok {
		s.paths = slices.Insert(slices.Clip(s.paths), i, newPath(s, lun)) // A copy, since a caller may be ranging over them.
	}
	return s.paths[i]
}

// asyncEvent handles sense data that came with no command of that LUN.
func (s *Session) asyncEvent(wire descriptors.LUN, sense scsi.Sense) {
	// A target may send an event only to return credits, and so with every answer to an inspection.
	if !sense.Deferred && (sense.Key <= scsi.RecoveredError || sense.Code.ASC() == ascEventStatus) {
		return
	}
	switch i, known := s.find(LUN(scsi.SwapLUN(uint64(wire)))); {
	case sense.Code == scsi.LUNsChanged:
		if s.lunsChanged(nil); known {
			s.paths[i].freshen()
		}
	case known:
		p := s.paths[i]
		if p.HandleSense(sense); p.state != PathNotReady || p.pause == 0 {
			p.revalidate() // Otherwise its next inspection is due soon enough.
		}
	}
}

// seekMoved is for a disk whose LUN has gone. It may be behind the number of one that is idle.
func (s *Session) seekMoved() {
	for _, p := range s.paths {
		if p.state == PathUp || p.state == PathRefused {
			p.freshen()
		}
	}
}

// lunsChanged acts once on a change that every LUN reports in its turn.
func (s *Session) lunsChanged(reporter *lunPath) {
	if reporter != nil && reporter.changeKnown {
		reporter.expectChange(true)
		return
	}
	for _, p := range s.paths {
		p.expectChange(p == reporter)
	}
	if s.scan.listing != nil {
		s.scan.listing.outdated = true
	}
	s.listSoon()
}

func (s *Session) concludeSoon() {
	if !s.scan.concluding {
		s.scan.concluding = true
		s.in.sched.Defer(s.conclude)
	}
}

// conclude admits new LUNs together, in LUN order, so that the outcome does not depend on which
// answered first. Then it notes the end of a scan.
func (s *Session) conclude() {
	s.scan.concluding = false
	now := s.in.now()
	prompt := func(p *lunPath) bool { return p.inspection != nil && now-p.inspection.Began < slowAfter }
	if !s.Up() || s.stopping() || s.scan.stage == scanListing ||
		slices.ContainsFunc(s.paths, func(p *lunPath) bool { return p.disk == nil && prompt(p) }) {
		return
	}
	for _, p := range s.paths {
		if p.standing == candidate && p.unit.InFlight() == 0 {
			s.admit(p)
			s.tryNext(p)
		}
	}
	if s.scan.stage == scanInspecting && !slices.ContainsFunc(s.paths, func(p *lunPath) bool {
		return p.awaited && (prompt(p) || !s.serves(p)) || p.beingVetted() || p.standing == candidate && p.undecided && now-p.appearedAt < slowAfter
	}) {
		s.scan.stage, s.scan.acceptSwaps = scanDone, false
		s.in.changed.Soon()
		s.reportLogin()
	}
}

// serves reports whether the session has a working LUN besides one.
func (s *Session) serves(except *lunPath) bool {
	return slices.ContainsFunc(s.paths, func(p *lunPath) bool {
		return p != except && p.disk != nil && (p.state == PathUp || p.state == PathChecking) && !p.unit.Stalled() &&
			p.disk.recovery.phase != fencing
	})
}

// lun0Events owns the unit that questions go to while no LUN is known to work.
type lun0Events struct{ s *Session }

func (lun0Events) Wake()                  {}
func (lun0Events) HandleSense(scsi.Sense) {}
func (lun0Events) Aborting()              {}
func (lun0Events) ResponseLost()          {}

func (e lun0Events) Stalled() {
	if (!e.s.serves(nil) || e.s.ch.Choked()) && !e.s.holdsWrites() {
		e.s.ch.Fail(errors.New("the target did not answer REPORT LUNS"))
	}
}
