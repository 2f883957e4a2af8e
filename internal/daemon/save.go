package daemon

import (
	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/state"
)

// A saver writes the state file.
type saver struct {
	model *model
	store *state.Dir
}

// save writes the state file, if it has changed. The caller is inside the gate.
func (s *saver) save() error { return s.saveClaiming(nil) }

// saveClaiming also stores keys that are about to be registered.
func (s *saver) saveClaiming(claims map[initiator.DiskID]initiator.Key) error {
	v := s.model.view()
	now := state.State{Targets: v.targetRecords(), Disks: v.diskRecords(), Unfenced: v.fencePending, Attached: v.attached}
	keys := v.engine.Registrations()
	for id, key := range claims {
		// A preemption stays stored until the initiator has ended it.
		if was := keys[id].State; was != initiator.KeyRegistered && was != initiator.KeyPreempted {
			keys[id] = initiator.Registration{Key: key, State: initiator.KeyRegistered}
		}
	}
	now.Registrations = state.NewRegistrations(keys)
	for _, t := range v.engine.Twins() {
		now.Twins = append(now.Twins, state.Twin(t))
	}
	return s.store.Save(now)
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
