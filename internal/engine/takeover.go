package engine

// What one daemon leaves to the next.

import "srpd/initiator"

// Remains are what is known of a disk, beyond its description, when its daemon ends.
type Remains struct {
	initiator.Leftovers
	Evidence   initiator.Evidence
	LossReason string
}

// A Home is where a disk was last seen.
type Home struct {
	Session  SessionID
	LUN      initiator.LUN
	Unproven bool
}

// Adopt takes over a disk of an earlier daemon. It belongs in the same Do as the Connect of its homes.
func Adopt(info initiator.Info, homes []Home, r Remains) Command {
	return Command{func(e *Engine) error {
		var at []initiator.Home
		for _, h := range homes {
			if s := e.sessions[h.Session]; s != nil {
				at = append(at, initiator.Home{Session: s, LUN: h.LUN, Unproven: h.Unproven})
			}
		}
		left := r.Leftovers
		left.Lost = false // It is recorded below, with its reason.
		d, err := e.initiator.Adopt(info, at, left)
		if err != nil {
			return err
		}
		if d.RestoreEvidence(r.Evidence); r.Lost {
			d.RecordLoss(r.LossReason)
		}
		e.disks[info.ID] = &Disk{loop: e.loop, fronts: e.fronts, disk: d}
		return nil
	}}
}

// Evidence gives what tells each disk from others of its name.
func (e *Engine) Evidence() (map[initiator.DiskID]initiator.Evidence, []initiator.Twin) {
	var disks []*initiator.Disk
	var twins []initiator.Twin
	e.loop.Call(func() { disks, twins = e.initiator.Disks(), e.initiator.Twins() })
	all := make(map[initiator.DiskID]initiator.Evidence, len(disks))
	e.inTurns(len(disks), func(i int) (luns int) {
		all[disks[i].Info().ID] = disks[i].Evidence()
		return 1
	})
	return all, twins
}
