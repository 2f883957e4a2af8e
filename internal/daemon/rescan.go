package daemon

import (
	"context"
	"slices"
	"time"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/export"
)

// settleTimeout is how long a call waits for a device to grow, or a path to go down or come up.
const settleTimeout = 10 * time.Second

// Rescan implements control.Service.
func (d *Daemon) Rescan(ctx context.Context, req control.RescanRequest) (control.StatusResult, error) {
	before, err := d.Status(ctx)
	if err == nil {
		err = (&rescan{model: d.model, reconciler: d.reconciler, subnet: d.subnet}).run(ctx, req.Target)
	}
	if err != nil {
		return control.StatusResult{}, err
	}
	after, err := d.Status(ctx)
	same := len(before.Targets) == len(after.Targets) && slices.EqualFunc(before.Devices, after.Devices, func(a, b control.Device) bool {
		return a.ID == b.ID && a.Path == b.Path && a.SizeBytes == b.SizeBytes && a.ReadOnly == b.ReadOnly && len(a.Paths) == len(b.Paths)
	})
	return control.StatusResult{Modified: !same, Status: after}, err
}

// A rescan is one call of Rescan. It waits for targets and devices outside the gate.
type rescan struct {
	model      *model
	reconciler *reconciler
	subnet     Subnet
	paths      []*path
}

func (r *rescan) run(ctx context.Context, name string) error {
	if err := r.choose(name); err != nil {
		return err
	}
	scans := r.model.engine.Rescan(sessionsOf(r.paths), true)
	if name == "" {
		_ = r.subnet.Rescan(ctx) // A port's failure shows in the status.
	}
	if err := awaitScans(ctx, scans); err != nil {
		return err
	}
	exports, err := r.conclude(ctx)
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), settleTimeout)
	defer cancel()
	for _, e := range exports {
		_ = e.Ready(ctx) // A device in an outage catches up later.
	}
	return err
}

// awaitScans ignores a session's failure, which shows in the status.
func awaitScans(ctx context.Context, scans []<-chan struct{}) error {
	for _, done := range scans {
		select {
		case <-done:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

func (r *rescan) choose(name string) (err error) {
	r.model.inspect(func(v view) {
		if name != "" {
			var s selection
			s, err = v.resolve(name)
			r.paths = s.paths
			return
		}
		for _, t := range v.targets {
			r.paths = append(r.paths, t.paths...)
		}
	})
	return err
}

// conclude exports what is new. It returns the exports of the scanned paths, even with an error.
func (r *rescan) conclude(ctx context.Context) (exports []export.Export, err error) {
	if err := r.model.gate.do(ctx, r.forgetGone); err != nil {
		return nil, err
	}
	err = r.reconciler.awaitSaved(ctx)
	r.model.inspect(func(v view) { exports, _ = v.exportsOf(r.paths) })
	return exports, err
}

// forgetGone forgets remembered disks that have no device and are known to be gone.
func (r *rescan) forgetGone() error {
	inKernel := r.model.orphans()
	var unused []initiator.DiskID
	for id, dev := range r.model.devices {
		// The ID of a LUN with no identity is its address, so a stranger there would get its socket.
		anonymous := dev.kind == config.ExportSocket && r.model.engine.DiskStatus(id).Fingerprint == ""
		if dev.export == nil && !dev.changing && !inKernel[id].exist() && !anonymous {
			unused = append(unused, id)
		}
	}
	r.model.update(func(e *edit) { e.forgetGone(unused) })
	r.model.forgetProvisional()
	return nil
}
