package identity

// What becomes of a LUN that is not, or is no longer, a path of some disk.

import (
	"fmt"
	"slices"

	"srpd/initiator/internal/env"
	"srpd/initiator/internal/path"
	"srpd/transport"
)

const reasonUnconfirmed = "it has the name of another LUN, and nothing says that the two are one disk"

// Admit implements path.Registry. It joins a LUN to its disk, makes a new disk of it, or leaves it to the operator.
func (r *Registry) Admit(p *path.Path, acceptSwaps bool) (undecided bool) {
	bound := p.Group() != nil
	if !bound && !p.Session.Settings().Wants(p.LUN) {
		return false
	}
	namesakes := r.namesakes(p)
	switch verdict, i := r.claim(p, namesakes).Decide(); {
	case verdict == Wait:
		return true
	case verdict == Join:
		namesakes[i].join(p)
	case verdict == Unconfirmed:
		r.recordUnconfirmed(p)
		if !bound || acceptSwaps {
			p.Unbind()
			p.SetState(path.Unconfirmed, reasonUnconfirmed)
		}
	case p.Info().Unfit() != "" || bound && !acceptSwaps:
	case len(r.byID) >= path.MaxLUNs*len(r.tables):
		p.SetState(path.Refused, "too many disks are open; log out of those that are gone")
	default:
		r.makeDisk(p)
	}
	return false
}

func (r *Registry) makeDisk(p *path.Path) {
	p.Unbind()
	r.open(path.Info{Identity: r.newIdentity(p), SizeBytes: p.Info().Capacity.Bytes}, p)
	if r.hasTwins(p.Fingerprint()) {
		r.recordTwin(p)
	}
	p.Judge()
}

// join makes p a path of the disk, in place of the one that it had on that session.
func (m *Member) join(p *path.Path) {
	if objection := m.objection(p); objection != "" {
		p.SetState(path.Refused, objection)
		m.g.InspectAll(nil) // It may have grown since they last looked.
		return
	}
	p.Unbind()
	if old := m.pathBeside(p); old != nil {
		m.places = env.Without(m.places, placeOf(old))
		old.Unbind()
	}
	m.registry.forgetUnconfirmed(p)
	m.Bind(p)
	if m.IsTwin() {
		m.registry.recordTwin(p)
	}
	p.Judge()
	m.reconsiderNamesakes()
}

// claim gathers the facts about p.
func (r *Registry) claim(p *path.Path, namesakes []*Member) Claim {
	recorded, seen := r.twins.at[twinPlaceOf(p)]
	controller, targetName := p.Session.Target().IOCGUID, p.Session.Settings().TargetName
	c := Claim{VendorNAA: vendorNAA(p), Recorded: recorded != "", WasUnconfirmed: seen && recorded == ""}
	for _, m := range namesakes {
		n := Namesake{
			OnSession: m.presenceBeside(p), Recorded: recorded == m.g.Info.ID, Excluded: c.Recorded && recorded != m.g.Info.ID && m.IsTwin(),
			SamePlace: slices.Contains(m.places, placeOf(p)), Use: m.use(), LeftController: m.hasBeenOn(controller),
		}
		for _, o := range m.g.Paths {
			n.SameTarget = n.SameTarget || targetName != "" && targetName == o.Session.Settings().TargetName
			if o.Session.Target().IOCGUID != controller {
				continue
			}
			n.LeftController = n.LeftController && (left(o) || o.State() == path.Down && n.OnSession == Gone)
			if there := o.Table().Lookup(p.LUN); there != nil && there != p && there.State() == path.Unconfirmed {
				c.HasTwin = true
			}
		}
		c.Namesakes = append(c.Namesakes, n)
	}
	c.HasTwin = c.HasTwin || len(namesakes) > 0 && slices.ContainsFunc(p.Table().Paths(), func(o *path.Path) bool {
		return o != p && o.Standing() != path.Unknown && o.Fingerprint() == p.Fingerprint()
	})
	return c
}

func (m *Member) hasBeenOn(controller transport.GUID) bool {
	return slices.ContainsFunc(m.places, func(at place) bool { return at.controller == controller })
}

// left reports whether the target says that the path's disk is no longer at its LUN.
func left(p *path.Path) bool { return p.State() == path.Missing || p.Standing() == path.Candidate }

// presenceBeside says what p's session offers of the disk. A path that has not spoken since p appeared is asked.
func (m *Member) presenceBeside(p *path.Path) Presence {
	old := m.pathBeside(p)
	if old == nil {
		return Absent
	}
	for _, o := range m.g.Paths {
		if (o == old || left(old) && placeOf(o) == placeOf(old)) && o.State() == path.Up && !o.Unit.Stalled() && !o.ConfirmsSince(p) {
			return Unsure
		}
	}
	switch {
	case old.State() == path.Checking, old.Standing() == path.Unknown && old.State() != path.Missing, old.Unit.InFlight() > 0 && left(old):
		return Unsure
	case left(old):
		return Gone
	}
	return Present
}

// reconsiderNamesakes is for news that may vouch for a LUN on one of the disk's controllers.
func (m *Member) reconsiderNamesakes() {
	for _, t := range m.registry.tables {
		if s := t.Session(); s.Up() && m.hasBeenOn(s.Target().IOCGUID) {
			t.ConcludeSoon()
		}
	}
}

// pathBeside returns the disk's path on p's session, or nil.
func (m *Member) pathBeside(p *path.Path) *path.Path {
	return m.g.First(func(o *path.Path) bool { return o.Session == p.Session })
}

// objection says why a new path may not join the disk, or "" if it may.
func (m *Member) objection(p *path.Path) string {
	c := p.Info().Capacity
	if p.Info().Unfit() != "" {
		return ""
	}
	for _, o := range m.g.Paths {
		if o.State() == path.Up && o.Info().Capacity.Bytes != c.Bytes && m.g.Disagreement(c) == "" {
			return fmt.Sprintf("the LUN has %d bytes here, but %d on another path", c.Bytes, o.Info().Capacity.Bytes)
		}
	}
	return m.g.Disagreement(c)
}
