package daemon

import (
	"errors"
	"fmt"
	"slices"

	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/export"
)

// A removalMode says what stops a removal.
type removalMode uint8

const (
	// A careful removal changes nothing if a device is in use, cannot be flushed, or would be left with
	// only dead paths.
	careful removalMode = iota
	// undoing is for the paths of a failed login, which no device had before.
	undoing
	forced
)

func modeOf(force bool) removalMode {
	if force {
		return forced
	}
	return careful
}

// A removal is what becomes of one selection. It goes whole or not at all.
type removal struct {
	selected selection
	disks    []initiator.DiskID // Those that lose their last path.
	// neighbours says that a device was named, and that its targets have others.
	neighbours bool
	result     control.LogoutResult
	err        error
}

func nothingRemoved() control.LogoutResult {
	return control.LogoutResult{Targets: []string{}, Paths: []string{}, Devices: []string{}, Notes: []string{}}
}

// planRemovals takes what is known to keep each disk. Selections that share a disk take it together, so a
// refusal of one is followed by a new look at the rest.
func (v view) planRemovals(selections []selection, mode removalMode, obstacle func(initiator.DiskID) error) []*removal {
	all := make([]*removal, len(selections))
	for i, s := range selections {
		all[i] = &removal{selected: s, result: nothingRemoved()}
	}
	for refused := true; refused; {
		refused = false
		going := pathSet{}
		for _, r := range all {
			if r.err == nil {
				going.add(r.selected.paths)
			}
		}
		for _, r := range all {
			if r.err == nil {
				r.err = r.chooseDisks(v, going, mode, obstacle)
				refused = refused || r.err != nil
			}
		}
	}
	return all
}

func (r *removal) chooseDisks(v view, going pathSet, mode removalMode, obstacle func(initiator.DiskID) error) error {
	s := r.selected
	ids := v.disksOf(s.paths)
	if s.disk != "" && !slices.Contains(ids, s.disk) {
		ids = append(ids, s.disk)
	}
	r.disks = nil
	r.neighbours = s.disk != "" && slices.ContainsFunc(ids, func(id initiator.DiskID) bool { return id != s.disk && v.remembers(id) })
	for _, id := range ids {
		switch e := v.devices[id].export; {
		case id == s.disk || v.goesWith(id, going):
			if err := obstacle(id); err != nil {
				return r.refusal(err)
			}
			r.disks = append(r.disks, id)
		case mode == careful && e != nil && v.needs(id, going):
			return failure(control.CodeBusy, "%s would be left with no working path; %s", e.Path(), r.advice("use --force to go on"))
		}
	}
	return nil
}

func (r *removal) refusal(obstacle error) error {
	if _, busy := errors.AsType[*export.BusyError](obstacle); busy {
		return failure(control.CodeBusy, "%v; %s", obstacle, r.advice("unmount or close it first, or use --force, which fails its I/O"))
	}
	if errors.Is(obstacle, errCannotFlush) {
		return fmt.Errorf("%w; %s", obstacle, r.advice("try again, or use --force"))
	}
	return failure(control.CodeFailed, "%v; %s", obstacle, r.advice("--force removes it all the same, and fails any I/O"))
}

// advice offers no --force to somebody who has named one device, and would lose others by it.
func (r *removal) advice(usual string) string {
	if r.neighbours {
		return fmt.Sprintf("a logout takes every device of the target, so to remove this one alone, use 'srpd detach %s'", r.selected.disk)
	}
	return usual
}
