package initiator

// Many targets hand out names that are not unique, so a path carries writes only once data has shown
// that it leads to the disk.
//
//	nominated → sampled       some blocks are equal here and on a proven path: enough for reads
//	sampled   → outdated      this host has written
//	any       → proven        a block that was written by a proven path has changed here too
//	any       → (unbound)     a block differs, twice over: it is a twin, and a disk of its own
//
// With no proven path to compare with, the disk's witnesses decide.
//
//	nominated, outdated → sampled, or contradicted
//	sampled             → proven, when there is a write to send; the other paths then need proof again

import (
	"slices"
	"time"

	"srpd/initiator/internal/witness"
)

// standInAfter is how long a disk waits for a proven path before it turns to the others.
const standInAfter = 500 * time.Millisecond

const reasonContradicted = "it has the disk's name, but not the data that this host last saw there; " +
	"if another host has written since, run 'srpd accept' on the device"

type proofState uint8

const (
	nominated proofState = iota
	sampled
	outdated
	contradicted
	proven
)

type pathProof struct {
	state proofState
	// newcomer keeps the settings of a path's session out of the disk's until the first comparison.
	newcomer bool
	// compared says that the state comes from a comparison with a proven path.
	compared bool
	// fingerprint is the changed name for which the state holds.
	fingerprint string
	// writes is the disk's count when the path was nominated.
	writes uint64
	check  *check // Under way.

	// Comparisons and trials that showed nothing are repeated ever more slowly.
	compareAt, trialAt time.Duration
	misses, idleTrials int
	notDisks           []*Disk
}

type prover struct {
	witnesses witness.Set
	writes    uint64 // Sent.
	anchorAt  time.Duration
	// refreshAt is when the witnesses are next read; zero until they first have been.
	refreshAt time.Duration
	stage     witness.Stage // As last announced.
	// anchorReadAt is when a proven path that fails some command was last seen to read all the same.
	anchorReadAt time.Duration

	// outOfDate says that an earlier process died, and may have written since it stored its witnesses.
	outOfDate bool
	homes     []*Session // As it stored them.
}

func (p *lunPath) setProof(state proofState) {
	p.proof = pathProof{state: state, fingerprint: p.fingerprint, writes: p.disk.proof.writes, notDisks: p.proof.notDisks}
}

// renamed is for a LUN that has a name which the disk has not had before.
func (p *lunPath) renamed() {
	if p.proof.fingerprint != p.fingerprint || p.proof.state == proven {
		p.setProof(nominated)
		p.disk.checkVouchers()
	}
}

func (p *lunPath) conclude(state proofState) {
	d := p.disk
	if p.proof.newcomer = false; state != p.proof.state {
		if p.proof.state = state; state == contradicted {
			d.in.logf(LevelWarn, p.s, d, "LUN %v is refused: %s", p.lun, reasonContradicted)
		}
		d.in.changed.Soon()
	}
	if state == proven {
		d.addName(p.name())
		if d.in.isTwin(d) {
			d.in.recordTwin(p)
		}
	}
	d.refresh()
}

// anchors reports whether other paths can be compared with this one.
func (p *lunPath) anchors() bool { return p.proof.state == proven && p.responsive() }

func (d *Disk) anchor() (best *lunPath) {
	for _, p := range d.paths {
		if p.anchors() && (best == nil || p.rank() < best.rank()) {
			best = p
		}
	}
	return best
}

func (d *Disk) noteAnchor() { d.proof.anchorAt = d.in.now() }

// beingCompared reports whether a login should wait to learn which disk the path belongs to.
func (p *lunPath) beingCompared() bool {
	return p.disk != nil && p.proof.state == nominated && p.responsive() && p.proof.misses == 0
}

func (d *Disk) allProven() bool {
	for _, p := range d.paths {
		if p.proof.state != proven {
			return false
		}
	}
	return true
}

func (d *Disk) tickProof(now time.Duration) {
	anchor := d.anchor()
	if anchor != nil {
		d.noteAnchor()
	}
	if !d.allProven() {
		d.work.Soon()
	}
	d.sampleIfDue(anchor, now)
}

func (d *Disk) sampleIfDue(anchor *lunPath, now time.Duration) {
	// A path that cannot be read yet will be judged by the witnesses, and other hosts may change those.
	unread := func(p *lunPath) bool { return p.proof.state != proven && p.state != PathUp }
	if anchor != nil && now >= d.proof.refreshAt && (d.proof.refreshAt == 0 || slices.ContainsFunc(d.paths, unread)) &&
		d.allStored() && anchor.freshen() {
		d.proof.refreshAt = now + anchor.s.scanPeriod()
		d.refreshWitnesses(anchor)
	}
}

// noteStage has the witnesses stored when they first show something, and when they first show a write.
func (d *Disk) noteStage() {
	if stage := d.proof.witnesses.Stage(); stage != d.proof.stage {
		d.proof.stage = stage
		d.in.changed.Soon()
	}
}

// prove moves every unproven path on.
func (d *Disk) prove() {
	if d.proof.refreshAt == 0 && d.proof.writes == 0 {
		d.sampleIfDue(d.anchor(), d.in.now())
	}
	if d.noteStage(); d.allProven() {
		return
	}
	anchor, now := d.anchor(), d.in.now()
	alone := anchor == nil && (now-d.proof.anchorAt >= standInAfter ||
		!slices.ContainsFunc(d.paths, func(p *lunPath) bool { return p.proof.state == proven }))
	for _, p := range d.paths {
		if k := p.proof.check; k != nil {
			k.poll()
		}
		if p.disk == d && p.proof.newcomer && !p.beingCompared() {
			p.proof.newcomer = false
			d.refresh()
		}
		if p.disk != d || p.proof.state == proven || p.proof.check != nil || !p.responsive() {
			continue
		}
		needed := alone || d.stranded(func(*command) bool { return true })
		switch {
		case p.proof.state == sampled && needed && !p.showsKey():
		case p.proof.state == sampled && needed && d.needsStandIn(alone):
			if alone || d.stranded(func(c *command) bool { return c.trouble.blame == blamePath }) {
				d.standIn(p)
			} else if anchor != nil {
				d.vetAnchor(p, anchor)
			}
			return
		case now < p.proof.compareAt:
		case p.proof.state != sampled && needed:
			if len(d.queues.writing) == 0 {
				d.askWitnesses(p)
			}
		case anchor != nil && !p.proof.compared && (len(d.queues.writing) == 0 || p.proof.writes != d.proof.writes):
			d.compare(p, anchor)
		}
	}
}

// stranded reports whether some matching command has failed on every proven path.
func (d *Disk) stranded(match func(*command) bool) bool {
	is := func(c *command) bool {
		return c.trouble != nil && len(c.trouble.failedOn) > 0 && c.trouble.blame != blameNobody && !c.disksError() && match(c) &&
			!slices.ContainsFunc(d.paths, func(p *lunPath) bool { return c.mayUse(p) && p.proof.state == proven })
	}
	return d.queues.retries.Any(is) || d.replay.queue.Any(is) || d.flush.state == flushIdle && is(&d.flush.command)
}

// disksError reports whether the proven paths fail the command though they work. An unproven one that
// serves it is then likelier a twin than a better way to the disk.
func (c *command) disksError() bool {
	return c.trouble.blame == blameDisk && c.trouble.failedAt <= c.disk.proof.anchorReadAt
}

// writesStranded holds new writes back while the disk may be about to turn to an unproven path.
func (d *Disk) writesStranded() bool {
	return d.queues.retries.Len() > 0 && !d.allProven() && d.stranded(func(*command) bool { return true })
}

func (d *Disk) needsStandIn(alone bool) bool {
	if len(d.queues.writing) > 0 || d.writesStillRun() {
		return false
	}
	if !alone {
		return d.stranded(func(c *command) bool { return c.op != OpRead || c.request == nil })
	}
	return d.queues.hasWrites() || d.flushDue() || d.recovery.phase != serving || d.recoveryPending() || len(d.reservation.calls) > 0 ||
		!slices.ContainsFunc(d.paths, func(p *lunPath) bool { return p.proof.state == proven })
}

// standIn makes p the disk's only proven path. If it is a twin after all, the others must not be
// written until they have been compared with it.
func (d *Disk) standIn(p *lunPath) {
	d.suspectCache()
	for _, o := range d.paths {
		if o != p && o.proof.state == proven {
			o.setProof(nominated)
			d.in.logf(LevelInfo, p.s, d, "LUN %v stands in for a path that does not serve; both must prove to be one disk before they share writes", p.lun)
		}
	}
	p.conclude(proven)
}

// proofAllows lets a write be a trial of the unproven paths, and holds it while a check reads its blocks.
func (d *Disk) proofAllows(c *command) bool {
	if d.allProven() {
		return true
	}
	allowed, now := true, d.in.now()
	for _, p := range d.paths {
		if p.proof.state != proven && p.proof.check == nil && c.op != OpTrim && now >= p.proof.trialAt &&
			p.responsive() && d.anchor() != nil && !c.failedOn(d.anchor()) {
			d.startTrial(p, c)
		}
		if k := p.proof.check; k != nil && k.guards(c) {
			allowed = false
		}
	}
	return allowed
}

// writeSent runs for every command that changes the medium.
func (d *Disk) writeSent(c *command) {
	d.proof.writes++
	var data []byte
	if c.op == OpWrite {
		data = c.firstBlock()
	}
	d.proof.witnesses.Overwriting(c.offset+c.done, c.offset+c.done+c.round, data)
	for _, p := range d.paths {
		if p.proof.state == sampled {
			p.proof.state = outdated
		}
		if k := p.proof.check; k != nil {
			k.writeSent(c)
		}
	}
}

// writeSucceeded runs for each acknowledged round of a request.
func (d *Disk) writeSucceeded(c *command) {
	if c.op == OpTrim {
		return
	}
	offset, block := c.offset+c.done, c.firstBlock()
	d.proof.witnesses.Wrote(offset, block, c.fate == onMedium)
	for _, p := range d.paths {
		if k := p.proof.check; k != nil {
			k.writeSucceeded(offset, block)
		}
	}
}

// firstBlock is what a write or a zeroing puts at the start of its round.
func (c *command) firstBlock() []byte {
	if c.op == OpZero {
		return c.buf.Bytes()
	}
	return c.buf.Bytes()[c.done:]
}

// learnWitness gives a host that only reads something to go by.
func (d *Disk) learnWitness(c *command, data []byte) {
	if d.proof.writes == 0 && d.proof.witnesses.HasRoom() && c.path.proof.state == proven && d.allStored() {
		d.proof.witnesses.Saw(c.offset+c.done, data)
	}
}
