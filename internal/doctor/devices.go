package doctor

import (
	"errors"
	"fmt"
	"path/filepath"
	"strings"

	"srpd/internal/control"
	"srpd/internal/export"
	"srpd/internal/sysfs"
	"srpd/nbd"
)

func (e *exam) attribute(name string) string {
	return sysfs.Read(filepath.Join(string(e.Sysfs), name))
}

// kernelBefore is false for a release that cannot be read.
func (e *exam) kernelBefore(major, minor int) bool {
	var a, b int
	_, err := fmt.Sscanf(e.Kernel, "%d.%d", &a, &b)
	return err == nil && (a < major || a == major && b < minor)
}

// deviceDriver only warns, since a vendor's kernel may have a later one's fixes.
func (e *exam) deviceDriver() {
	if !e.needsDevices() {
		return
	}
	if e.kernelBefore(5, 14) {
		e.add(Warn, "kernel", "Linux "+e.Kernel+" may keep no identifier for an NBD device, and srpd then refuses to make one",
			"use Linux 5.14 or later, or log in with --export socket")
	}
	if e.attribute("module/nbd/parameters/max_part") == "0" {
		e.add(Warn, "module", "nbd has max_part=0, so the partitions of a LUN get no devices",
			`remove that option from /etc/modprobe.d and the kernel's command line; then, with no device in use, "rmmod nbd; modprobe nbd"`)
	}
	if e.attribute("fs/selinux/enforce") == "1" && e.kernelBefore(6, 18) {
		e.add(Warn, "selinux", "SELinux is enforcing, and Linux before 6.18 may refuse a confined process the use of a device's socket, "+
			"which stalls the device; the kernel then logs \"Send control failed (result -13)\"",
			`use a kernel with commit 81ccca31214e, or allow the denials that "ausearch -m avc" shows for unix_stream_socket`)
	}
}

// exports covers what is wrong on this host's side of a disk.
func (e *exam) exports() {
	if errors.Is(e.StatusErr, control.ErrNoDaemon) {
		for _, d := range nbd.Devices(string(e.Sysfs)) {
			if strings.HasPrefix(d.Backend, export.NamePrefix) {
				e.add(Fail, "device", d.Path()+" has no daemon, so its I/O waits", `"systemctl start srpd", or "srpd daemon"`)
			}
		}
	}
	for _, d := range e.Status.Unserved {
		e.add(Warn, "device", fmt.Sprintf("%s (%s) is not served by this daemon, so its I/O waits unless another serves it", d.Path, d.ID),
			fmt.Sprintf(`log in to its target, which takes it over; if the disk is gone for good, "nbd-client -d %s"`, d.Path))
	}
	for _, d := range e.Status.Devices {
		if d.Warning != "" {
			e.add(Warn, "device", d.Path+": "+d.Warning, `if that is not meant, mend it and run "srpd rescan"`)
		}
	}
}
