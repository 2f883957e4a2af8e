package sysfs

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// A Release is a kernel's, such as "6.12.9-amd64".
type Release string

// KernelRelease is that of the running kernel.
func KernelRelease() Release {
	var name unix.Utsname
	_ = unix.Uname(&name) // Fails only for a bad pointer.
	return Release(unix.ByteSliceToString(name.Release[:]))
}

// Before is false for a release that cannot be read.
func (r Release) Before(major, minor int) bool {
	var a, b int
	_, err := fmt.Sscanf(string(r), "%d.%d", &a, &b)
	return err == nil && (a < major || a == major && b < minor)
}
