package doctor

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"

	"srpd/config"
	"srpd/internal/control"
	"srpd/internal/export"
	"srpd/internal/sysfs"
	"srpd/nbd"
)

func (e *exam) attribute(name string) string {
	text, err := sysfs.Read(filepath.Join(string(e.Sysfs), name))
	if err != nil {
		e.add(Warn, "kernel", err.Error(), "run doctor again, as root")
	}
	return text
}

// deviceDriver only warns, since a vendor's kernel may have a later one's fixes.
func (e *exam) deviceDriver() {
	if !e.needsDevices() {
		return
	}
	if e.Kernel.Before(5, 14) {
		e.add(Warn, "kernel", "Linux "+string(e.Kernel)+" may keep no identifier for an NBD device, and srpd then refuses to make one",
			"use Linux 5.14 or later, or log in with --export socket")
	}
	if e.attribute("module/nbd/parameters/max_part") == "0" {
		e.add(Warn, "module", "nbd has max_part=0, so the partitions of a LUN get no devices",
			`remove that option from /etc/modprobe.d and the kernel's command line; then, with no device in use, "rmmod nbd; modprobe nbd"`)
	}
	if e.attribute("fs/selinux/enforce") == "1" && e.Kernel.Before(6, 18) {
		e.add(Warn, "selinux", "SELinux is enforcing, and Linux before 6.18 may refuse a confined process the use of a device's socket, "+
			"which stalls the device; the kernel then logs \"Send control failed (result -13)\"",
			`use a kernel with commit 81ccca31214e, or allow the denials that "ausearch -m avc" shows for unix_stream_socket`)
	}
}

func (e *exam) ublkDriver() {
	switch {
	case !e.exportsAs(config.ExportUblk):
	case e.UblkErr == nil:
		e.ok("ublk", "devices can be made")
	case !errors.Is(e.UblkErr, fs.ErrPermission) || e.SysAdmin: // Otherwise only the daemon could tell.
		e.add(Fail, "ublk", "the config asks for ublk devices, and none can be made", e.UblkErr.Error())
	}
}

// exports covers what is wrong on this host's side of a disk.
func (e *exam) exports() {
	if errors.Is(e.StatusErr, control.ErrNoDaemon) {
		paths := e.UblkDevices
		devices, err := nbd.List(string(e.Sysfs))
		if err != nil {
			e.add(Warn, "device", "cannot list the NBD devices: "+err.Error(), "run doctor again, as root")
		}
		for _, d := range devices {
			if strings.HasPrefix(d.Backend, export.NamePrefix) {
				paths = append(paths, d.Path())
			}
		}
		for _, path := range paths {
			e.add(Fail, "device", path+" has no daemon, so its I/O waits", `"systemctl start srpd", or "srpd daemon"`)
		}
	}
	for _, d := range e.Status.Unserved {
		e.add(Warn, "device", fmt.Sprintf("%s (%s) is not served by this daemon, so its I/O waits unless another serves it", d.Path, d.ID),
			fmt.Sprintf(`log in to its target, which takes it over; if the disk is gone for good, "srpd release %s"`, d.Path))
	}
	for _, d := range e.Status.Devices {
		if d.Warning != "" {
			fix := `if that is not meant, repair it and run "srpd rescan"`
			if d.LUNSizeBytes > 0 {
				fix = fmt.Sprintf(`unmount it, then "srpd detach %s" and "srpd attach %[1]s"`, d.ID)
			}
			e.add(Warn, "device", d.Label()+": "+d.Warning, fix)
		}
	}
}
