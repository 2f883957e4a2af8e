package initiator

// A session lists and inspections its LUNs at every login and every few seconds after, because LIO
// gives no notice of growth. LUNs that belong to no disk yet are admitted together, in LUN order,
// so that the outcome does not depend on which answered first.

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/channel"
	"srpd/initiator/internal/inspect"
	"srpd/initiator/internal/scsi"
)

const (
	scanEvery = 5 * time.Second
	// lunsPerPeriod slows the scans of a large target down, to keep their cost level.
	lunsPerPeriod = 64
	// ascEventStatus covers notices, such as a thin LUN's threshold, that change nothing.
	ascEventStatus = 0x38
)

type scanState struct {
	listing bool
	again   bool // The list under way may be out of date.
	listed  bool
	done    bool
	due     time.Duration
	// acceptSwaps lets a LUN that has replaced another become a new disk.
	acceptSwaps bool
	tooMany     bool
	concluding  bool
}

// Rescan examines every LUN again, and accepts one that has replaced another as a new disk.
// AwaitLogin tells when it has finished.
func (s *Session) Rescan() {
	if !s.Up() {
		s.retryAt = 0
		return
	}
	s.scan.listed, s.scan.done, s.scan.acceptSwaps = false, false, true
	for _, p := range s.paths {
		if p.inspection != nil {
			p.examine(inspect.Thorough)
		}
	}
	s.listLUNs()
}

func (s *Session) pollLUNs(now time.Duration) {
	if s.Up() && now >= s.scan.due && !s.scan.listing {
		s.listLUNs()
	}
	for _, p := range s.paths {
		if p.inspectAt != 0 && now >= p.inspectAt {
			p.inspectAt = 0
			p.examine(inspect.Thorough)
		}
	}
}

func (s *Session) listLUNs() {
	if s.scan.listing {
		s.scan.again = true
		return
	}
	s.scan.listing = true
	s.scan.due = s.in.now() + scanEvery*time.Duration(1+len(s.paths)/lunsPerPeriod)
	s.ch.Ask(nil, scsi.ReportLUNs(channel.LUNListBytes), channel.LUNListBytes, s.listed)
}

func (s *Session) listed(data []byte, r scsi.Result) {
	s.scan.listing = false
	if s.scan.again {
		s.scan.again = false
		s.listLUNs()
		return
	}
	if r.Action() == scsi.Attend || r.Action() == scsi.RetryLater {
		// REPORT LUNS went to LUN 0, and may have eaten its unit attention.
		s.asyncEvent(0, r.Sense)
		s.scan.due = s.in.now() + retrySoon
		return
	}
	s.scan.listed = true
	luns, count, err := scsi.ParseLUNs(data)
	whole := r.Action() == scsi.Done && err == nil && count == len(luns)
	if r.Action() != scsi.Done || err != nil {
		luns = []uint64{0} // Every target has to answer there.
	} else if count > MaxLUNs && !s.scan.tooMany {
		s.scan.tooMany = true
		s.in.logf(LevelWarn, s, nil, "the target has %d LUNs; only the first %d are used", count, MaxLUNs)
	}
	offered := make(map[LUN]bool, len(luns))
	for _, wire := range luns {
		offered[LUN(scsi.SwapLUN(wire))] = true
	}
	for _, p := range s.paths {
		if whole && !offered[p.lun] && p.inspection == nil || p.disk == nil && !s.settings.wants(p.lun) {
			p.vanish()
		}
	}
	for _, wire := range luns {
		if lun := LUN(scsi.SwapLUN(wire)); s.settings.wants(lun) && len(s.paths) < MaxLUNs {
			s.pathAt(lun)
		}
	}
	for _, p := range s.paths {
		if p.inspection == nil && (offered[p.lun] || !whole) {
			p.examine(inspect.Thorough)
		}
	}
	s.inspectionEnded()
}

func (s *Session) find(lun LUN) (int, bool) {
	return slices.BinarySearchFunc(s.paths, lun, func(p *lunPath, lun LUN) int { return cmp.Compare(p.lun, lun) })
}

func (s *Session) pathAt(lun LUN) *lunPath {
	i, ok := s.find(lun)
	if !ok {
		p := &lunPath{s: s, lun: lun, state: PathDown, cacheSuspect: true}
		p.unit = channel.NewUnit(descriptors.LUN(scsi.SwapLUN(uint64(lun))), p)
		if s.Up() {
			p.state = PathChecking
		}
		s.paths = slices.Insert(s.paths, i, p)
	}
	return s.paths[i]
}

// asyncEvent handles sense data that came with no command of that LUN.
func (s *Session) asyncEvent(wire descriptors.LUN, sense scsi.Sense) {
	// A target may send an event only to return credits, and so with every answer to an inspection.
	if !sense.Deferred && (sense.Key <= scsi.RecoveredError || sense.Code.ASC() == ascEventStatus) {
		return
	}
	if i, ok := s.find(LUN(scsi.SwapLUN(uint64(wire)))); ok {
		p := s.paths[i]
		if p.HandleSense(sense); p.state != PathNotReady || p.inspectAt == 0 {
			p.revalidate() // Otherwise its next inspection is due soon enough.
		}
	} else if sense.Code == scsi.LUNsChanged {
		for _, p := range s.paths {
			p.revalidate()
		}
		s.scan.due = 0
	}
}

func (s *Session) inspectionEnded() {
	if !s.scan.concluding {
		s.scan.concluding = true
		s.in.sched.Defer(s.conclude)
	}
}

// conclude admits the candidates once all are known, and notes the end of a scan.
func (s *Session) conclude() {
	s.scan.concluding = false
	if !s.Up() || s.stopping() || s.scan.listing ||
		slices.ContainsFunc(s.paths, func(p *lunPath) bool { return p.inspection != nil && p.disk == nil }) {
		return
	}
	for _, p := range s.paths {
		if p.candidate && p.unit.InFlight() == 0 {
			s.admit(p)
		}
	}
	if !s.scan.done && s.scan.listed && !slices.ContainsFunc(s.paths, func(p *lunPath) bool { return p.inspection != nil }) {
		s.scan.done, s.scan.acceptSwaps = true, false
		s.in.changed.Soon()
		s.reportLogin()
	}
}

// admit gives a LUN to the disk that it proves to be, or else makes a new disk of it.
func (s *Session) admit(p *lunPath) {
	d, undecided := s.diskFor(p)
	fit := p.info.Unfit() == ""
	switch {
	case undecided || p.disk == nil && !s.settings.wants(p.lun):
		return
	case d == nil && (!fit || p.disk != nil && !s.scan.acceptSwaps):
		return
	case d == nil && len(s.in.disks) >= MaxLUNs*len(s.in.sessions):
		p.setState(PathRefused, "too many disks are open; log out of those that are gone")
		return
	case d == nil:
		p.unbind()
		d = s.in.newDisk(Info{Identity: s.in.newIdentity(p), SizeBytes: p.info.Capacity.Bytes})
		p.unbroken = true
		s.in.logf(LevelInfo, s, d, "found LUN %v: %d bytes in blocks of %d", p.lun, d.info.SizeBytes, d.info.BlockBytes)
	case fit && d.objection(p) != "":
		p.setState(PathRefused, d.objection(p))
		d.examineAll(nil) // It may have grown since they last looked.
		return
	default:
		p.unbind()
		// The disk has moved to this LUN from the one that it leaves.
		if old := d.pathOn(s); old != nil {
			old.unbind()
		}
	}
	p.bind(d)
	p.judge()
}

// diskFor finds the known disk that p is a path to. Two LUNs of one session are never merged:
// a target that gives two disks one name is likelier than one that maps a disk twice.
func (s *Session) diskFor(p *lunPath) (d *Disk, undecided bool) {
	if p.fingerprint == "" {
		return nil, false
	}
	known := s.in.byFingerprint[p.fingerprint]
	twins := len(known) > 1 || slices.ContainsFunc(s.paths, func(o *lunPath) bool {
		return o != p && o.candidate && o.fingerprint == p.fingerprint
	})
	for _, d := range known {
		if old := d.pathOn(s); old != nil {
			if old.state == PathChecking || !old.identityCurrent && old.state != PathMissing || old.unit.InFlight() > 0 && old.state != PathUp {
				return nil, true
			}
			if old.state != PathMissing && !old.candidate {
				continue
			}
		}
		// Only the LUN number can tell twins apart.
		if !twins || slices.ContainsFunc(d.paths, func(o *lunPath) bool { return o.lun == p.lun }) {
			return d, false
		}
	}
	return nil, false
}

func (d *Disk) pathOn(s *Session) *lunPath {
	if i := slices.IndexFunc(d.paths, func(p *lunPath) bool { return p.s == s }); i >= 0 {
		return d.paths[i]
	}
	return nil
}

// objection says why a new path may not join the disk, or "" if it may.
func (d *Disk) objection(p *lunPath) string {
	c := p.info.Capacity
	for _, o := range d.paths {
		if o.state == PathUp && o.info.Capacity.Bytes != c.Bytes && d.disagreement(c) == "" {
			return fmt.Sprintf("the LUN has %d bytes here, but %d on another path", c.Bytes, o.info.Capacity.Bytes)
		}
	}
	return d.disagreement(c)
}

// examineAll takes a fresh look on every path but one, without stopping I/O.
func (d *Disk) examineAll(except *lunPath) {
	for _, p := range d.paths {
		if p != except && p.inspection == nil && p.state != PathMissing {
			p.inspectAt = cmp.Or(p.inspectAt, d.in.now())
		}
	}
}
