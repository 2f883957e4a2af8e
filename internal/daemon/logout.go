package daemon

import (
	"context"
	"slices"

	"srpd/internal/control"
)

// Logout implements control.Service.
func (d *Daemon) Logout(ctx context.Context, req control.LogoutRequest) (control.LogoutResult, error) {
	var notes []string
	result, err := d.remover.removeOne(ctx, removalRequest{
		mode: modeOf(req.Force),
		choose: func(v view) ([]selection, error) {
			s, err := v.resolve(req.Target)
			if control.HasCode(err, control.CodeNotFound) && v.removed.has(req.Target) {
				return nil, nil
			}
			return []selection{s}, err
		},
		afterwards: func(e *edit, s selection) { notes = e.keepLoggedOut(s.paths) },
	})
	if err != nil {
		return result, err
	}
	d.model.removed.add(slices.Concat(result.Targets, result.Paths, []string{req.Target})...)
	result.Notes = append(result.Notes, notes...)
	return result, nil
}

// keepLoggedOut says of which targets the config will undo that.
func (e *edit) keepLoggedOut(paths []*path) (notes []string) {
	noted := map[*target]bool{}
	for _, p := range paths {
		t := p.target
		e.blockAutoLogin(t.name)
		if t.origin == control.OriginConfig && e.configured(p.spec) && !noted[t] {
			noted[t] = true
			notes = append(notes, t.name+" is in the config, and comes back at the next reload or restart")
		}
	}
	return notes
}
