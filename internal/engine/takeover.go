package engine

// What one daemon leaves to the next.

import "srpd/initiator"

// Remains are what is known of a disk when its daemon ends, besides its record.
type Remains struct {
	initiator.Leftovers
	Lost       bool
	LossReason string
}

// A Location is where a disk was last seen.
type Location struct {
	Session SessionID
	LUN     initiator.LUN
}

// Adopt takes over a disk of an earlier daemon. It belongs in the same Do as the Connect of its locations.
func Adopt(info initiator.Info, aliases []initiator.Name, locations []Location, r Remains) Command {
	return Command{func(e *Engine) error {
		var at []initiator.Location
		for _, h := range locations {
			if s := e.sessions[h.Session]; s != nil {
				at = append(at, initiator.Location{Session: s, LUN: h.LUN})
			}
		}
		d, err := e.initiator.Adopt(info, aliases, at, r.Leftovers)
		if err != nil {
			return err
		}
		if r.Lost {
			d.RecordLoss(r.LossReason)
		}
		e.disks[info.ID] = e.wrap(d)
		return nil
	}}
}

// Twins gives what tells disks of one name apart.
func (e *Engine) Twins() (twins []initiator.Twin) {
	e.loop.Call(func() { twins = e.initiator.Twins() })
	return twins
}
