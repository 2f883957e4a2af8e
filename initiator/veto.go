package initiator

// Data never proves that a path leads to the disk, but it can show that it does not. A path that joins
// or returns carries nothing until one of the disk's samples is found on it, or too few are known.
//
// The reads go to the channel's scratch memory, so a stranger is shown none of the disk's.

import (
	"slices"
	"time"

	"srpd/initiator/internal/durable"
	"srpd/initiator/internal/identity"
	"srpd/initiator/internal/scsi"
)

// resampleScans is how many scan periods pass before every sample is read again.
const resampleScans = 6

const reasonVetoed = "it has the disk's name, but none of the data that this host last saw there; " +
	"if it is the same disk all the same, run 'srpd accept' on the device"

type vetoState uint8

const (
	unvetted vetoState = iota
	vetted
	differing // It is not yet known whether that matters.
	vetoed
)

type veto struct {
	state   vetoState
	serial  int // Voids the answers to earlier reads.
	reading bool
	retryAt time.Duration
}

type sampler struct {
	identity.Samples
	// by is the path that is reading them, with its veto's serial.
	by              *lunPath
	serial          int
	dueAt, resample time.Duration
}

func (p *lunPath) vetted() bool { return p.veto.state == vetted }

func (p *lunPath) unvet() { p.veto = veto{serial: p.veto.serial + 1} }

// beingVetted reports whether a login should wait for the outcome.
func (p *lunPath) beingVetted() bool {
	return p.disk != nil && p.responsive() && (p.veto.state == differing || p.veto.state == unvetted && p.veto.retryAt == 0)
}

// readSample gives nil if the blocks cannot be read. final says that another try would not help.
func (p *lunPath) readSample(offset int64, done func(data []byte, final bool)) {
	block := int64(p.disk.info.BlockBytes)
	length := min(identity.ReadBytes, p.transferBytes(), p.disk.info.SizeBytes-offset)
	p.query(scsi.Read(scsi.LBA(offset/block), uint32(length/block)), int(length), func(data []byte, r scsi.Result) {
		if r.Action() != scsi.Done || len(data) != int(length) {
			data = nil
		}
		done(data, data != nil || definite(r) || r.Action() == scsi.PathFault || r.Action() == scsi.Retry && r.Status == scsi.CheckCondition)
	})
}

func (d *Disk) vetPaths() {
	for _, p := range d.paths {
		if p.vetted() || p.veto.reading || !p.responsive() || d.in.now() < p.veto.retryAt {
			continue
		}
		if known := d.samples.Known(); len(known) < identity.VetoAt {
			d.concludeVet(p, vetted)
		} else if p.freshen() {
			p.veto.reading = true
			d.compare(p, known, 0)
		}
	}
}

// compare reads the samples in turn, until one does not differ.
func (d *Disk) compare(p *lunPath, known []identity.Sample, next int) {
	serial := p.veto.serial
	p.readSample(known[next].Offset, func(data []byte, final bool) {
		switch {
		case p.veto.serial != serial:
		case !final:
			d.concludeVet(p, p.veto.state)
		case data == nil || known[next].Matches(data):
			d.concludeVet(p, vetted)
		case next+1 < len(known):
			d.compare(p, known, next+1)
		case !slices.Equal(known, d.samples.Known()): // This host has written meanwhile.
			d.concludeVet(p, p.veto.state)
		case d.use() == identity.Unused:
			d.samples.Forget()
			d.concludeVet(p, vetted)
		case d.use() == identity.UseUnknown:
			d.concludeVet(p, max(p.veto.state, differing))
		default:
			d.samples.resample = 0 // Another host may have written since a working path last looked.
			d.concludeVet(p, vetoed)
		}
	})
}

func (d *Disk) concludeVet(p *lunPath, state vetoState) {
	v := &p.veto
	if state == vetoed && v.state != vetoed {
		d.in.logf(LevelWarn, p.s, d, "LUN %v is refused: %s", p.lun, reasonVetoed)
	}
	if state != v.state {
		d.in.changed.Soon()
	}
	v.state, v.reading, v.retryAt = state, false, d.in.now()+retrySoon
	if state == vetoed {
		v.retryAt = d.in.now() + retryLate
	}
	p.s.concludeSoon()
	d.refresh()
	d.linkPaths(0)
}

// tickSamples reads those that are due, one at a time.
func (d *Disk) tickSamples(now time.Duration) {
	s := &d.samples
	if now < s.dueAt || s.by != nil && s.by.veto.serial == s.serial || d.held() {
		return
	}
	i := slices.IndexFunc(d.paths, func(p *lunPath) bool { return p.usable() && !p.rest.active() })
	if i < 0 {
		return
	}
	p := d.paths[i]
	if now >= s.resample {
		s.Refresh()
		s.resample = now + resampleScans*p.s.scanPeriod()
	}
	if _, _, found := s.Next(0, d.unstored); found && !p.freshen() {
		return
	}
	s.dueAt = now + retryLate
	d.sample(p, 0)
}

func (d *Disk) sample(p *lunPath, from int) {
	s := &d.samples
	s.by = nil
	zone, offset, found := s.Next(from, d.unstored)
	if !found || !p.usable() || !p.fresh() || d.recovery.phase != serving {
		return
	}
	serial := p.veto.serial
	s.by, s.serial = p, serial
	p.readSample(offset, func(data []byte, final bool) {
		if p.veto.serial != serial {
			return
		}
		if final && !d.kept.suspect {
			s.Saw(zone, data)
		}
		d.sample(p, zone+1)
	})
}

// unstored reports whether a read of a range may show bytes that are not on the medium, or are about to change.
func (d *Disk) unstored(start, end int64) bool {
	overlaps := func(c *command) bool { return c.modifies() && start < c.offset+c.length && c.offset < end }
	return d.fence.due == durable.FenceAtOnce || d.record.Untracked() || d.record.Log.Overlaps(start, end) ||
		slices.ContainsFunc(d.queues.writing, func(w extent) bool { return overlaps(w.command) }) ||
		slices.ContainsFunc(d.commits.waiting, overlaps) || d.queues.writes.Any(overlaps) || d.queues.retries.Any(overlaps)
}
