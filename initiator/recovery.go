package initiator

// Recovery is one state machine for each disk. Outside serving, the disk sends no request's command
// on any path.
//
//	serving   → settling   a fence or a replay is pending
//	settling  → fencing    nothing is in flight, and the reservations allow a reset
//	fencing   → settling   the LUN RESET has ended, well or not
//	settling  → replaying  no fence is due, and the cache is suspect
//	replaying → serving    every replay has been answered; a flush follows
//	replaying → settling   a new fault
//	settling  → serving    nothing is pending, or only writes have to wait

import "slices"

type phase uint8

const (
	serving phase = iota
	settling
	fencing
	replaying
)

type recovery struct{ phase phase }

func (d *Disk) recoveryPending() bool { return d.resetWanted() || d.kept.suspect }

func (d *Disk) setPhase(next phase) {
	if d.recovery.phase = next; next == serving {
		d.in.changed.Soon()
	}
	for _, p := range d.paths {
		p.unit.PauseQueries(next == fencing)
	}
	d.work.Soon()
}

func (d *Disk) recover() {
	for next := d.advance(); next != d.recovery.phase; next = d.advance() {
		d.setPhase(next)
	}
}

// advance does the work of the present phase, and returns the phase that follows.
func (d *Disk) advance() phase {
	switch now := d.recovery.phase; {
	case now == serving && d.recoveryPending():
		return settling
	case now == settling:
		return d.settle()
	case now != replaying: // A reset's outcome moves on.
		return now
	case d.recoveryPending():
		d.cancelReplay()
		d.suspectCache()
		return settling
	}
	return d.continueReplay()
}

func (d *Disk) settle() phase {
	if !d.formerWritesEnded() || !d.concludeReset() {
		return settling
	}
	resetDue := d.resetWanted() && (d.policy.Fence == FenceLUNReset || d.preemptionAwaitsReset())
	// A path that has been given to another disk may still carry a write of this one.
	if len(d.queues.writing) > 0 || slices.ContainsFunc(d.paths, func(p *lunPath) bool {
		return p.traffic.commands > 0 || resetDue && p.unit.InFlight() > 0 && !p.unit.Stalled() // A reset would swallow a query too.
	}) {
		return settling
	}
	if resetDue {
		return d.sendReset()
	}
	if d.resetWanted() {
		d.fence = fence{}
	}
	switch {
	case d.writesStillRun():
		return settling
	case !d.kept.suspect:
		return serving
	case !slices.ContainsFunc(d.paths, (*lunPath).usable):
		return settling
	}
	return d.startReplay()
}
