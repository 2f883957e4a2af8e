package identity

// The operator's word on which disk a LUN is.

import (
	"errors"
	"fmt"
	"slices"

	"srpd/initiator/internal/env"
	"srpd/initiator/internal/path"
)

// Why the operator's word is not taken.
var (
	ErrNothingToAccept = errors.New("it has no refused path, and no unconfirmed LUN has its name")
	ErrSeveralWait     = errors.New("more than one LUN could be meant")
	ErrNotUnconfirmed  = errors.New("it is not an unconfirmed LUN")
)

// Accept takes a LUN for this disk: a path that it has refused, for its name or its data, or an
// unconfirmed LUN of its name. A nil table means the only such LUN, by all its paths. With none, Accept
// forgets that the disk was told apart from twins, so that the next login decides anew.
func (m *Member) Accept(s *path.Table, lun env.LUN) error {
	waiting := m.awaitingAccept()
	if s != nil {
		waiting = slices.DeleteFunc(waiting, func(p *path.Path) bool { return p.Table() != s || p.LUN != lun })
	}
	if len(waiting) == 0 && s == nil && m.IsTwin() {
		m.registry.forgetTwins(m.g.Info.Fingerprint)
		m.g.Changed.Soon()
		return nil
	}
	err := ErrNothingToAccept
	waiting = slices.DeleteFunc(waiting, func(p *path.Path) bool {
		objection := m.objectionToAccepting(p)
		if objection != "" {
			err = fmt.Errorf("LUN %v cannot be accepted: %s", p.LUN, objection)
		}
		return objection != ""
	})
	if len(waiting) == 0 {
		return err
	}
	first := waiting[0]
	if slices.ContainsFunc(waiting, func(p *path.Path) bool {
		return (p.Group() != m.g || first.Group() != m.g) && placeOf(p) != placeOf(first)
	}) {
		return ErrSeveralWait
	}
	m.samples.Forget()
	for _, p := range waiting {
		p.Session.Log(env.Warn, m.g.Info.ID, fmt.Sprintf("taking LUN %v for the same disk, as the operator says", p.LUN))
		if p.Group() == m.g {
			m.AddName(nameOf(p))
		} else {
			m.join(p)
		}
		m.Unvet(p)
		p.SetState(path.Checking, "")
		p.InspectForScan()
	}
	return nil
}

func (m *Member) awaitingAccept() (waiting []*path.Path) {
	for _, s := range m.registry.tables {
		for _, p := range s.Paths() {
			own := p.Group() == m.g && !p.Unit.Stalled() && (p.State() == path.Refused || m.Veto(p) == path.Vetoed)
			if own || p.Standing() == path.Candidate && p.Session.Settings().Wants(p.LUN) && slices.Contains(m.registry.namesakes(p), m) {
				waiting = append(waiting, p)
			}
		}
	}
	return waiting
}

func (m *Member) objectionToAccepting(p *path.Path) string {
	old := m.pathBeside(p)
	switch others := m.registry.namesakes(p); {
	case p.Standing() == path.Unknown:
		return p.Reason()
	case p.Group() != m.g && old != nil && !left(old):
		return fmt.Sprintf("that path has the disk at LUN %v, and two LUNs of one path are never merged", old.LUN)
	case p.Group() != m.g:
		return m.objection(p)
	case p.Standing() == path.Candidate && p.Fingerprint() == "":
		return "it has no serial or WWID"
	case p.Standing() == path.Candidate && len(others) > 0:
		return fmt.Sprintf("it has the name of the disk %s", others[0].g.Info.ID)
	case p.Info().Capacity.Bytes == 0:
		return ""
	}
	return m.g.Disagreement(p.Info().Capacity)
}

// Separate makes an unconfirmed LUN a disk of its own, whose ID it keeps. p may be nil.
func (r *Registry) Separate(p *path.Path) error {
	if p == nil || p.State() != path.Unconfirmed {
		return ErrNotUnconfirmed
	}
	if unfit := p.Info().Unfit(); unfit != "" {
		return fmt.Errorf("it takes no I/O here: %s", unfit)
	}
	namesakes := r.namesakes(p)
	if verdict, _ := r.claim(p, namesakes).Decide(); verdict != Unconfirmed {
		return ErrNotUnconfirmed
	}
	for _, m := range namesakes {
		for _, o := range m.g.Paths {
			r.twins.record(twinPlace{m.g.Info.Fingerprint, twinPlaceOf(o).place}, m.g.Info.ID)
		}
	}
	at := twinPlaceOf(p)
	r.twins.record(at, env.DiskID(baseID(p)+"-"+at.place))
	r.makeDisk(p)
	r.byID[p.Group().Info.ID].reconsiderNamesakes()
	return nil
}
