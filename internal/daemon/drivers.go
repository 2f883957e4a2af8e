package daemon

import (
	"cmp"
	"maps"
	"slices"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/export"
)

// drivers has one for each kind of export.
type drivers map[config.Export]export.Driver

// orphans are the kernel devices of one disk. Its export has to be of their kind.
type orphans struct {
	kind    config.Export
	devices []export.Orphan
}

func (o orphans) exist() bool { return len(o.devices) > 0 }

// path names them in a message.
func (o orphans) path() string { return o.devices[0].Path }

// unsure says that there may be none.
func (o orphans) unsure() bool { return o.exist() && o.devices[0].Err != nil }

// orphans is for a caller inside the gate. A driver that cannot look leaves only its own kind of disk in doubt.
func (m *model) orphans() map[initiator.DiskID]orphans {
	return m.drivers.find(slices.Collect(maps.Keys(m.devices)), func(id initiator.DiskID, kind config.Export) bool {
		return cmp.Or(m.devices[id].kind, config.ExportDevice) == kind
	})
}

func (all drivers) orphans(known []initiator.DiskID) map[initiator.DiskID]orphans {
	return all.find(known, func(initiator.DiskID, config.Export) bool { return true })
}

func (all drivers) find(known []initiator.DiskID, mayBe func(initiator.DiskID, config.Export) bool) map[initiator.DiskID]orphans {
	found := map[initiator.DiskID]orphans{}
	for kind, driver := range all {
		for id, devices := range driver.Orphans(known) {
			if o := (orphans{kind, devices}); !o.unsure() || mayBe(id, kind) && !found[id].exist() {
				found[id] = o
			}
		}
	}
	return found
}

// exportSettings looks up what the config gives by name.
func exportSettings(cfg *config.Config) (export.Settings, error) {
	group, err := cfg.SocketGroupID()
	if err != nil {
		return export.Settings{}, invalid("%v", err)
	}
	return export.Settings{SocketGroup: group}, nil
}
