package doctor

import (
	"context"
	"strings"
	"testing"

	"srpd/internal/control"
)

func TestHealth(t *testing.T) {
	device := func(d control.Device) control.Status { return control.Status{Devices: []control.Device{d}} }
	path := func(state string, luns ...control.PathLUN) control.Status {
		return control.Status{Targets: []control.Target{{Paths: []control.Path{{Name: "a/1", State: state, LUNs: luns}}}}}
	}
	for want, h := range map[string]Health{
		"OK - devices: 1":                                    HealthOf(device(control.Device{State: control.DeviceDegraded}), nil, 1),
		"OK - devices: 0, paths up: 0 of 1":                  HealthOf(path("disabled"), nil, 0),
		"WARNING - path a/1 is connecting":                   HealthOf(path("connecting"), nil, 0),
		"WARNING - d (db) has lost 1":                        HealthOf(device(control.Device{ID: "d", Alias: "db", State: control.DeviceDegraded, PathsLost: 1}), nil, 1),
		"WARNING - d: a?b?c |":                               HealthOf(device(control.Device{ID: "d", State: control.DeviceUp, Warning: "a|b\nc"}), nil, 1),
		"WARNING - d has left a command unanswered for 15 s": HealthOf(device(control.Device{ID: "d", State: control.DeviceUp, OldestSeconds: 15}), nil, 1),
		"WARNING - LUN 3 on a/1 is unconfirmed":              HealthOf(path("up", control.PathLUN{LUN: 3, State: "unconfirmed"}), nil, 0),
		"CRITICAL - d is preempted":                          HealthOf(device(control.Device{ID: "d", State: control.DevicePreempted}), nil, 1),
		"CRITICAL - d may have lost":                         HealthOf(device(control.Device{ID: "d", State: control.DeviceUp, Lost: true}), nil, 1),
		"CRITICAL - gone may have lost writes; the state":    HealthOf(control.Status{StateError: "full", AbsentLosses: []control.AbsentLoss{{ID: "gone"}}}, nil, 0),
		"CRITICAL - context deadline":                        HealthOf(control.Status{}, context.DeadlineExceeded, 0),
		"UNKNOWN - only root":                                HealthOf(control.Status{}, control.ErrNoPrivilege, 0),
	} {
		if !strings.HasPrefix(h.String(), "SRPD "+want) {
			t.Errorf("got %v, want %s", h, want)
		}
	}
}
