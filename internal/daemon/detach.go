package daemon

// A detached disk is not exported, though its target may still offer it. The engine then has it open
// and idle, so that its LUN is known for what it is.

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/engine"
	"srpd/internal/export/blockdev"
)

const refindTimeout = 3 * time.Second

// managementModels name LUNs that an array offers for its own tools, and that hold no data.
var managementModels = []string{"Universal Xport"}

func (m *model) isDetached(info initiator.Info) bool {
	attached, chosen := m.attached[info.ID]
	return !m.remembers(info.ID) && (!attached && (chosen || slices.Contains(managementModels, info.Model)) || m.withheld(info) != "")
}

// withheld says why no command can give a disk a device, if none can.
func (m *model) withheld(info initiator.Info) string {
	if m.withhold == nil {
		return ""
	}
	return m.withhold(info.Identity)
}

func (m *model) whyDetached(info initiator.Info) string {
	return cmp.Or(m.withheld(info), "srpd attach "+string(info.ID))
}

// Detach implements control.Service.
func (d *Daemon) Detach(ctx context.Context, req control.DetachRequest) (result control.DetachResult, err error) {
	ctx, cancel := d.gate.untilShut(ctx)
	defer cancel()
	var st engine.DiskStatus
	gone, err := d.remover.removeOne(ctx, removalRequest{
		mode: modeOf(req.Force),
		choose: func(v view) ([]selection, error) {
			id, err := v.resolveDevice(req.Device)
			st = v.snapshot.Disk(id)
			switch {
			case err != nil || v.isDetached(st.Info):
				return nil, err
			case len(v.attached) >= initiator.MaxLUNs:
				return nil, invalid("the daemon has its limit of %d detached disks; 'srpd attach' forgets one that is gone", initiator.MaxLUNs)
			}
			return []selection{{disk: id}}, nil
		},
		afterwards: func(e *edit, s selection) {
			e.choose(s.disk, false)
			result.Modified = true
		},
	})
	result.ID, result.Notes = string(st.ID), gone.Notes
	if err == nil && result.Modified && st.State == initiator.DiskServing {
		// Until the engine has found the LUN again, a status could not say whose it is.
		d.model.awaitDisk(ctx, st.ID, refindTimeout, func(now engine.DiskStatus) bool { return now.State == initiator.DiskServing })
	}
	return result, err
}

// closeRetired lets go of detached disks whose LUNs have gone, so that nothing waits for them. It
// reports whether v may now be out of date.
func (r *reconciler) closeRetired(v view) bool {
	var ids []initiator.DiskID
	for _, st := range v.snapshot.Disks {
		if v.isDetached(st.Info) && st.State != initiator.DiskServing {
			ids = append(ids, st.ID)
		}
	}
	if len(ids) > 0 {
		r.model.update(func(e *edit) { e.forgetGone(ids) })
	}
	return len(ids) > 0
}

// Attach implements control.Service.
func (d *Daemon) Attach(ctx context.Context, req control.NameRequest) (control.AttachResult, error) {
	ids, modified, err := d.chooseAttached(ctx, req.Name)
	if err == nil {
		err = d.saver.await(ctx)
	}
	if err != nil {
		return control.AttachResult{}, err
	}
	result := control.AttachResult{Modified: modified, Devices: []control.Device{}, Notes: []string{}}
	ctx, cancel := context.WithTimeout(ctx, settleTimeout)
	defer cancel()
	for _, id := range ids {
		dev := d.model.awaitDevice(ctx, id, settleTimeout, func(dev device) bool { return dev.export != nil || dev.err != nil })
		if dev.export == nil {
			result.Notes = append(result.Notes, fmt.Sprintf("%s gets its device when a target serves it", id))
		} else if err := dev.export.Ready(ctx); err != nil {
			result.Notes = append(result.Notes, err.Error())
		}
	}
	mounts := blockdev.Mounts(blockSysfs)
	d.model.inspect(func(v view) {
		for _, id := range ids {
			if v.remembers(id) {
				result.Devices = append(result.Devices, v.describeDevice(v.snapshot.Disk(id), mounts))
			}
		}
	})
	return result, nil
}

func (d *Daemon) chooseAttached(ctx context.Context, name string) (ids []initiator.DiskID, modified bool, _ error) {
	leave, err := d.gate.enter(ctx)
	if err != nil {
		return nil, false, err
	}
	defer leave()
	v := d.model.view()
	if at, isLUN := v.resolveLUN(name); isLUN {
		ids = make([]initiator.DiskID, 1)
		ids[0], modified, err = d.model.separate(at)
		v = d.model.view()
	} else {
		ids, err = v.detachedNamed(name)
	}
	if err != nil {
		return nil, false, err
	}
	for _, id := range ids {
		if reason := v.withheld(v.snapshot.Disk(id).Info); reason != "" {
			return nil, false, failure(control.CodeBusy, "%s gets no device: %s", id, reason)
		}
	}
	d.model.update(func(e *edit) {
		for _, id := range ids {
			info := v.snapshot.Disk(id).Info
			if !e.isDetached(info) {
				continue
			}
			modified = true
			e.forgetChoice(id)
			if e.isDetached(info) { // As a management LUN is by default.
				e.choose(id, true)
			}
		}
	})
	d.reconciler.poke()
	return ids, modified, nil
}

// detachedNamed takes any name of a disk, or a target for all that were detached from it. A device that
// is there stands for itself, so that the call can be repeated.
func (v view) detachedNamed(name string) ([]initiator.DiskID, error) {
	if ids := v.disksNamed(name); len(ids) > 1 {
		return ids, nil
	}
	s, err := v.resolve(name)
	if err != nil || s.disk != "" {
		return []initiator.DiskID{s.disk}, err
	}
	return slices.DeleteFunc(v.disksOf(s.paths), func(id initiator.DiskID) bool {
		attached, chosen := v.attached[id]
		return attached || !chosen
	}), nil
}
