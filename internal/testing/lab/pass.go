//go:build lab

package lab

import (
	"fmt"
	"os"
	"path/filepath"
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
	if p.kernel != "6.12" { // The subnet's module is built for no other.
		pattern = "^TestSubnet|"
	}
	if p.export == config.ExportUblk {
		return pattern + "^Test(NBD|Socket|DaemonRestartsUnderQemu|FirstLoginPage|KernelSession|WatchingEthernet|" +
			"RefusedLogins|HostNotReady|DownPaths|ReloadMoves|Subnet(List|Partition|Adapter|Login|Failed|Manager|Port))"
	}
	return pattern + "^TestUblk"
}

// repeated matches what a later pass runs every day: data, takeover and growth, where kernels and devices differ most.
func (p pass) repeated() string {
	if p.kernel == "latest" {
		return "^Test(Bytes|Discard|KillsUnder|LUNChanges|UblkGeometry|UblkPartitions)"
	}
	if p.export == config.ExportUblk {
		return "^Test(Bytes|Fio|Filesystems|Discard|Flush|LUNPast|ReadOnly|ForcedLogout|Kills|Names|SubnetFaults|Ublk)"
	}
	return "^Test(Bytes|Discard|Flush|LUNPast|ReadOnly|HoldTime|Kills)"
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
