package daemon

// A target whose address changes keeps its old paths until the new ones have found its disks.

import (
	"context"
	"fmt"
	"slices"

	"srpd/initiator"
	"srpd/internal/control"
)

// The mover drops the old paths once that has happened.
type mover struct {
	worker
	remover *remover
}

func (m *mover) round() error {
	var moving []*target
	m.remover.model.read(func() { moving = m.remover.model.movingTargets() })
	for _, note := range m.remover.dropOutdated(m.life, moving) {
		if m.life.Err() == nil {
			m.remover.log.Warn(note)
		}
	}
	return nil
}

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
	return (!arrived || undecided) && slices.ContainsFunc(v.disksOf(dropped), func(id initiator.DiskID) bool { return v.goesWith(id, setOf(dropped)) })
}

// dropOutdated logs out of the paths that the config has ceased to list, unless their target is still
// moving. It tries once, and says what had to stay.
func (r *remover) dropOutdated(ctx context.Context, targets []*target) (notes []string) {
	names := map[*path]string{}
	all, err := r.remove(ctx, removalRequest{choose: func(v view) (outdated []selection, _ error) {
		for _, t := range targets {
			if v.stillMoving(t) {
				continue
			}
			v.update(func(e *edit) { e.setMoving(t, false) })
			if dropped, _ := v.splitPaths(t); len(dropped) > 0 {
				outdated, names[dropped[0]] = append(outdated, selection{paths: dropped}), t.name
			}
		}
		return outdated, nil
	}})
	for _, one := range all {
		if one.err != nil {
			notes = append(notes, fmt.Sprintf("%s keeps what the config no longer lists, until the next reload or a logout: %v",
				names[one.selected.paths[0]], one.err))
		}
	}
	if err != nil {
		notes = append(notes, err.Error())
	}
	return notes
}

func (m *model) movingTargets() []*target {
	return slices.DeleteFunc(slices.Clone(m.targets), func(t *target) bool { return !t.moving })
}
