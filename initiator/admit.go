package initiator

// What becomes of a LUN that is not, or is no longer, a path of some disk.

import (
	"fmt"
	"slices"

	"srpd/initiator/internal/identity"
)

const reasonUnconfirmed = "it has the name of another LUN, and nothing says that the two are one disk"

// admit joins a LUN to its disk, makes a new disk of it, or leaves it to the operator.
func (s *Session) admit(p *lunPath) {
	if p.disk == nil && !s.settings.wants(p.lun) {
		return
	}
	namesakes := p.namesakes()
	verdict, i := p.claim(namesakes).Decide()
	p.undecided = verdict == identity.Wait
	switch {
	case verdict == identity.Wait:
	case verdict == identity.Join:
		namesakes[i].join(p)
	case verdict == identity.Unconfirmed:
		s.in.recordUnconfirmed(p)
		if p.disk == nil || s.scan.acceptSwaps {
			p.unbind()
			p.setState(PathUnconfirmed, reasonUnconfirmed)
		}
	case p.info.Unfit() != "" || p.disk != nil && !s.scan.acceptSwaps:
	case len(s.in.disks) >= MaxLUNs*len(s.in.sessions):
		p.setState(PathRefused, "too many disks are open; log out of those that are gone")
	default:
		s.makeDisk(p)
	}
}

func (s *Session) makeDisk(p *lunPath) {
	p.unbind()
	d, found := s.in.newDisk(Info{Identity: s.in.newIdentity(p), SizeBytes: p.info.Capacity.Bytes})
	s.in.logf(LevelInfo, s, d, "found LUN %v: %d bytes in blocks of %d", p.lun, d.info.SizeBytes, d.info.BlockBytes)
	p.bind(d)
	d.resume(found)
	if s.in.hasTwins(p.fingerprint) {
		s.in.recordTwin(p)
	}
	p.judge()
}

// join makes p a path of the disk, in place of the one that it had on that session.
func (d *Disk) join(p *lunPath) {
	if objection := d.objection(p); objection != "" {
		p.setState(PathRefused, objection)
		d.inspectAll(nil) // It may have grown since they last looked.
		return
	}
	p.unbind()
	if old := d.pathOn(p.s); old != nil {
		d.names.places = without(d.names.places, old.place())
		old.unbind()
	}
	d.in.forgetUnconfirmed(p)
	p.bind(d)
	if d.in.isTwin(d) {
		d.in.recordTwin(p)
	}
	p.judge()
	d.reconsiderNamesakes()
}

// claim gathers the facts about p.
func (p *lunPath) claim(namesakes []*Disk) identity.Claim {
	in := p.s.in
	recorded, seen := in.twins.at[p.twinPlace()]
	c := identity.Claim{VendorNAA: p.vendorNAA(), Recorded: recorded != "", WasUnconfirmed: seen && recorded == ""}
	for _, d := range namesakes {
		n := identity.Namesake{
			OnSession: d.presenceBeside(p), Recorded: recorded == d.info.ID, Excluded: c.Recorded && recorded != d.info.ID && in.isTwin(d),
			SamePlace: slices.Contains(d.names.places, p.place()), Use: d.use(),
			LeftController: slices.ContainsFunc(d.names.places, func(at place) bool { return at.controller == p.s.target.IOCGUID }),
		}
		for _, o := range d.paths {
			n.SameTarget = n.SameTarget || p.s.settings.TargetName != "" && p.s.settings.TargetName == o.s.settings.TargetName
			if o.s.target.IOCGUID != p.s.target.IOCGUID {
				continue
			}
			n.LeftController = n.LeftController && (o.left() || o.state == PathDown && n.OnSession == identity.Gone)
			if i, offered := o.s.find(p.lun); offered && o.s != p.s && o.s.paths[i].state == PathUnconfirmed {
				c.HasTwin = true
			}
		}
		c.Namesakes = append(c.Namesakes, n)
	}
	c.HasTwin = c.HasTwin || len(namesakes) > 0 && slices.ContainsFunc(p.s.paths, func(o *lunPath) bool {
		return o != p && o.standing != unknown && o.fingerprint == p.fingerprint
	})
	return c
}

// left reports whether the target says that the path's disk is no longer at its LUN.
func (p *lunPath) left() bool { return p.state == PathMissing || p.standing == candidate }

// presenceBeside says what p's session offers of the disk. A path that has not spoken since p appeared is asked.
func (d *Disk) presenceBeside(p *lunPath) identity.Presence {
	old := d.pathOn(p.s)
	if old == nil {
		return identity.Absent
	}
	for _, o := range d.paths {
		if (o == old || old.left() && o.place() == old.place()) && o.state == PathUp && o.seenAt < p.appearedAt && !o.unit.Stalled() {
			o.goStale()
			o.freshen()
			return identity.Unsure
		}
	}
	switch {
	case old.state == PathChecking, old.standing == unknown && old.state != PathMissing, old.unit.InFlight() > 0 && old.left():
		return identity.Unsure
	case old.left():
		return identity.Gone
	}
	return identity.Present
}

// reconsiderNamesakes is for news that may vouch for a LUN on one of the disk's controllers.
func (d *Disk) reconsiderNamesakes() {
	for _, s := range d.in.sessions {
		if s.Up() && slices.ContainsFunc(d.names.places, func(at place) bool { return at.controller == s.target.IOCGUID }) {
			s.concludeSoon()
		}
	}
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
	if p.info.Unfit() != "" {
		return ""
	}
	for _, o := range d.paths {
		if o.state == PathUp && o.info.Capacity.Bytes != c.Bytes && d.disagreement(c) == "" {
			return fmt.Sprintf("the LUN has %d bytes here, but %d on another path", c.Bytes, o.info.Capacity.Bytes)
		}
	}
	return d.disagreement(c)
}
