package main

import (
	"errors"
	"fmt"
	"os"

	"srpd/config"
	"srpd/initiator"
	"srpd/transport"
)

const nbdName, ublkName = "srpd", "srpd with ublk"

// srpdContenders starts a daemon for each kind of device that is wanted, since one daemon would take
// two logins for paths of one disk. Each takes an initiator_ext after the target's, or it would evict the last.
func srpdContenders(o options, target initiator.Target) (all []contender, first *srpd, stop func(), err error) {
	var stops []func()
	stop = func() {
		for _, f := range stops {
			f()
		}
	}
	for i, kind := range []struct {
		name   string
		export config.Export
	}{{nbdName, config.ExportDevice}, {ublkName, config.ExportUblk}} {
		if !o.who.MatchString(kind.name) {
			continue
		}
		if kind.export == config.ExportUblk {
			if _, err := output("modprobe", "ublk_drv"); err != nil {
				fmt.Fprintf(os.Stderr, "bench: leaving out %q: %v\n", kind.name, err)
				continue
			}
		}
		d, err := startSrpd(o.dir)
		if err != nil {
			return nil, nil, stop, err
		}
		own := target
		own.InitiatorExt += transport.GUID(3 * i)
		spec := config.FormatTarget(own)
		stops = append(stops, func() { _, _ = d.run("logout", "--force", spec); d.stop() })
		devices, err := d.run("login", "-q", "--export", string(kind.export), fmt.Sprint("--read-only=", !o.write), spec)
		if err == nil && len(devices) == 0 {
			err = errors.New("the target has no LUN")
		}
		if err != nil {
			return nil, nil, stop, err
		}
		if all = append(all, throughFio(kind.name, devices[0], &d.server)); first == nil {
			first = &d
		}
	}
	return all, first, stop, nil
}
