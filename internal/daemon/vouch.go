package daemon

// The calls by which an operator vouches for a device.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"go.uber.org/zap"

	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/engine"
	"srpd/internal/export/blockdev"
)

// Acknowledge implements control.Service.
func (d *Daemon) Acknowledge(ctx context.Context, req control.DeviceRequest) (control.DeviceResult, error) {
	if found, err := d.acknowledgeAbsent(ctx, initiator.DiskID(req.Device)); found || err != nil {
		return d.deviceResult(initiator.DiskID(req.Device), "the disk is not logged in"), err
	}
	var note string
	id, err := d.onDevice(ctx, req.Device, func(id initiator.DiskID) error {
		st := d.engine.DiskStatus(id)
		if !st.Lost {
			note = "the device has no loss to acknowledge"
			return nil
		}
		_ = d.engine.Do(engine.AcknowledgeLoss(id))
		d.log.Warn("the operator has acknowledged a loss: "+st.Loss.Reason, zap.String("disk", string(id)))
		if _, err := d.ledger.record(); err != nil {
			note = fmt.Sprintf("a restart may bring the loss back until this is mended: %v", err)
		}
		return nil
	})
	if err != nil {
		return control.DeviceResult{}, err
	}
	return d.deviceResult(id, note), nil
}

func (d *Daemon) acknowledgeAbsent(ctx context.Context, id initiator.DiskID) (found bool, err error) {
	_, leave, err := d.gate.enter(ctx)
	if err != nil {
		return false, err
	}
	defer leave()
	if _, found = d.model.lossPending[id]; found {
		d.model.update(func(e *edit) { e.forgetPendingLoss(id) })
		_, err = d.ledger.record()
	}
	return found, err
}

// Accept implements control.Service.
func (d *Daemon) Accept(ctx context.Context, req control.DeviceRequest) (control.DeviceResult, error) {
	id, err := d.onDevice(ctx, req.Device, func(id initiator.DiskID) error {
		err := d.engine.Accept(id)
		if errors.Is(err, initiator.ErrNothingToAccept) {
			return invalid("%s: %v", req.Device, err)
		}
		return err
	})
	if err != nil {
		return control.DeviceResult{}, err
	}
	pollUntil(ctx, settleTimeout, func() bool {
		return !slices.ContainsFunc(d.engine.DiskStatus(id).Paths, func(lun engine.LUNStatus) bool { return lun.State == initiator.PathChecking })
	})
	if _, err = d.onDevice(ctx, string(id), func(initiator.DiskID) error { return d.reconciler.reconcile() }); err != nil {
		return d.deviceResult(id, err.Error()), nil
	}
	return d.deviceResult(id, ""), nil
}

// onDevice runs f inside the gate, for the one device that a name stands for.
func (p *parts) onDevice(ctx context.Context, name string, f func(initiator.DiskID) error) (initiator.DiskID, error) {
	_, leave, err := p.gate.enter(ctx)
	if err != nil {
		return "", err
	}
	defer leave()
	id, err := p.model.view().resolveDevice(name)
	if err != nil {
		return "", err
	}
	return id, f(id)
}

func (v view) resolveDevice(name string) (initiator.DiskID, error) {
	s, err := v.resolve(name)
	if err != nil || s.disk == "" {
		return "", cmp.Or(err, invalid("%.200q is not one device; give its path or ID, as 'srpd list' shows", name))
	}
	return s.disk, nil
}

func (p *parts) deviceResult(id initiator.DiskID, note string) control.DeviceResult {
	r, mounts := control.DeviceResult{Notes: []string{}}, blockdev.Mounts(blockSysfs)
	if note != "" {
		r.Notes = append(r.Notes, note)
	}
	p.model.inspect(func(v view) { r.Device = v.describeDevice(v.snapshot.Disk(id), mounts) })
	return r
}
