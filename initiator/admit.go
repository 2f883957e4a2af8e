package initiator

import (
	"fmt"
	"slices"
)

// admit nominates a LUN for the disk whose name it has, or else makes a new disk of it.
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
		s.in.logf(LevelInfo, s, d, "found LUN %v: %d bytes in blocks of %d", p.lun, d.info.SizeBytes, d.info.BlockBytes)
		p.gainSight()
		if p.bind(d, proven); s.in.hasTwins(p.fingerprint) {
			s.in.recordTwin(p)
		}
	case fit && d.objection(p) != "":
		p.setState(PathRefused, d.objection(p))
		d.inspectAll(nil) // It may have grown since they last looked.
		return
	default:
		p.unbind()
		// The disk has moved to this LUN from the one that it leaves.
		old := d.pathOn(s)
		if old != nil {
			old.unbind()
		}
		p.nominate(d, old == nil)
	}
	p.judge()
}

// diskFor finds the known disk that p is likeliest to be a path to. Two LUNs of one session are
// never merged: a target that gives two disks one name is likelier than one that maps a disk twice.
func (s *Session) diskFor(p *lunPath) (best *Disk, undecided bool) {
	if p.fingerprint == "" {
		return nil, false
	}
	known, recorded := s.in.byName[p.name().key()], s.in.twins.at[p.place()]
	bestScore := 0
	for _, d := range known {
		m := d.match(p)
		if m == noMatch || d == p.disk || slices.Contains(p.proof.notDisks, d) || recorded != "" && recorded != d.info.ID && s.in.isTwin(d) {
			continue
		}
		old := d.pathOn(s)
		switch {
		case old == nil:
		case m != exact:
			continue
		case old.state == PathChecking, old.standing == unknown && old.state != PathMissing, old.unit.InFlight() > 0 && old.state != PathUp:
			return nil, true
		case old.state != PathMissing && old.standing != candidate:
			continue
		}
		score := 2 * int(m)
		switch {
		case recorded == d.info.ID:
			score += 8
		case d.hasNumber(p.lun):
			score++
		// Among the twins of one session, only the number says which is which.
		case slices.ContainsFunc(s.paths, func(o *lunPath) bool {
			return o != p && o.fingerprint == p.fingerprint && (o.standing == candidate && d.hasNumber(o.lun) || old != nil && o != old)
		}):
			continue
		}
		if score > bestScore {
			best, bestScore = d, score
		}
	}
	return best, false
}

func (d *Disk) hasNumber(lun LUN) bool {
	return slices.ContainsFunc(d.paths, func(p *lunPath) bool { return p.lun == lun })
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
