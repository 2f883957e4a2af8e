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
	d.model.await(ctx, settleTimeout, func() bool {
		st := d.engine.SessionStatus(session)
		if req.Enabled {
			return st.Scanned || st.Failures > 0
		}
		return !slices.ContainsFunc(st.Paths, func(lun engine.LUNStatus) bool { return lun.State != initiator.PathDown })
	})
	status, err := d.Status(ctx)
	return control.StatusResult{Modified: modified, Status: status}, err
}

func (d *Daemon) setPath(ctx context.Context, req control.PathRequest) (_ engine.SessionID, modified bool, _ error) {
	leave, err := d.gate.enter(ctx)
	if err != nil {
		return 0, false, err
	}
	defer leave()
	p, err := d.model.view().choosePath(req)
	if err != nil {
		return 0, false, err
	}
	was := p.disabled
	d.model.update(func(e *edit) { e.markDisabled(p, !req.Enabled) })
	if err = d.saver.save(); err != nil && req.Enabled {
		err = nil // I/O may be waiting for the path. The status shows the failure until a later save works.
		d.reconciler.poke()
	}
	d.model.update(func(e *edit) {
		if err != nil {
			e.markDisabled(p, was)
		} else if was != p.disabled {
			e.applyDisabled(p)
		}
	})
	return p.session, was != p.disabled, err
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
