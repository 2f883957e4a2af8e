package initiator

// The operator's word on which disk a LUN is.

import (
	"errors"
	"fmt"
	"slices"

	"srpd/initiator/internal/identity"
)

// Why the operator's word is not taken.
var (
	ErrNothingToAccept = errors.New("it has no refused path, and no unconfirmed LUN has its name")
	ErrSeveralWait     = errors.New("more than one LUN could be meant")
	ErrNotUnconfirmed  = errors.New("it is not an unconfirmed LUN")
)

// Accept takes a LUN for this disk: a path that it has refused, for its name or its data, or an
// unconfirmed LUN of its name. A nil session means the only such LUN, by all its paths. With none, Accept
// forgets that the disk was told apart from twins, so that the next login decides anew.
func (d *Disk) Accept(s *Session, lun LUN) error {
	waiting := d.awaitingWord()
	if s != nil {
		waiting = slices.DeleteFunc(waiting, func(p *lunPath) bool { return p.s != s || p.lun != lun })
	}
	if len(waiting) == 0 && s == nil && d.in.isTwin(d) {
		d.in.forgetTwins(d.info.Fingerprint)
		return nil
	}
	err := ErrNothingToAccept
	waiting = slices.DeleteFunc(waiting, func(p *lunPath) bool {
		objection := d.objectionToAccepting(p)
		if objection != "" {
			err = fmt.Errorf("LUN %v cannot be accepted: %s", p.lun, objection)
		}
		return objection != ""
	})
	if len(waiting) == 0 {
		return err
	}
	first := waiting[0]
	if slices.ContainsFunc(waiting, func(p *lunPath) bool { return (p.disk != d || first.disk != d) && p.place() != first.place() }) {
		return ErrSeveralWait
	}
	d.samples.Forget()
	for _, p := range waiting {
		d.in.logf(LevelWarn, p.s, d, "taking LUN %v for the same disk, as the operator says", p.lun)
		if p.disk == d {
			d.addName(p.name())
		} else {
			d.join(p)
		}
		p.unvet()
		p.setState(PathChecking, "")
		p.inspectForScan()
	}
	return nil
}

func (d *Disk) awaitingWord() (waiting []*lunPath) {
	for _, s := range d.in.sessions {
		for _, p := range s.paths {
			own := p.disk == d && p.status().State == PathRefused
			if own || p.standing == candidate && s.settings.wants(p.lun) && slices.Contains(p.namesakes(), d) {
				waiting = append(waiting, p)
			}
		}
	}
	return waiting
}

func (d *Disk) objectionToAccepting(p *lunPath) string {
	old := d.pathOn(p.s)
	switch others := p.namesakes(); {
	case p.standing == unknown:
		return p.reason
	case p.disk != d && old != nil && !old.left():
		return fmt.Sprintf("that path has the disk at LUN %v, and two LUNs of one path are never merged", old.lun)
	case p.disk != d:
		return d.objection(p)
	case p.standing == candidate && p.fingerprint == "":
		return "it has no serial or WWID"
	case p.standing == candidate && len(others) > 0:
		return fmt.Sprintf("it has the name of the disk %s", others[0].info.ID)
	case p.info.Capacity.Bytes == 0:
		return ""
	}
	return d.disagreement(p.info.Capacity)
}

// Separate makes an unconfirmed LUN a disk of its own, whose ID it keeps.
func (s *Session) Separate(lun LUN) (*Disk, error) {
	i, known := s.find(lun)
	if !known || s.paths[i].state != PathUnconfirmed {
		return nil, ErrNotUnconfirmed
	}
	p := s.paths[i]
	if unfit := p.info.Unfit(); unfit != "" {
		return nil, fmt.Errorf("it takes no I/O here: %s", unfit)
	}
	if verdict, _ := p.claim(p.namesakes()).Decide(); verdict != identity.Unconfirmed {
		return nil, ErrNotUnconfirmed
	}
	for _, d := range p.namesakes() {
		for _, o := range d.paths {
			s.in.twins.record(twinPlace{d.info.Fingerprint, o.twinPlace().place}, d.info.ID)
		}
	}
	at := p.twinPlace()
	s.in.twins.record(at, DiskID(p.baseID()+"-"+at.place))
	s.makeDisk(p)
	p.disk.reconsiderNamesakes()
	return p.disk, nil
}
