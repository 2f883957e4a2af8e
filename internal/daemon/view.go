package daemon

import (
	"slices"
	"strings"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/engine"
	"srpd/internal/export"
)

// A view is the model beside a snapshot of the engine. The engine may since have found disks, but
// only the daemon closes one.
type view struct {
	*model
	snapshot engine.Snapshot
}

// view is for a caller inside the gate.
func (m *model) view() view { return view{m, m.engine.Snapshot()} }

// latest is a cheaper view for the workers, whose counters and ages may be old. The caller is inside
// the gate, or in read.
func (m *model) latest() view { return view{m, m.engine.Latest()} }

// inspect is for a caller outside the gate.
func (m *model) inspect(f func(view)) { m.read(func() { f(m.view()) }) }

// disksOf lists the disks that paths serve, in LUN order.
func (v view) disksOf(paths []*path) []initiator.DiskID { return v.snapshot.DisksOf(sessionsOf(paths)) }

// exportsOf also says why the first of those disks that has no export lacks it.
func (v view) exportsOf(paths []*path) (exports []export.Export, err error) {
	for _, id := range v.disksOf(paths) {
		if dev := v.devices[id]; dev.export != nil {
			exports = append(exports, dev.export)
		} else if err == nil {
			err = dev.err
		}
	}
	return exports, err
}

// pathsOf lists the paths that serve a disk.
func (v view) pathsOf(id initiator.DiskID) (paths []*path) {
	for _, lun := range v.snapshot.Disk(id).Paths {
		if p := v.bySession[lun.Session]; p != nil {
			paths = append(paths, p)
		}
	}
	return paths
}

// goesWith reports whether paths include all of a disk's that are not leaving.
func (v view) goesWith(id initiator.DiskID, paths pathSet) bool {
	return !slices.ContainsFunc(v.pathsOf(id), func(p *path) bool { return !paths[p] && !p.isLeaving() })
}

// needs reports whether paths include all of a disk's working ones.
func (v view) needs(id initiator.DiskID, paths pathSet) (needed bool) {
	for _, lun := range v.snapshot.Disk(id).Paths {
		if p := v.bySession[lun.Session]; p != nil && !p.disabled && !p.isLeaving() && lun.State == initiator.PathUp {
			if !paths[p] {
				return false
			}
			needed = true
		}
	}
	return needed
}

// A selection is what a name stands for.
type selection struct {
	paths []*path
	disk  initiator.DiskID // If a device was named.
}

// resolve takes a target's name, a path's name or add_target string, or any name of a disk.
// A device stands for every path of every target that serves it.
func (v view) resolve(name string) (selection, error) {
	if strings.Contains(name, "=") && !strings.HasPrefix(name, export.URIScheme) {
		spec, _, err := config.ParseTarget(name)
		if err != nil {
			return selection{}, invalid("%v", err)
		}
		if p := v.pathTo(spec); p != nil {
			return selection{paths: []*path{p}}, nil
		}
		return selection{}, notFound("srpd is not logged in to %s; see 'srpd list'", config.FormatTarget(spec))
	}
	if t := v.targetNamed(name); t != nil {
		for id, dev := range v.devices {
			if dev.alias == name {
				return selection{}, invalid("%s is both a target and the alias of %s; name a path of the one, or the ID of the other", name, id)
			}
		}
		return selection{paths: t.paths}, nil
	}
	if p := v.findPath(func(p *path) bool { return p.name == name }); p != nil {
		return selection{paths: []*path{p}}, nil
	}
	return v.selectDisk(name)
}
