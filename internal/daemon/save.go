package daemon

import (
	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/state"
)

// save writes the state file, if it has changed. The caller is inside the gate.
func (p *parts) save() error { return p.saveClaiming(nil) }

// saveClaiming also stores keys that are about to be registered.
func (p *parts) saveClaiming(claims map[initiator.DiskID]initiator.Key) error {
	v := p.model.view()
	s := state.State{Targets: v.targetRecords(), Disks: v.diskRecords(), Unfenced: v.fencePending, Attached: v.attached}
	s.Registrations = state.NewRegistrations(p.registrations(claims))
	for _, t := range p.engine.Twins() {
		s.Twins = append(s.Twins, state.Twin(t))
	}
	return p.store.Save(s)
}

// targetRecords leaves out the paths that are on trial.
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
		homes := []state.Home{}
		for _, lun := range st.Paths {
			if p := v.bySession[lun.Session]; p != nil && p.stage == accepted {
				homes = append(homes, state.Home{Path: p.name, LUN: lun.LUN})
			}
		}
		records = append(records, state.NewDisk(st.Info, st.Aliases, v.devices[st.ID].kind, homes))
	}
	return records
}
