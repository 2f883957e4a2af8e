//go:build lab

package lab

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"srpd/config"
	"srpd/internal/export/ublkdev"
)

// A pass is the tests on one kernel, with one kind of device.
type pass struct {
	kernel string
	export config.Export
}

func (p pass) String() string { return fmt.Sprintf("Linux %s with export = %q", p.kernel, p.export) }

func passesOf(kernels, exports []string) (all []pass) {
	for _, kernel := range kernels {
		for _, export := range exports {
			if p := (pass{kernel, config.Export(export)}); p.export != config.ExportUblk || kernel != "6.1" { // It has no ublk.
				all = append(all, p)
			}
		}
	}
	return all
}

// unfit matches the tests that are about the other kind of device or about none, and those that the kernel cannot run.
func (p pass) unfit() (pattern string) {
	if p.kernel != "6.12" { // The subnet's module is built for no other, and a diskless node boots no other.
		pattern = "^Test(Subnet|Root|SoakRoot)|"
	}
	if p.export == config.ExportUblk {
		return pattern + "^Test(NBD|Socket|DaemonRestartsUnderQemu|FirstLoginPage|KernelSession|WatchingEthernet|" +
			"(Soak|Subnet)?Root|SoakPacemaker|RefusedLogins|HostNotReady|DownPaths|ReloadMoves|Subnet(List|Partition|Adapter|Login|Failed|Manager|Port|Lost))"
	}
	return pattern + "^TestUblk"
}

// repeated matches what a later pass runs every day: data, kills and growth, where kernels and devices differ most.
// The soak repeats everything.
func (p pass) repeated() string {
	ublk := p.export == config.ExportUblk
	switch {
	case p.kernel == "latest" && ublk:
		return "^Test(Bytes|Discard|EveryProcess|UblkGeometry|UblkPartitions)"
	case p.kernel == "latest":
		return "^Test(Bytes|Discard|LUNChanges|QueueSettings|NBDEveryProcess)"
	case ublk:
		return "^Test(Bytes|Discard|Flush|ForcedLogout|KillsUnder|SubnetFaults|Ublk|ContainerThat|EveryProcess)"
	}
	return "^Test(Bytes|Flush|HoldTime|NBDTakeover)"
}

// guestsOf shares out the tests that run and skip select, and gives for each guest what it must skip.
// Those on the InfiniBand subnet get one of their own: ib_core and ib_srpt are loaded differently there.
func guestsOf(tests []string, run string, skip []string) (skips [][]string, err error) {
	top, _, _ := strings.Cut(run, "/")
	wanted, runErr := regexp.Compile(top)
	unwanted, skipErr := regexp.Compile(strings.Join(skip, "|"))
	if err := errors.Join(runErr, skipErr); err != nil {
		return nil, err
	}
	var onRoCE, onSubnet []string
	for _, name := range tests {
		switch {
		case !wanted.MatchString(name) || unwanted.MatchString(name):
		case strings.HasPrefix(name, "TestSubnet"):
			onSubnet = append(onSubnet, name)
		default:
			onRoCE = append(onRoCE, name)
		}
	}
	if len(onRoCE) > 0 {
		skips = append(skips, slices.Concat(skip, []string{"^TestSubnet"}))
	}
	if len(onSubnet) > 0 {
		skips = append(skips, slices.Concat(skip, []string{"^(" + strings.Join(onRoCE, "|") + ")$"}))
	}
	return skips, nil
}

// overUblk reports whether this guest's pass is of ublk devices.
func overUblk() bool { return config.Export(*exports) == config.ExportUblk }

// kernelDevices names srpd's kernel devices, of either kind.
func kernelDevices() (names []string) {
	entries, _ := os.ReadDir("/sys/block")
	for _, e := range entries {
		names = append(names, e.Name())
	}
	return slices.DeleteFunc(names, func(name string) bool {
		if strings.HasPrefix(name, "ublkb") {
			_, err := ublkdev.Owner(name, "")
			return err != nil
		}
		backend, _ := os.ReadFile(filepath.Join("/sys/block", name, "backend"))
		return !strings.HasPrefix(string(backend), "srpd1-")
	})
}
