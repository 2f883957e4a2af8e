package daemon

// Between the model and the state file, both ways.

import (
	"fmt"
	"slices"

	"go.uber.org/zap"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/export"
	"srpd/internal/state"
	"srpd/nbd"
)

// save writes what has changed. The caller holds change.
func (d *Daemon) save() error {
	s := state.State{Targets: []state.Target{}, Disks: []state.Disk{}, Unfenced: d.unfenced}
	for _, t := range d.targets {
		record := state.Target{Name: t.name, Origin: t.origin, Export: t.export, ReadOnly: t.readOnly}
		if t.origin == control.OriginConfig {
			record.Policy = state.NewPolicy(t.options.Settings)
		}
		for _, p := range t.paths {
			if !p.onTrial {
				record.Paths = append(record.Paths, state.Path{Name: p.name, Spec: config.FormatTarget(p.spec), Disabled: p.disabled})
			}
		}
		if len(record.Paths) > 0 {
			s.Targets = append(s.Targets, record)
		}
	}
	d.loop.Call(func() {
		for _, disk := range d.engine.Disks() {
			if d.devices[disk] == nil {
				continue
			}
			st, homes := disk.Status(), []state.Home{}
			for _, lun := range st.Paths {
				if p := d.bySession[lun.Session]; p != nil && !p.onTrial {
					homes = append(homes, state.Home{Path: p.name, LUN: lun.LUN})
				}
			}
			s.Disks = append(s.Disks, state.NewDisk(st.Info, homes))
		}
	})
	return d.store.Save(s)
}

// restore brings back the stored targets and disks, and adds the configured ones.
func (d *Daemon) restore() error {
	unflushed, lostErr := d.store.TakeUnflushed()
	if lostErr != nil {
		if d.store.HasUnflushed() {
			// A later daemon would replay them over whatever is written now.
			return fmt.Errorf("cannot take the unflushed writes of the last daemon: %w", lostErr)
		}
		d.log.Error("the unflushed writes of the last daemon cannot be read; the next flush of each device will fail", zap.Error(lostErr))
	}
	inKernel := d.host.KernelDevices()
	var err error
	// One turn, so that every disk is expected before any session logs in.
	d.loop.Call(func() {
		d.unfenced = d.stored.Unfenced
		byName := d.restoreTargets(inKernel)
		d.applyConfig()
		for _, record := range d.stored.Disks {
			left := unflushed.Disks[record.ID]
			left.Lost = left.Lost || lostErr != nil
			for _, kernel := range inKernel[record.ID] { // It may have grown since the state was last saved.
				record.SizeBytes = max(record.SizeBytes, export.SizeBytes(kernel))
			}
			if err = d.restoreDisk(record, byName, len(inKernel[record.ID]) > 0, left, unflushed); err != nil {
				return
			}
			delete(inKernel, record.ID)
			delete(unflushed.Disks, record.ID)
		}
		for id := range unflushed.Disks {
			d.logGivenUp(id)
			d.lost[id] = unflushed.Age != initiator.Forever
			d.oweFence(id)
		}
	})
	for _, orphans := range inKernel {
		d.log.Warn(orphans[0].Path() + " is an srpd device that this state folder does not know; if no other daemon serves it, log in to its target to take it over")
	}
	d.stored = state.State{}
	return err
}

// restoreTargets returns the paths by their stored names.
func (d *Daemon) restoreTargets(inKernel map[initiator.DiskID][]nbd.Device) map[string]*path {
	needed := map[string]bool{}
	for _, record := range d.stored.Disks {
		for _, home := range record.Homes {
			needed[home.Path] = needed[home.Path] || len(inKernel[record.ID]) > 0
		}
	}
	byName := map[string]*path{}
	for _, record := range d.stored.Targets {
		var t *target
		for _, stored := range record.Paths {
			spec, _, _ := config.ParseTarget(stored.Spec) // Load has checked it.
			if !needed[stored.Name] && !d.stillWanted(record.Origin, spec) {
				continue
			}
			if t == nil {
				t = d.addTarget(record.Name, record.Origin)
				t.export, t.readOnly = record.Export, record.ReadOnly
				if record.Policy != nil {
					t.options.Settings = record.Policy.Settings()
				}
			}
			p := d.connect(t, spec, false)
			p.name, p.disabled, byName[stored.Name] = stored.Name, stored.Disabled, p
			p.session.SetEnabled(!p.disabled)
		}
	}
	return byName
}

func (d *Daemon) stillWanted(origin control.Origin, spec initiator.Target) bool {
	switch origin {
	case control.OriginConfig:
		return d.configured(spec)
	case control.OriginDiscovery:
		_, allowed := d.config.Discovery.Rules.Match(spec)
		return allowed && d.config.Discovery.AutoLogin
	default:
		return true
	}
}

func (d *Daemon) configured(spec initiator.Target) bool {
	return slices.ContainsFunc(d.config.Targets, func(t config.Target) bool {
		return slices.ContainsFunc(t.Paths, func(p initiator.Target) bool { return sameWay(p, spec) })
	})
}

func (d *Daemon) restoreDisk(record state.Disk, byName map[string]*path, inKernel bool, left initiator.Leftovers, u state.Unflushed) error {
	var homes []initiator.Home
	hold := initiator.DefaultHold
	for _, home := range record.Homes {
		p := byName[home.Path]
		if p == nil {
			continue
		}
		o := p.target.effective()
		if inKernel || len(o.LUNs) == 0 || slices.Contains(o.LUNs, home.LUN) {
			homes = append(homes, initiator.Home{Session: p.session, LUN: home.LUN})
		}
		if o.Hold > 0 {
			hold = o.Hold
		}
	}
	rebooted := u.Age == initiator.Forever
	if len(left.Writes) > 0 && (u.Age >= hold || len(homes) == 0) {
		d.logGivenUp(record.ID)
		left = initiator.Leftovers{Lost: true}
	}
	if rebooted {
		left = initiator.Leftovers{} // Nobody is left to be told.
	}
	// With no device left there is nothing to resume, so a LUN with no identity is simply found anew.
	if !inKernel && (len(homes) == 0 || record.Fingerprint == "" && len(left.Writes) == 0) {
		if d.lost[record.ID] = left.Lost; !record.ReadOnly {
			d.oweFence(record.ID)
		}
		return nil
	}
	disk, err := d.engine.Adopt(record.Info(), homes, left)
	if err == nil {
		d.open(disk, true)
	}
	return err
}

func (d *Daemon) logGivenUp(id initiator.DiskID) {
	d.log.Error("giving up writes that were unflushed when the last daemon stopped; they are lost if the target lost its cache",
		zap.String("disk", string(id)))
}
