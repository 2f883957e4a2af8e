package identity

// Whether anything has a disk open. That is asked only while it cannot serve, and while the answer
// would decide something.

import (
	"time"

	"srpd/initiator/internal/env"
	"srpd/initiator/internal/path"
)

type users struct {
	answer Use
	asking bool
	askAt  time.Duration
}

// Users is the latest answer, while it matters.
func (m *Member) Users() Use { return m.users.answer }

// use says whether the disk may follow its name, as it would under ib_srp.
func (m *Member) use() Use {
	if m.owner.Keeping() || m.g.Any((*path.Path).Usable) {
		return Used
	}
	return m.users.answer
}

// gone reports whether a target says that the LUN is not there, and none says otherwise.
func (m *Member) gone() bool {
	return m.g.Any(func(p *path.Path) bool { return p.State() == path.Missing }) &&
		!m.g.Any(func(p *path.Path) bool { return p.Live() || p.State() == path.NotReady })
}

func (m *Member) tickUsers(now time.Duration) {
	u := &m.users
	lacking := func(p *path.Path) bool {
		return p.State() == path.Missing || p.State() == path.Refused || m.Veto(p) >= path.Differing
	}
	matters := m.owner.WantsUse() || m.owner.Holding() && (len(m.g.Paths) == 0 || m.g.Any(lacking))
	switch {
	case u.asking:
	case !matters:
		*u = users{}
	case now >= u.askAt:
		u.asking = true
		m.owner.AskInUse(func(inUse bool) {
			u.asking, u.askAt = false, m.g.Now()+env.RetryLate
			if inUse {
				m.learnUse(Used)
			} else {
				m.learnUse(Unused)
			}
		})
	}
}

func (m *Member) learnUse(use Use) {
	changed := use != m.users.answer
	m.users.answer = use
	if m.g.Closed {
		return
	}
	if m.use() == Unused && m.gone() {
		m.owner.Gone()
	}
	if changed {
		m.reconsiderNamesakes()
		m.g.Wake()
	}
}
