package daemon

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync/atomic"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/state"
)

// A saver writes the state file, after each edit and each change in the engine.
type saver struct {
	worker
	model *model
	store *state.Dir

	// claims has keys that are about to be registered. Whoever sets it holds claiming.
	claims   atomic.Pointer[keyClaims]
	claiming cancelableLock
}

type keyClaims map[initiator.DiskID]initiator.Key

// claim stores keys, and then runs register inside the gate. No save in between leaves them out.
func (s *saver) claim(ctx context.Context, claims keyClaims, register func() error) error {
	if err := s.claiming.lockUnless(ctx); err != nil {
		return err
	}
	defer s.claiming.Unlock()
	defer s.poke()
	s.claims.Store(&claims)
	defer s.claims.Store(nil)
	if err := s.await(ctx); err != nil {
		return err
	}
	return s.model.gate.do(ctx, register)
}

// round writes the file, if it has changed.
func (s *saver) round() error {
	var now state.State
	s.model.read(func() { now = s.stateOf(s.model.latest()) })
	return s.store.Save(now)
}

// stateOf shares no memory with the model.
func (s *saver) stateOf(v view) state.State {
	now := state.State{
		Targets: v.targetRecords(), Disks: v.diskRecords(), Unfenced: slices.Clone(v.fencePending), Attached: maps.Clone(v.attached),
	}
	claims := cmp.Or(s.claims.Load(), &keyClaims{}) // First, since a claim ends once the engine has its key.
	keys := v.engine.Registrations()
	for id, key := range *claims {
		// A preemption stays stored until the initiator has ended it.
		if was := keys[id].State; was != initiator.KeyRegistered && was != initiator.KeyPreempted {
			keys[id] = initiator.Registration{Key: key, State: initiator.KeyRegistered}
		}
	}
	now.Registrations = state.NewRegistrations(keys)
	for _, t := range v.engine.Twins() {
		now.Twins = append(now.Twins, state.Twin(t))
	}
	return now
}

// targetRecords leaves out the paths that are tentative.
func (v view) targetRecords() []state.Target {
	records := []state.Target{}
	for _, t := range v.targets {
		record := state.Target{Name: t.name, Origin: t.origin, Export: t.export, ReadOnly: t.readOnly, Sharing: t.sharing}
		if t.origin == control.OriginConfig && len(v.disksOf(t.paths)) > 0 {
			record.Policy = state.NewPolicy(t.options.Settings)
		}
		for _, p := range t.paths {
			if p.stage == accepted {
				record.Paths = append(record.Paths, state.Path{Name: p.name, Spec: config.FormatTarget(p.spec), Disabled: p.disabled, OwnID: !p.spec.ZeroIDOnIWARP})
			}
		}
		if len(record.Paths) > 0 {
			records = append(records, record)
		}
	}
	return records
}

func (v view) diskRecords() []state.Disk {
	records := []state.Disk{}
	for _, st := range v.snapshot.Disks {
		if !v.remembers(st.ID) {
			continue
		}
		locations := []state.Location{}
		for _, lun := range st.Paths {
			if p := v.bySession[lun.Session]; p != nil && p.stage == accepted {
				locations = append(locations, state.Location{Path: p.name, LUN: lun.LUN})
			}
		}
		records = append(records, state.NewDisk(st.Info, st.Aliases, v.devices[st.ID].kind, locations))
	}
	return records
}
