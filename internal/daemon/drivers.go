package daemon

import (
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

// orphans is for a caller inside the gate.
func (p *parts) orphans() map[initiator.DiskID]orphans {
	return p.drivers.orphans(slices.Collect(maps.Keys(p.model.devices)))
}

func (all drivers) orphans(known []initiator.DiskID) map[initiator.DiskID]orphans {
	found := map[initiator.DiskID]orphans{}
	for kind, driver := range all {
		for id, devices := range driver.Orphans(known) {
			found[id] = orphans{kind, devices}
		}
	}
	return found
}

func (all drivers) uncertain(kind config.Export) bool {
	driver, ok := all[kind].(export.Uncertain)
	return ok && driver.Uncertain()
}

// exportSettings looks up what the config gives by name.
func exportSettings(cfg *config.Config) (export.Settings, error) {
	group, err := cfg.SocketGroupID()
	if err != nil {
		return export.Settings{}, invalid("%v", err)
	}
	return export.Settings{SocketGroup: group}, nil
}
