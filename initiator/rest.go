package initiator

import "time"

const (
	// A path rests for firstRest, and twice as long each time that it fails again within stableAge.
	firstRest = time.Second
	maxRest   = 32 * time.Second
)

// A rest keeps I/O off a path that has failed what another served, unless it is all there is.
type rest struct {
	cause        error // Nil unless the path is resting.
	op           Op
	offset       int64
	since, until time.Duration
	length       time.Duration
	tests        int
	endedAt      time.Duration
}

func (r *rest) active() bool { return r.cause != nil }

func (p *lunPath) startRest(c *command, cause error) {
	r, d := &p.rest, c.disk
	if r.active() {
		return
	}
	now, length := d.in.now(), firstRest
	if r.endedAt != 0 && now-r.endedAt < stableAge {
		length = min(2*r.length, maxRest)
	}
	offset := c.offset + c.done%max(c.length, 1) // A write that waited for a flush has done it all.
	*r = rest{cause: d.opError(c.op, offset, cause), op: c.op, offset: offset, since: now, until: now + length, length: length}
	d.in.logf(LevelWarn, p.s, d, "resting the path to LUN %v, which fails I/O: %v", p.lun, r.cause)
	d.in.changed.Soon()
}

// served ends a rest when the path, as the last resort, has done what it failed before.
func (p *lunPath) served(c *command) {
	if r := &p.rest; r.active() && c.op == r.op && c.task.SentAt() > r.since {
		p.endRest()
	}
}

func (p *lunPath) endRest() {
	p.rest.cause, p.rest.endedAt = nil, p.s.in.now()
	p.s.in.logf(LevelInfo, p.s, p.disk, "the path to LUN %v works again", p.lun)
	p.s.in.changed.Soon()
	p.Wake()
}

// tickRest tries a resting path with a read of its own, so that no request has to.
func (p *lunPath) tickRest(now time.Duration) {
	r := &p.rest
	if !r.active() || now < r.until || !p.responsive() || p.unit.InFlight() > 0 || !p.freshen() {
		return
	}
	// The block may have gone bad since, so every other try is of the first.
	offset, since := r.offset*int64(1-r.tests%2), r.since
	r.tests, r.until = r.tests+1, now+firstRest
	p.readSample(offset, func(data []byte, _ bool) {
		if data != nil && r.active() && r.since == since {
			p.endRest()
		}
	})
}
