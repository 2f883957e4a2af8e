package initiator

// Whether anything has a disk open. That is asked only while it cannot serve, and while the answer
// would decide something.

import (
	"errors"
	"slices"
	"time"

	"srpd/initiator/internal/identity"
)

// ErrGone fails the I/O of a disk that was unmapped while nothing had it open.
var ErrGone = errors.New("the target no longer offers the LUN")

type users struct {
	answer identity.Use
	asking bool
	askAt  time.Duration
}

// use says whether the disk may follow its name, as it would under ib_srp.
func (d *Disk) use() identity.Use {
	if d.record.Log.Bytes() > 0 || slices.ContainsFunc(d.paths, (*lunPath).usable) {
		return identity.Used
	}
	return d.users.answer
}

// gone reports whether a target says that the LUN is not there, and none says otherwise.
func (d *Disk) gone() bool {
	return slices.ContainsFunc(d.paths, func(p *lunPath) bool { return p.state == PathMissing }) &&
		!slices.ContainsFunc(d.paths, func(p *lunPath) bool { return p.state == PathUp || p.state == PathChecking || p.state == PathNotReady })
}

func (d *Disk) tickUsers(now time.Duration) {
	u := &d.users
	lacking := func(p *lunPath) bool {
		return p.state == PathMissing || p.state == PathRefused || p.veto.state >= differing
	}
	matters := d.kept.saved || d.hold.since != 0 && (len(d.paths) == 0 || slices.ContainsFunc(d.paths, lacking))
	switch {
	case u.asking:
	case !matters:
		*u = users{}
	case d.in.opts.InUse == nil:
		d.learnUse(identity.Used)
	case now >= u.askAt:
		u.asking = true
		d.in.opts.InUse(d, func(inUse bool) {
			u.asking, u.askAt = false, d.in.now()+retryLate
			if inUse {
				d.learnUse(identity.Used)
			} else {
				d.learnUse(identity.Unused)
			}
		})
	}
}

func (d *Disk) learnUse(use identity.Use) {
	changed := use != d.users.answer
	d.users.answer = use
	if d.closed {
		return
	}
	if d.use() == identity.Unused && d.gone() && d.hold.since != 0 && d.queues.len() == 0 {
		d.endHold(ErrGone)
	}
	if changed {
		d.reconsiderNamesakes()
		d.work.Soon()
	}
}
