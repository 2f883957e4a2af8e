package daemon

import (
	"context"
	"slices"

	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/engine"
)

// SetPath implements control.Service.
func (d *Daemon) SetPath(ctx context.Context, req control.PathRequest) (control.StatusResult, error) {
	session, modified, err := d.setPath(ctx, req)
	if err != nil {
		return control.StatusResult{}, err
	}
	d.model.await(ctx, engine.Subject{Session: session}, settleTimeout, func() bool {
		st := d.engine.SessionStatus(session)
		if req.Enabled {
			return st.Scanned || st.Failures > 0
		}
		return !slices.ContainsFunc(st.Paths, func(lun engine.LUNStatus) bool { return lun.State != initiator.PathDown })
	})
	status, err := d.Status(ctx)
	return control.StatusResult{Modified: modified, Status: status}, err
}

// setPath brings a path up at once, since I/O may be waiting for it. It takes one down only once that is stored.
func (d *Daemon) setPath(ctx context.Context, req control.PathRequest) (_ engine.SessionID, modified bool, _ error) {
	if !req.Enabled {
		if err := d.disabling.lockUnless(ctx); err != nil {
			return 0, false, err
		}
		defer d.disabling.Unlock()
	}
	var p *path
	var reenter func(func())
	err := d.gate.do(ctx, func() (err error) {
		if p, err = d.model.view().choosePath(req); err != nil {
			return err
		}
		modified = p.disabled == req.Enabled
		d.model.update(func(e *edit) {
			e.markDisabled(p, !req.Enabled)
			if modified && req.Enabled {
				e.applyDisabled(p)
			}
		})
		if modified && !req.Enabled {
			reenter = d.gate.reserve()
		}
		return nil
	})
	if err != nil {
		return 0, false, err
	}
	err = d.saver.await(ctx)
	if req.Enabled {
		return p.session, modified, nil // The status shows a failure until a later save works.
	}
	if modified {
		reenter(func() {
			d.model.update(func(e *edit) {
				if err != nil {
					e.markDisabled(p, false)
				} else {
					e.applyDisabled(p)
				}
			})
		})
	}
	return p.session, modified, err
}

func (v view) choosePath(req control.PathRequest) (*path, error) {
	s, err := v.resolve(req.Path)
	if err != nil {
		return nil, err
	}
	if len(s.paths) != 1 || s.disk != "" {
		return nil, invalid("%s is not one path; 'srpd list' shows their names", req.Path)
	}
	for _, id := range v.disksOf(s.paths) {
		if e := v.devices[id].export; !req.Enabled && !req.Force && e != nil && v.needs(id, setOf(s.paths)) {
			return nil, failure(control.CodeBusy, "%s is the last working path of %s; with --force, its I/O waits as in an outage",
				s.paths[0].name, e.Path())
		}
	}
	return s.paths[0], nil
}
