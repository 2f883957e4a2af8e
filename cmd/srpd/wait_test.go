package main

import (
	"fmt"
	"strings"
	"testing"

	"srpd/internal/control"
)

func TestWhatAWaitForATargetLacks(t *testing.T) {
	served := control.PathLUN{Device: "d", State: "up"}
	for want, luns := range map[string][]control.PathLUN{
		"<nil>":                            {served, {LUN: 1, State: "unconfirmed"}, {LUN: 2, State: control.LUNDetached}},
		"a offers no LUN that can be used": {{State: "unconfirmed"}},
		"a has no working device for LUN 1: not-ready": {served, {LUN: 1, State: "not-ready"}},
		"a has no working device for LUN 2: up":        {served, {LUN: 2, Device: "not yet exported", State: "up"}},
	} {
		target := control.Target{Name: "a", Paths: []control.Path{{State: "up", Scanned: true, LUNs: luns}, {State: "connecting"}}}
		err := missing([]control.Target{target}, []control.Device{{ID: "d", Path: "/dev/nbd1000", State: control.DeviceDegraded}})
		if !strings.HasSuffix(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}
