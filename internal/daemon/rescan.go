package daemon

import (
	"context"
	"slices"
	"time"

	"srpd/initiator"
	"srpd/internal/control"
)

// settleTimeout is how long a call waits for a path to go down or come up.
const settleTimeout = 10 * time.Second

// Rescan implements control.Service.
func (d *Daemon) Rescan(ctx context.Context, req control.RescanRequest) (control.Status, error) {
	var s selection
	var err error
	var scans []chan struct{}
	d.loop.Call(func() {
		if req.Target != "" {
			s, err = d.resolve(req.Target)
		} else {
			for _, t := range d.targets {
				s.paths = append(s.paths, t.paths...)
			}
		}
		for _, p := range s.paths {
			if p.session.Rescan(); p.session.Status().State == initiator.SessionUp {
				done := make(chan struct{})
				p.session.AwaitLogin(func(error) { close(done) })
				scans = append(scans, done)
			}
		}
	})
	if err != nil {
		return control.Status{}, err
	}
	if req.Target == "" {
		_ = d.watcher.Rescan(ctx) // A port's failure shows in the status.
	}
	for _, done := range scans {
		select {
		case <-done: // As does a session's.
		case <-ctx.Done():
			return control.Status{}, ctx.Err()
		}
	}
	if err := d.afterRescan(ctx, s); err != nil {
		return control.Status{}, err
	}
	return d.Status(ctx)
}

// afterRescan forgets remembered disks that have no device and are known to be gone, exports what
// is new, and gives devices the time to grow.
func (d *Daemon) afterRescan(ctx context.Context, s selection) error {
	ctx, unlock, err := d.lock(ctx)
	if err != nil {
		return err
	}
	inKernel := d.host.KernelDevices()
	d.loop.Call(func() {
		for disk, dev := range d.devices {
			st := disk.Status()
			if dev.export == nil && len(inKernel[st.ID]) == 0 && st.UnflushedBytes == 0 && !slices.ContainsFunc(st.Paths, func(p initiator.PathStatus) bool {
				return p.State != initiator.PathMissing && p.State != initiator.PathRefused
			}) {
				d.close(disk)
				for _, lun := range st.Paths {
					lun.Session.Rescan()
				}
			}
		}
	})
	d.logInToDiscovered()
	err = d.reconcile()
	var waits []func(context.Context) error
	d.loop.Call(func() {
		for _, disk := range disksOf(s.paths) {
			if dev := d.devices[disk]; dev != nil && dev.export != nil {
				waits = append(waits, dev.export.Ready)
			}
		}
	})
	unlock()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), settleTimeout)
	defer cancel()
	for _, ready := range waits {
		_ = ready(ctx) // A device in an outage catches up later.
	}
	return err
}

// SetPath implements control.Service.
func (d *Daemon) SetPath(ctx context.Context, req control.PathRequest) (control.Status, error) {
	p, err := d.setPath(ctx, req)
	if err != nil {
		return control.Status{}, err
	}
	for deadline := time.Now().Add(settleTimeout); ctx.Err() == nil && time.Now().Before(deadline); time.Sleep(readyPoll) {
		var st initiator.SessionStatus
		d.loop.Call(func() { st = p.session.Status() })
		carrying := slices.ContainsFunc(st.Paths, func(l initiator.PathStatus) bool { return l.State != initiator.PathDown })
		if req.Enabled && (st.Scanned || st.Failures > 0) || !req.Enabled && !carrying {
			break
		}
	}
	return d.Status(ctx)
}

func (d *Daemon) setPath(ctx context.Context, req control.PathRequest) (p *path, err error) {
	_, unlock, err := d.lock(ctx)
	if err != nil {
		return nil, err
	}
	defer unlock()
	was := false
	d.loop.Call(func() {
		if p, err = d.choosePath(req); err == nil {
			was, p.disabled = p.disabled, !req.Enabled
		}
	})
	if err != nil {
		return nil, err
	}
	err = d.save()
	d.loop.Call(func() {
		if err != nil {
			p.disabled = was
		} else if was != p.disabled {
			p.session.SetEnabled(req.Enabled)
		}
	})
	return p, err
}

func (d *Daemon) choosePath(req control.PathRequest) (*path, error) {
	s, err := d.resolve(req.Path)
	if err != nil {
		return nil, err
	}
	if len(s.paths) != 1 || s.disk != nil {
		return nil, invalid("%s is not one path; 'srpd list' shows their names", req.Path)
	}
	for _, disk := range disksOf(s.paths) {
		if dev := d.devices[disk]; !req.Enabled && !req.Force && dev != nil && dev.export != nil && d.needs(disk, s.paths) {
			return nil, failure(control.CodeBusy, "%s is the last working path of %s; with --force, its I/O waits as in an outage",
				s.paths[0].name, dev.export.Path())
		}
	}
	return s.paths[0], nil
}
