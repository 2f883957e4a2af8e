package daemon

import (
	"fmt"
	"slices"

	"go.uber.org/zap"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/engine"
	"srpd/internal/state"
)

// A restore brings back the stored targets and disks, and adds the configured ones.
type restore struct {
	*parts
	stored    state.State
	unflushed state.Unflushed
	inKernel  map[initiator.DiskID]orphans
	paths     map[string]*path // By their stored names.
}

func (r *restore) run() error {
	var lostErr error
	if r.unflushed, lostErr = r.store.TakeUnflushed(); lostErr != nil {
		if r.store.HasUnflushed() {
			// A later daemon would replay them over whatever is written now.
			return fmt.Errorf("cannot take the unflushed writes of the last daemon: %w", lostErr)
		}
		r.log.Error("the unflushed writes of the last daemon cannot be read; the next flush of each device will fail", zap.Error(lostErr))
	}
	r.inKernel = r.drivers.orphans()
	// One edit, so that every disk is expected before any session logs in.
	err := r.model.tryUpdate(func(e *edit) {
		for _, id := range r.stored.Unfenced {
			e.fenceWhenOpened(id)
		}
		r.restoreTargets(e)
		e.applyConfig()
		for _, record := range r.stored.Disks {
			left := r.unflushed.Disks[record.ID]
			left.Lost = left.Lost || lostErr != nil
			r.restoreDisk(e, record, left)
			delete(r.inKernel, record.ID)
			delete(r.unflushed.Disks, record.ID)
		}
		for id := range r.unflushed.Disks {
			r.logGivenUp(id)
			if !r.rebooted() {
				e.failFlushWhenOpened(id)
			}
			e.fenceWhenOpened(id)
		}
	})
	for _, unknown := range r.inKernel {
		r.log.Warn(unknown.path() + " is an srpd device that this state folder does not know; if no other daemon serves it, log in to its target to take it over")
	}
	return err
}

// After a reboot no filesystem awaits a flush, so the next one need not fail.
func (r *restore) rebooted() bool { return r.unflushed.Age == initiator.Forever }

func (r *restore) restoreTargets(e *edit) {
	needed := map[string]bool{}
	for _, record := range r.stored.Disks {
		for _, home := range record.Homes {
			needed[home.Path] = needed[home.Path] || r.inKernel[record.ID].exist()
		}
	}
	r.paths = map[string]*path{}
	for _, record := range r.stored.Targets {
		restored := target{name: record.Name, origin: record.Origin, options: e.config.Defaults, export: record.Export, readOnly: record.ReadOnly}
		if record.Policy != nil {
			restored.options.Settings = record.Policy.Settings()
		}
		var t *target
		for _, stored := range record.Paths {
			spec, _, _ := config.ParseTarget(stored.Spec) // Load has checked it.
			if !needed[stored.Name] && !r.stillWanted(record.Origin, spec) {
				continue
			}
			if t == nil {
				t = e.addTarget(restored)
			}
			p := e.connect(t, spec, accepted)
			e.rename(p, stored.Name)
			e.markDisabled(p, stored.Disabled)
			e.applyDisabled(p)
			r.paths[stored.Name] = p
		}
	}
}

func (r *restore) stillWanted(origin control.Origin, spec initiator.Target) bool {
	switch origin {
	case control.OriginConfig:
		return r.model.configured(spec)
	case control.OriginDiscovery:
		_, allowed := r.model.config.Discovery.Rules.Match(spec)
		return allowed && r.model.config.Discovery.AutoLogin
	default:
		return true
	}
}

func (r *restore) restoreDisk(e *edit, record state.Disk, left initiator.Leftovers) {
	inKernel := r.inKernel[record.ID].exist()
	for _, o := range r.inKernel[record.ID].devices { // It may have grown since the state was last saved.
		record.SizeBytes = max(record.SizeBytes, o.SizeBytes)
	}
	var homes []engine.Home
	hold := initiator.DefaultHold
	for _, home := range record.Homes {
		p := r.paths[home.Path]
		if p == nil {
			continue
		}
		o := p.target.effective()
		if inKernel || len(o.LUNs) == 0 || slices.Contains(o.LUNs, home.LUN) {
			homes = append(homes, engine.Home{Session: p.session, LUN: home.LUN})
		}
		if o.Hold > 0 {
			hold = o.Hold
		}
	}
	if len(left.Writes) > 0 && (r.unflushed.Age >= hold || len(homes) == 0) {
		r.logGivenUp(record.ID)
		left = initiator.Leftovers{Lost: true}
	}
	if r.rebooted() {
		left = initiator.Leftovers{}
	}
	// With no device left there is nothing to resume, so a LUN with no identity is simply found anew.
	if !inKernel && (len(homes) == 0 || record.Fingerprint == "" && len(left.Writes) == 0) {
		if left.Lost {
			e.failFlushWhenOpened(record.ID)
		}
		if !record.ReadOnly {
			e.fenceWhenOpened(record.ID)
		}
		return
	}
	e.adopt(record.Info(), homes, left)
}

func (r *restore) logGivenUp(id initiator.DiskID) {
	r.log.Error("giving up writes that were unflushed when the last daemon stopped; they are lost if the target lost its cache",
		zap.String("disk", string(id)))
}
