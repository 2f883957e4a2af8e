package main

import (
	"reflect"
	"testing"

	"srpd/internal/control"
)

func TestTopRates(t *testing.T) {
	device := func(id string, reads uint64) control.Device {
		return control.Device{
			ID: id, Queued: 3,
			IO:    map[string]control.IO{"read": {Requests: reads, Bytes: 512 * reads, Seconds: float64(reads) / 4}, "flush": {Errors: reads / 10, Retries: reads / 5}},
			Paths: []control.PathLUN{{Path: "p", Requests: reads, Bytes: 512 * reads, BusySeconds: float64(reads) / 8}},
		}
	}
	row := func(id string, iops float64) topDevice {
		return topDevice{
			ID: id, Device: id, Read: topRate{iops, 512 * iops, 0.25}, ErrorsPerSecond: iops / 10, RetriesPerSecond: iops / 5, Queued: 3,
			Paths: []topPath{{Path: "p", IO: topRate{iops, 512 * iops, 0.125}}},
		}
	}
	before := control.Status{Devices: []control.Device{device("steady", 100), device("restarted", 900), device("gone", 5)}}
	after := control.Status{Devices: []control.Device{device("restarted", 20), device("new", 40), device("steady", 300)}}
	want := []topDevice{row("steady", 100), row("new", 20), row("restarted", 10)}
	if got := topDevices(before, after, 2); !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
}
