package path

// Commands that carry no request's data, and what their answers say about the LUN.

import (
	"fmt"

	"srpd/initiator/internal/env"
	"srpd/initiator/internal/policy"
	"srpd/initiator/internal/scsi"
)

const (
	// MaxAttentions bounds the unit attentions that a command is resent for without a pause.
	MaxAttentions = 16
	maxSamples    = 4
)

// Query asks the LUN something outside an inspection, and starts one if the answer calls for it.
func (p *Path) Query(cdb scsi.CDB, length int, done func([]byte, scsi.Result)) {
	p.Channel().Ask(p.Unit, cdb, length, func(data []byte, r scsi.Result) {
		p.react(r)
		done(data, r)
	})
}

// Tell is Query for a command with data. It is sent once at most, and only if it is still wanted.
func (p *Path) Tell(cdb scsi.CDB, data []byte, wanted func() bool, done func(scsi.Result)) {
	p.Channel().Tell(p.Unit, cdb, data, wanted, func(r scsi.Result) {
		p.react(r)
		done(r)
	})
}

// MaySample reports whether there is room for a read that can wait. Those of stalled LUNs must not take the
// credits of the others.
func (p *Path) MaySample() bool { return p.table.samples < maxSamples }

// ReadSample reads into the channel's scratch memory, so a stranger is shown none of the disk's. It gives
// nil if the blocks cannot be read. final says that another try would not help.
func (p *Path) ReadSample(offset, length int64, done func(data []byte, final bool)) {
	block := int64(p.group.Info.BlockBytes)
	length = min(max(length, block), p.TransferBytes(), p.group.Info.SizeBytes-offset)
	if p.DummyAnswers(offset + length) {
		done = p.ifPresent(done)
	}
	p.table.samples++
	p.Query(scsi.Read(scsi.LBA(offset/block), uint32(length/block)), int(length), func(data []byte, r scsi.Result) {
		p.table.samples--
		if r.Action() != scsi.Done || len(data) != int(length) {
			data = nil
		}
		done(data, data != nil || r.Definite() || r.Action() == scsi.PathFault || r.Action() == scsi.Retry && r.Status == scsi.CheckCondition)
	})
}

func (p *Path) react(r scsi.Result) {
	switch r.Action() {
	case scsi.Attend:
		p.Attend(r.Sense)
	case scsi.Unreachable:
		p.Revalidate()
	default:
	}
}

// Attend follows a unit attention.
func (p *Path) Attend(sense scsi.Sense) {
	if sense.Code != scsi.LUNsChanged {
		p.Revalidate()
	}
}

// HandleSense acts on what sense data says beyond the outcome of its own command.
func (p *Path) HandleSense(sense scsi.Sense) {
	if p.group != nil {
		p.group.owner.Sense(p, sense)
	}
	switch {
	case sense.Key != scsi.UnitAttention, sense.Deferred && p.group != nil:
	case sense.Code == scsi.LUNsChanged:
		p.table.lunsChanged(p)
	case sense.Code.ASC() == 0x28 || sense.Reset():
		p.modeStale = true
	case sense.Code.ASC() == 0x2a && p.group != nil: // ALUA states and sizes change on all paths at once.
		p.modeStale = true
		p.group.InspectAll(p)
	}
}

// MayEndConnection allows the last step of error recovery, unless it would cost a working LUN its
// session, or lose sight of a write that is still running.
func (p *Path) MayEndConnection() bool {
	return (!p.table.serves(p) || p.Channel().Choked()) &&
		(!p.table.HoldsWrites() || p.group != nil && p.group.Policy.Fence == policy.FenceNone)
}

// unitEvents implements channel.UnitOwner.
type unitEvents struct{ *Path }

func (e unitEvents) ResponseLost() {
	if e.group == nil {
		return
	}
	e.group.owner.ResponseLost(e.Path)
	if !e.mayCache() { // It may have carried the notice of a reset, which on SCST turns the cache on.
		e.modeStale = true
		e.InspectSoon()
		if e.inspection != nil {
			e.inspection.Restart()
		}
	}
}

func (e unitEvents) Aborting() {
	err := fmt.Errorf("a command to LUN %v timed out; aborting it", e.LUN)
	if e.group != nil {
		e.group.Complain(err)
	} else {
		e.Logf(env.Warn, "%v", err)
	}
}

func (e unitEvents) Stalled() {
	if e.MayEndConnection() {
		e.Channel().Fail(fmt.Errorf("a command to LUN %v timed out and could not be aborted", e.LUN))
	}
}
