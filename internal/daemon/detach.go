package daemon

// A detached disk is not exported, though its target may still offer it. The engine then has it open
// and idle, so that its LUN is known for what it is.

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/engine"
	"srpd/internal/export/blockdev"
)

// managementModels name LUNs that an array offers for its own tools, and that hold no data.
var managementModels = []string{"Universal Xport"}

func (m *model) isDetached(info initiator.Info) bool {
	attached, chosen := m.attached[info.ID]
	return !m.remembers(info.ID) && !attached && (chosen || slices.Contains(managementModels, info.Model))
}

// Detach implements control.Service.
func (d *Daemon) Detach(ctx context.Context, req control.DetachRequest) (result control.DetachResult, err error) {
	ctx, cancel := d.gate.untilShut(ctx)
	defer cancel()
	_, err = d.onDevice(ctx, req.Device, func(id initiator.DiskID) error {
		if len(d.model.attached) >= initiator.MaxLUNs {
			return invalid("the daemon has its limit of %d detached disks; 'srpd attach' forgets one that is gone", initiator.MaxLUNs)
		}
		d.model.update(func(e *edit) { e.choose(id, false) })
		gone, err := d.remove(ctx, selection{disk: id}, mannerOf(req.Force))
		if d.model.remembers(id) {
			d.model.update(func(e *edit) { e.forgetChoice(id) })
		}
		result = control.DetachResult{ID: string(id), Notes: gone.Notes}
		return err
	})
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
	if err := d.findDetached(ctx); err != nil {
		return control.AttachResult{}, err
	}
	ids, err := d.chooseAttached(ctx, req.Name)
	if err != nil {
		return control.AttachResult{}, err
	}
	result := control.AttachResult{Devices: []control.Device{}, Notes: []string{}}
	ctx, cancel := context.WithTimeout(ctx, settleTimeout)
	defer cancel()
	for _, id := range ids {
		var dev device
		pollUntil(ctx, settleTimeout, func() bool {
			d.model.read(func() { dev = d.model.devices[id] })
			return dev.export != nil || dev.err != nil
		})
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

// findDetached scans if a detached disk is not open, as one is not from its detach until the next
// scan. Only an open disk can be named by its target or its LUN's alias.
func (d *Daemon) findDetached(ctx context.Context) error {
	var sessions []engine.SessionID
	d.model.inspect(func(v view) {
		for id := range v.attached {
			if v.snapshot.Disk(id).State == initiator.DiskClosed {
				sessions = slices.Collect(maps.Keys(v.bySession))
				return
			}
		}
	})
	limited, cancel := context.WithTimeout(ctx, settleTimeout)
	defer cancel()
	_ = awaitScans(limited, d.engine.Rescan(sessions)) // A slow target may not be the one that is meant.
	return ctx.Err()
}

func (d *Daemon) chooseAttached(ctx context.Context, name string) ([]initiator.DiskID, error) {
	_, leave, err := d.gate.enter(ctx)
	if err != nil {
		return nil, err
	}
	defer leave()
	v := d.model.view()
	ids, err := v.detachedNamed(name)
	if err != nil {
		return nil, err
	}
	d.model.update(func(e *edit) {
		for _, id := range ids {
			if e.forgetChoice(id); e.isDetached(v.snapshot.Disk(id).Info) {
				e.choose(id, true)
			}
		}
	})
	d.reconciler.poke()
	return ids, d.save()
}

// detachedNamed takes an ID, a WWID or an alias, or a target for all that were detached from it. A
// device that is there stands for itself, so that the call can be repeated.
func (v view) detachedNamed(name string) (ids []initiator.DiskID, _ error) {
	aliases := v.aliases()
	known := maps.Clone(v.attached)
	for _, st := range v.snapshot.Disks {
		if v.isDetached(st.Info) {
			known[st.ID] = false
		}
	}
	for _, id := range slices.Sorted(maps.Keys(known)) {
		wwid, _, _ := strings.Cut(string(id), "-")
		if name == string(id) || name == wwid || name != "" && (name == aliases[id] || name == v.config.LUNs[config.LUNName{WWID: wwid}].Alias) {
			ids = append(ids, id)
		}
	}
	if len(ids) > 0 {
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
