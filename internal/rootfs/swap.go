package rootfs

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"srpd/internal/sysfs"
)

const (
	retrySwapOff = 10 * time.Second
	loopMajor    = 7
)

// refuseSwap turns off any swap on the root's LUN: getting a path back takes memory that might be waiting for it.
// The kernel has no way to refuse it beforehand. This may wait for the root, so it holds nothing that the supervisor needs.
func refuseSwap() {
	table, err := unix.Open("/proc/swaps", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return // This kernel has no swap.
	}
	for {
		timeoutMillis := -1
		if !turnOff(swapAreas()) {
			timeoutMillis = int(retrySwapOff.Milliseconds())
		}
		_, _ = unix.Poll([]unix.PollFd{{Fd: int32(table), Events: unix.POLLPRI}}, timeoutMillis) // For the next swapon.
	}
}

func swapAreas() (paths []string) {
	table, _ := os.ReadFile("/proc/swaps")
	for line := range strings.Lines(string(table)) {
		if field, _, _ := strings.Cut(line, " "); strings.HasPrefix(field, "/") {
			if path, err := strconv.Unquote(`"` + strings.ReplaceAll(field, `"`, `\"`) + `"`); err == nil { // It has octal escapes.
				paths = append(paths, path)
			}
		}
	}
	return paths
}

// turnOff reports whether it has left none that may be on the root's LUN.
func turnOff(areas []string) (done bool) {
	devices, err := rootDevices()
	if err != nil {
		return false
	}
	ours := map[sysfs.Number]bool{}
	for _, d := range devices {
		addAllAbove("/sys/block/"+d.Name(), ours)
	}
	done = true
	for _, area := range areas {
		path := "/proc/1/root" + area
		var stat unix.Stat_t
		if unix.Stat(path, &stat) != nil || !mayBeOn(ours, &stat) {
			continue
		}
		outcome := "turned it off"
		child := exec.Cmd{Path: supervisorProgram, Args: []string{SwapOffName, path}}
		if said, err := child.CombinedOutput(); err != nil {
			outcome, done = "cannot turn it off: "+cmp.Or(string(said), err.Error()), false
		}
		say(urgent, fmt.Sprintf("the swap area %s may be on the root's LUN, which could deadlock; %s", area, outcome))
	}
	return done
}

// SwapOff needs a process of its own: the OOM killer takes one that is in this call first, whatever its oom_score_adj.
func SwapOff(path string) error {
	name, _ := unix.BytePtrFromString(path)
	if _, _, errno := unix.Syscall(unix.SYS_SWAPOFF, uintptr(unsafe.Pointer(name)), 0, 0); errno != 0 {
		return errno
	}
	return nil
}

// mayBeOn is true too where the number does not show the disk: for a loop device, and for a file on Btrfs.
func mayBeOn(devices map[sysfs.Number]bool, area *unix.Stat_t) bool {
	number := area.Dev
	if area.Mode&unix.S_IFMT == unix.S_IFBLK {
		number = area.Rdev
	}
	return devices[sysfs.Number(number)] || unix.Major(number) == 0 || unix.Major(number) == loopMajor
}

// addAllAbove adds a device, its partitions, and whatever is built on them.
func addAllAbove(dir string, numbers map[sysfs.Number]bool) {
	number, err := sysfs.NumberOf(dir)
	if err != nil || numbers[number] {
		return
	}
	numbers[number] = true
	partitions, _ := filepath.Glob(filepath.Join(dir, filepath.Base(dir)+"p*"))
	holders, _ := filepath.Glob(filepath.Join(dir, "holders/*"))
	for _, above := range append(partitions, holders...) {
		addAllAbove(above, numbers)
	}
}
