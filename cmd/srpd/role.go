package main

import (
	"os"
	"path/filepath"

	"srpd/internal/control"
	"srpd/internal/daemon"
	"srpd/internal/rootfs"
)

// takeRole fits the options to the root instance, or to a daemon that may have one beside it. wrap fits the service.
func takeRole(opts *daemon.Options) (wrap func(control.Service) control.Service, err error) {
	if os.Args[0] != rootfs.InstanceName {
		neighbour, err := rootfs.FindNeighbour()
		opts.Withhold, opts.LoadConfig = neighbour.Withhold, neighbour.Check(opts.LoadConfig)
		return neighbour.Beside, err
	}
	settings, err := rootfs.ReadSettings()
	opts.Root, opts.LoadConfig, opts.Withhold = true, settings.Config, settings.Withhold()
	// Its state folder is out of the ordinary daemon's sight.
	opts.NamesDir, opts.SocketDir = filepath.Join(opts.StateDir, "names"), filepath.Join(opts.StateDir, "exports")
	return func(s control.Service) control.Service { return rootfs.Instance{Service: s} }, err
}
