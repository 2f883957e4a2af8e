package identity

// Data never proves that a path leads to the disk, but it can show that it does not. A path that joins
// or returns carries nothing until one of the disk's samples is found on it, or too few are known.

import (
	"slices"
	"time"

	"srpd/initiator/internal/env"
	"srpd/initiator/internal/path"
)

// resampleScans is how many scan periods pass before every sample is read again.
const resampleScans = 6

// ReasonVetoed is why such a path is refused.
const ReasonVetoed = "it has the disk's name, but none of the data that this host last saw there; " +
	"if it is the same disk all the same, run 'srpd accept' on the device"

// A veto is the record of one path.
type veto struct {
	state   path.Veto
	reading bool
	retryAt time.Duration
}

type sampler struct {
	Samples
	// by is the path that is reading them, and record its veto at that time.
	by              *path.Path
	record          *veto
	dueAt, resample time.Duration
}

func (m *Member) veto(p *path.Path) *veto { return m.vetoes.Of(m.g, p) }

// Veto is the finding about a path.
func (m *Member) Veto(p *path.Path) path.Veto { return m.veto(p).state }

// Unvet is for a path that has not been up throughout.
func (m *Member) Unvet(p *path.Path) { m.vetoes.Forget(p) }

// Vetting reports whether a login should wait for the finding.
func (m *Member) Vetting(p *path.Path) bool {
	v := m.veto(p)
	return p.Responsive() && (v.state == path.Differing || v.state == path.Unvetted && v.retryAt == 0)
}

// Samples are those of the disk.
func (m *Member) Samples() *Samples { return &m.samples.Samples }

// VetPaths starts on those that are due.
func (m *Member) VetPaths() {
	for _, p := range m.g.Paths {
		v := m.veto(p)
		if v.state == path.Vetted || v.reading || !p.Responsive() || m.g.Now() < v.retryAt {
			continue
		}
		if known := m.samples.Known(); len(known) < vetoAt {
			m.concludeVet(p, path.Vetted)
		} else if p.Freshen() {
			v.reading = true
			m.compare(p, known, 0)
		}
	}
}

// compare reads the samples in turn, until one does not differ.
func (m *Member) compare(p *path.Path, known []Sample, next int) {
	v := m.veto(p)
	p.ReadSample(known[next].Offset, ReadBytes, func(data []byte, final bool) {
		switch {
		case m.veto(p) != v:
		case !final:
			m.concludeVet(p, v.state)
		case data == nil || known[next].Matches(data):
			m.concludeVet(p, path.Vetted)
		case next+1 < len(known):
			m.compare(p, known, next+1)
		case !slices.Equal(known, m.samples.Known()): // This host has written meanwhile.
			m.concludeVet(p, v.state)
		case m.use() == Unused:
			m.samples.Forget()
			m.concludeVet(p, path.Vetted)
		case m.use() == UseUnknown:
			m.concludeVet(p, max(v.state, path.Differing))
		default:
			m.samples.resample = 0 // Another host may have written since a working path last looked.
			m.concludeVet(p, path.Vetoed)
		}
	})
}

func (m *Member) concludeVet(p *path.Path, state path.Veto) {
	v := m.veto(p)
	if state == path.Vetoed && v.state != path.Vetoed {
		p.Logf(env.Warn, "LUN %v is refused: %s", p.LUN, ReasonVetoed)
	}
	if state != v.state {
		p.Changed()
	}
	v.state, v.reading, v.retryAt = state, false, m.g.Now()+env.RetrySoon
	if state == path.Vetoed {
		v.retryAt = m.g.Now() + env.RetryLate
	}
	p.Table().ConcludeSoon()
	m.g.Refresh()
	m.owner.Vetted()
}

// tickSamples reads those that are due, one at a time.
func (m *Member) tickSamples(now time.Duration) {
	s := &m.samples
	if now < s.dueAt || s.by != nil && m.veto(s.by) == s.record || m.owner.Held() {
		return
	}
	p := m.g.First(func(p *path.Path) bool { return p.Usable() && p.RestCause() == nil && p.MaySample() })
	if p == nil {
		return
	}
	if now >= s.resample {
		s.Refresh()
		s.resample = now + resampleScans*p.Table().ScanPeriod()
	}
	if _, _, found := s.Next(0, m.owner.Unstored); found && !p.Freshen() {
		return
	}
	s.dueAt = now + env.RetryLate
	m.sample(p, 0)
}

func (m *Member) sample(p *path.Path, from int) {
	s := &m.samples
	s.by = nil
	zone, offset, found := s.Next(from, m.owner.Unstored)
	if !found || !p.Usable() || !p.Fresh() || m.g.Phase != path.Serving {
		return
	}
	v := m.veto(p)
	s.by, s.record = p, v
	p.ReadSample(offset, ReadBytes, func(data []byte, final bool) {
		if m.veto(p) != v {
			return
		}
		if final && !m.owner.CacheSuspect() {
			s.Saw(zone, data)
		}
		m.sample(p, zone+1)
	})
}
