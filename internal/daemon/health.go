package daemon

import (
	"cmp"
	"slices"

	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/export"
	"srpd/internal/text"
)

// showHealth adds what is wrong with a device's export.
func showHealth(out *control.Device, e export.Export) {
	if h := e.Health(); h.Unserved {
		out.State, out.Reason = control.DeviceHolding, text.Clean(h.Warning)
	} else {
		out.Warning = text.Clean(h.Warning)
	}
}

// unserved lists the kernel devices of disks that the daemon does not know.
func (v view) unserved(inKernel map[initiator.DiskID]orphans) []control.UnservedDevice {
	all := []control.UnservedDevice{}
	for id, left := range inKernel {
		if v.remembers(id) {
			continue
		}
		for _, o := range left.devices {
			all = append(all, control.UnservedDevice{ID: text.Clean(string(id)), Path: o.Path})
		}
	}
	slices.SortFunc(all, func(a, b control.UnservedDevice) int {
		return cmp.Or(cmp.Compare(len(a.Path), len(b.Path)), cmp.Compare(a.Path, b.Path))
	})
	return all
}
