package state

import (
	"cmp"
	"fmt"
	"slices"

	"srpd/initiator"
)

// A Registration is a disk's reservation key. It outlasts a logout, as it does on the target.
type Registration struct {
	ID    initiator.DiskID   `json:"id"`
	Key   initiator.Key      `json:"key"`
	State initiator.KeyState `json:"state"`
	Ports []string           `json:"ports,omitempty"`
}

// NewRegistrations records them, in a fixed order.
func NewRegistrations(all map[initiator.DiskID]initiator.Registration) (records []Registration) {
	for id, r := range all {
		records = append(records, Registration{id, r.Key, r.State, r.Ports})
	}
	slices.SortFunc(records, func(a, b Registration) int { return cmp.Compare(a.ID, b.ID) })
	return records
}

// Keys gives the records back.
func (s State) Keys() map[initiator.DiskID]initiator.Registration {
	all := map[initiator.DiskID]initiator.Registration{}
	for _, r := range s.Registrations {
		all[r.ID] = initiator.Registration{Key: r.Key, State: r.State, Ports: r.Ports}
	}
	return all
}

func (r Registration) check() error {
	if r.Key == 0 || r.State != initiator.KeyRegistered && r.State != initiator.KeyPreempted && r.State != initiator.KeyWithdrawn {
		return fmt.Errorf("disk %q has the key %v in the state %q", r.ID, r.Key, r.State)
	}
	return nil
}
