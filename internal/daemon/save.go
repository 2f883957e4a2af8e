package daemon

import (
	"srpd/config"
	"srpd/internal/control"
	"srpd/internal/state"
)

// save writes the state file, if it has changed. The caller is inside the gate.
func (p *parts) save() error { return p.store.Save(p.model.view().state()) }

// state leaves out the paths that are on trial.
func (v view) state() state.State {
	s := state.State{Targets: []state.Target{}, Disks: []state.Disk{}, Unfenced: v.fencePending}
	for _, t := range v.targets {
		record := state.Target{Name: t.name, Origin: t.origin, Export: t.export, ReadOnly: t.readOnly}
		if t.origin == control.OriginConfig {
			record.Policy = state.NewPolicy(t.options.Settings)
		}
		for _, p := range t.paths {
			if p.stage == accepted {
				record.Paths = append(record.Paths, state.Path{Name: p.name, Spec: config.FormatTarget(p.spec), Disabled: p.disabled})
			}
		}
		if len(record.Paths) > 0 {
			s.Targets = append(s.Targets, record)
		}
	}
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
		s.Disks = append(s.Disks, state.NewDisk(st.Info, homes))
	}
	return s
}
