package process

import (
	"strconv"
	"strings"

	"srpd/internal/sysfs"
)

// spareKiB is left for what cannot wait: a disk's reserve, the heap, and the kernel's own needs.
const spareKiB = 8 << 10

// MemoryIsShort reports whether more memory might have to wait for dirty pages, which may be waiting for us.
// When that cannot be read, it might.
func MemoryIsShort() bool {
	meminfo, err := sysfs.Read("/proc/meminfo")
	return err != nil || shortOf(meminfo)
}

func shortOf(meminfo string) bool {
	kib := func(name string) int64 {
		_, rest, _ := strings.Cut(meminfo, "\n"+name+":")
		number, _, _ := strings.Cut(rest, "kB")
		n, _ := strconv.ParseInt(strings.TrimSpace(number), 10, 64)
		return n
	}
	return meminfo != "" && kib("MemAvailable")-kib("Dirty")-kib("Writeback") < spareKiB
}
