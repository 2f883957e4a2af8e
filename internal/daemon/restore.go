package daemon

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/engine"
	"srpd/internal/state"
)

// A restore brings back the stored targets and disks, and adds the configured ones.
type restore struct {
	model   *model
	store   *state.Dir
	records state.Records
	log     *zap.Logger

	stored     state.State
	unflushed  state.Unflushed
	otherBoot  bool // The marks are of one.
	unreadable bool // The unflushed file was.
	marks      map[initiator.DiskID]state.Mark
	inKernel   map[initiator.DiskID]orphans
	paths      map[string]*path // By their stored names.
}

func (r *restore) load() (err error) {
	if r.marks, r.otherBoot, err = r.store.LoadMarks(); err != nil {
		return err
	}
	if r.unflushed, err = r.store.TakeUnflushed(); err != nil {
		if r.store.HasUnflushed() {
			// A later daemon would replay them over whatever is written now.
			return fmt.Errorf("cannot take the unflushed writes of the last daemon: %w", err)
		}
		r.log.Error("the unflushed writes of the last daemon cannot be read", zap.Error(err))
		r.unreadable = true
	}
	return nil
}

// prepareRecords gives none if the folder is unfit.
func (r *restore) prepareRecords(folder state.Records) state.Records {
	if err := folder.Prepare(r.rebooted()); err != nil {
		r.log.Warn("nothing can be left for the next daemon, so every write waits for a flush, and a kill is followed by a fence", zap.Error(err))
		return ""
	}
	r.records = folder
	return folder
}

func (r *restore) run() error {
	var known []initiator.DiskID
	for _, record := range r.stored.Disks {
		known = append(known, record.ID)
	}
	r.inKernel = r.model.drivers.orphans(known)
	// One edit, so that every disk is expected before any session logs in.
	err := r.model.tryUpdate(func(e *edit) {
		for _, id := range r.stored.Unfenced {
			e.fenceWhenOpened(id)
		}
		for id, attached := range r.stored.Attached {
			e.choose(id, attached)
		}
		r.restoreTargets(e)
		e.applyConfig()
		for _, record := range r.stored.Disks {
			r.restoreDisk(e, record)
			delete(r.inKernel, record.ID)
			delete(r.unflushed.Disks, record.ID)
			delete(r.marks, record.ID)
		}
		r.restoreUnknown(e)
	})
	if err != nil {
		return err
	}
	for _, unknown := range r.inKernel {
		r.log.Warn(unknown.path() + " is an srpd device that this state folder does not know; if no other daemon serves it, log in to its target to take it over")
	}
	return nil
}

// After a reboot no filesystem awaits a flush of what was merely unflushed.
func (r *restore) rebooted() bool { return r.unflushed.Age == initiator.Forever || r.otherBoot }

// remainsOf puts together what the mark and the unflushed file say of a disk.
func (r *restore) remainsOf(id initiator.DiskID) engine.Remains {
	left, handedOver := r.unflushed.Disks[id]
	mark, marked := r.marks[id]
	remains := engine.Remains{Leftovers: left.Leftovers, Lost: left.Lost || mark.Standing == state.Lost}
	if remains.Lost {
		remains.LossReason = cmp.Or(mark.Reason, "an earlier daemon knew of a loss, or could not save unflushed writes")
	}
	if !handedOver {
		remains.Kept = mark.Standing == state.AtRisk || r.unreadable && !marked
	}
	for i := range remains.Writes {
		remains.Writes[i].Age += r.unflushed.Age
	}
	if r.rebooted() {
		if remains.Kept || len(remains.Writes) > 0 {
			r.log.Error("writes that were unflushed before the host restarted are lost if the target lost its cache", zap.String("disk", string(id)))
		}
		remains.Leftovers = initiator.Leftovers{Fenced: left.Fenced, Tracked: true}
	}
	return remains
}

// restoreUnknown is for disks that the state file lacks, as when it has been moved aside.
func (r *restore) restoreUnknown(e *edit) {
	for id := range r.unflushed.Disks {
		if _, marked := r.marks[id]; !marked {
			r.marks[id] = state.Mark{}
		}
	}
	for id := range r.marks {
		left := r.remainsOf(id)
		if !left.Lost && (left.Kept || len(left.Writes) > 0) {
			r.records.Remove(id)
			left.Lost, left.LossReason = true, "its unflushed writes were given up, since the state file did not know it"
		}
		if left.Lost {
			r.log.Error("a disk that is not logged in may have lost writes: "+left.LossReason, zap.String("disk", string(id)))
			e.loseWhenOpened(id, left.LossReason)
		}
		if _, handedOver := r.unflushed.Disks[id]; handedOver && !left.Fenced {
			e.fenceWhenOpened(id)
		}
	}
}

func (r *restore) restoreTargets(e *edit) {
	needed := map[string]bool{} // It has an entry for each path with a disk.
	for _, record := range r.stored.Disks {
		for _, location := range record.Locations {
			needed[location.Path] = needed[location.Path] || r.inKernel[record.ID].exist()
		}
	}
	r.paths = map[string]*path{}
	for _, record := range r.stored.Targets {
		restored := target{
			name: record.Name, origin: record.Origin, options: e.config.Defaults,
			export: record.Export, readOnly: record.ReadOnly, sharing: record.Sharing,
		}
		if record.Policy != nil {
			restored.options.Settings = record.Policy.Settings()
		}
		// If it has new addresses, the old ones stay until those have proven to lead to the same disks.
		mayMove := record.Origin == control.OriginConfig && !r.rebooted() &&
			slices.ContainsFunc(e.config.Targets, func(c config.Target) bool { return c.Name == record.Name })
		var t *target
		for _, stored := range record.Paths {
			spec, _, _ := config.ParseTarget(stored.Spec) // Load has checked it.
			spec.ZeroIDOnIWARP = !stored.OwnID
			if keep, hasDisks := needed[stored.Name]; !keep && (!mayMove || !hasDisks) && !r.stillWanted(record.Origin, spec) {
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
		_, allowed := r.model.index.rules.Match(spec)
		return allowed && r.model.config.Discovery.AutoLogin
	default:
		return true
	}
}

func (r *restore) restoreDisk(e *edit, record state.Disk) {
	id, left := record.ID, r.remainsOf(record.ID)
	inKernel := r.inKernel[id].exist()
	for _, o := range r.inKernel[id].devices { // It may have grown since the state was last saved.
		record.SizeBytes = max(record.SizeBytes, o.SizeBytes)
	}
	var locations []engine.Location
	dev := device{wasInKernel: inKernel, attachment: attachment{kind: record.Export}}
	for _, location := range record.Locations {
		p := r.paths[location.Path]
		if p == nil {
			continue
		}
		o := p.target.effective()
		if inKernel || len(o.LUNs) == 0 || slices.Contains(o.LUNs, location.LUN) {
			if !location.Unproven {
				locations = append(locations, engine.Location{Session: p.session, LUN: location.LUN})
			}
			dev.kind = cmp.Or(dev.kind, o.Export)
		}
	}
	// A socket's clients outlive a daemon too, and come back to the same name.
	onSocket := dev.kind == config.ExportSocket && !r.rebooted()
	// With no user left there is nothing to resume, so a LUN with no identity is simply found anew.
	unflushed := left.Kept || len(left.Writes) > 0
	findAnew := record.Fingerprint == "" && !onSocket && !unflushed
	if inKernel || !findAnew && (len(locations) > 0 || left.Lost || unflushed) {
		if onSocket && !r.unflushed.Unused[id] {
			dev.clientsDueBy = time.Now().Add(clientGrace)
		}
		e.adopt(record.Info(), record.Names(), locations, left, dev)
		return
	}
	if left.Lost {
		e.loseWhenOpened(id, left.LossReason)
	}
	if !left.Fenced && !record.ReadOnly && !r.records.Has(id) {
		e.fenceWhenOpened(id)
	}
}
