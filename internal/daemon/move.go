package daemon

// A target whose address changes keeps its old paths until the new ones have found its disks.

import (
	"context"
	"slices"

	"go.uber.org/zap"

	"srpd/initiator"
	"srpd/internal/control"
)

// splitPaths tells the paths that the config has ceased to list from the others.
func (m *model) splitPaths(t *target) (dropped, staying []*path) {
	for _, p := range t.paths {
		if t.origin == control.OriginConfig && !m.configured(p.spec) {
			dropped = append(dropped, p)
		} else {
			staying = append(staying, p)
		}
	}
	return dropped, staying
}

// stillMoving reports whether a disk would go with the old paths that the new ones may yet find.
func (v view) stillMoving(t *target) bool {
	if !t.moving {
		return false
	}
	dropped, staying := v.splitPaths(t)
	arrived, undecided := false, false
	for _, p := range staying {
		st := v.snapshot.Session(p.session)
		arrived = arrived || st.Up && st.Scanned
		undecided = undecided || !p.disabled && !st.Scanned && st.Failures == 0
	}
	return (!arrived || undecided) && slices.ContainsFunc(v.disksOf(dropped), func(id initiator.DiskID) bool { return v.goesWith(id, dropped) })
}

// dropOutdated logs out of the paths that the config has ceased to list.
func (p *parts) dropOutdated(ctx context.Context, t *target) (control.LogoutResult, error) {
	p.model.update(func(e *edit) { e.setMoving(t, false) })
	dropped, _ := p.model.splitPaths(t)
	return p.remove(ctx, selection{paths: dropped}, careful)
}

func (r *reconciler) finishMoves(ctx context.Context) {
	for _, t := range r.model.targets {
		if !t.moving || r.model.view().stillMoving(t) {
			continue
		}
		if _, err := r.dropOutdated(ctx, t); err != nil {
			r.log.Warn(t.name+" keeps what the config no longer lists, until the next reload or a logout", zap.Error(err))
		}
	}
}
