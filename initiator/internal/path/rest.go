package path

import (
	"time"

	"srpd/initiator/internal/env"
	"srpd/internal/backoff"
)

// restLength grows each time that a path fails again within env.StableAge.
var restLength = backoff.Schedule{First: time.Second, Limit: 32 * time.Second}

// testBytes is what a resting path is asked to read.
const testBytes = 4096

// A rest keeps I/O off a path that has failed what another served, unless it is all there is.
type rest struct {
	cause        error
	op           env.Op
	offset       int64
	since, until time.Duration
	tests        int
}

// rests is a path's record of them.
type rests struct {
	current *rest // Nil unless the path is resting.
	inARow  int
	endedAt time.Duration
}

// RestCause is nil unless the path is resting.
func (p *Path) RestCause() error {
	if r := p.rests.current; r != nil {
		return r.cause
	}
	return nil
}

// Rest is for a path of a disk that has failed an operation which is not the disk's fault.
func (p *Path) Rest(op env.Op, offset int64, cause error) {
	all, now := &p.rests, p.env.Now()
	if all.current != nil || p.group == nil {
		return
	}
	if now-all.endedAt >= env.StableAge {
		all.inARow = 0
	}
	all.inARow++
	r := &rest{cause: p.group.OpError(op, offset, cause), op: op, offset: offset, since: now, until: now + restLength.After(all.inARow)}
	all.current = r
	p.Logf(env.Warn, "resting the path to LUN %v, which fails I/O: %v", p.LUN, r.cause)
	p.Changed()
}

// Served ends a rest when the path, as the last resort, has done what it failed before.
func (p *Path) Served(op env.Op, sentAt time.Duration) {
	if r := p.rests.current; r != nil && op == r.op && sentAt > r.since {
		p.endRest()
	}
}

func (p *Path) endRest() {
	p.rests.current, p.rests.endedAt = nil, p.env.Now()
	p.Logf(env.Info, "the path to LUN %v works again", p.LUN)
	p.Changed()
	p.Wake()
}

// tickRest tries a resting path with a read of its own, so that no request has to.
func (p *Path) tickRest(now time.Duration) {
	r := p.rests.current
	if r == nil || now < r.until || !p.Responsive() || p.Unit.InFlight() > 0 || !p.Freshen() {
		return
	}
	// The block may have gone bad since, so every other try is of the first.
	offset := r.offset * int64(1-r.tests%2)
	r.tests, r.until = r.tests+1, now+restLength.First
	p.ReadSample(offset, testBytes, func(data []byte, _ bool) {
		if data != nil && p.rests.current == r {
			p.endRest()
		}
	})
}
