package daemon

// The operator's answer to a loss, and what the calls on one device share.

import (
	"cmp"
	"context"
	"fmt"

	"go.uber.org/zap"

	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/engine"
	"srpd/internal/export/blockdev"
)

// Acknowledge implements control.Service.
func (d *Daemon) Acknowledge(ctx context.Context, req control.DeviceRequest) (control.DeviceResult, error) {
	if id, found, err := d.acknowledgeAbsent(ctx, req.Device); id != "" || err != nil {
		if found {
			err = d.markWriter.await(ctx)
		}
		result := d.model.deviceResult(id, "the disk is not logged in")
		result.Modified = found
		return result, err
	}
	var note string
	var lost bool
	id, err := d.model.onDevice(ctx, req.Device, func(id initiator.DiskID) error {
		st := d.engine.DiskStatus(id)
		if lost = st.Lost; !lost {
			note = "the device has no loss to acknowledge"
			return nil
		}
		_ = d.engine.Do(engine.AcknowledgeLoss(id))
		d.log.Warn("the operator has acknowledged a loss: "+st.Loss.Reason, zap.String("disk", string(id)))
		return nil
	})
	if err != nil {
		return control.DeviceResult{}, err
	}
	if lost {
		if err := d.markWriter.await(ctx); err != nil {
			note = fmt.Sprintf("a restart may bring the loss back until this is fixed: %v", err)
		}
	}
	result := d.model.deviceResult(id, note)
	result.Modified = lost
	return result, nil
}

// acknowledgeAbsent gives no ID unless the name is of a disk that is not logged in.
func (d *Daemon) acknowledgeAbsent(ctx context.Context, name string) (_ initiator.DiskID, found bool, _ error) {
	leave, err := d.gate.enter(ctx)
	if err != nil {
		return "", false, err
	}
	defer leave()
	// Only its ID is printed, and a WWID could be a twin's.
	id := initiator.DiskID(name)
	if _, found = d.model.lossPending[id]; found {
		d.model.update(func(e *edit) { e.forgetPendingLoss(id) })
		d.model.removed.addDisk(diskNames{id: id})
		return id, true, nil
	}
	if d.model.removed.disk(id).id != "" && len(d.model.view().disksNamed(name)) == 0 {
		return id, false, nil
	}
	return "", false, nil
}

func (v view) resolveDevice(name string) (initiator.DiskID, error) {
	s, err := v.resolve(name)
	if err != nil || s.disk == "" {
		return "", cmp.Or(err, invalid("%.200q is not one device; give its path or ID, as 'srpd list' shows", name))
	}
	return s.disk, nil
}

func (m *model) deviceResult(id initiator.DiskID, note string) control.DeviceResult {
	r, mounts := control.DeviceResult{Notes: []string{}}, blockdev.Mounts(blockSysfs)
	if note != "" {
		r.Notes = append(r.Notes, note)
	}
	m.inspect(func(v view) { r.Device = v.describeDevice(v.snapshot.Disk(id), mounts) })
	return r
}
