package blockdev

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"srpd/internal/export"
	"srpd/internal/text"
)

// udevTimeout is how long a logout waits for a brief opener, such as udev's probe, to leave.
const udevTimeout = 2 * time.Second

var (
	// ourNode matches the nodes of the drivers that srpd uses.
	ourNode     = regexp.MustCompile(`^(/dev/(?:nbd|ublkb)\d+)(p\d+)?$`)
	octalEscape = regexp.MustCompile(`\\[0-7]{3}`)
)

// wholeDevice gives the device of ours that a node is, or is a partition of; otherwise "".
func wholeDevice(node string) string {
	if m := ourNode.FindStringSubmatch(node); m != nil {
		return m[1]
	}
	return ""
}

// Mounts lists the mount points of our devices and their partitions, by device node. It touches none
// of them, since one may be in an outage.
func Mounts(sysfs string) map[string][]string {
	// The service has a mount namespace of its own, so ask for init's view first.
	table, err := os.ReadFile("/proc/1/mountinfo")
	if err != nil {
		table, _ = os.ReadFile("/proc/self/mountinfo")
	}
	mounts := map[string][]string{}
	for line := range strings.Lines(string(table)) {
		fields := strings.Fields(line)
		dash := slices.Index(fields, "-")
		if dash < 5 || dash+2 >= len(fields) {
			continue
		}
		// Btrfs shows a made-up number, and a mount by label may show a link as its source.
		device := wholeDevice(fields[dash+2])
		if link, err := os.Readlink(filepath.Join(sysfs, "dev/block", fields[2])); device == "" && err == nil {
			device = wholeDevice("/dev/" + filepath.Base(link))
		}
		if device != "" {
			mounts[device] = append(mounts[device], text.Clean(octalEscape.ReplaceAllStringFunc(fields[4], func(e string) string {
				n, _ := strconv.ParseUint(e[1:], 8, 8)
				return string([]byte{byte(n)})
			})))
		}
	}
	return mounts
}

func (d Device) awaitUnused(ctx context.Context) error {
	if at := Mounts(d.Sysfs)[d.Path()]; len(at) > 0 {
		return &export.BusyError{Path: d.Path(), Use: "mounted on " + strings.Join(at, ", ")}
	}
	if holders := d.holders(); len(holders) > 0 {
		return &export.BusyError{Path: d.Path(), Use: "held by " + strings.Join(holders, ", ")}
	}
	for deadline := time.Now().Add(udevTimeout); ; {
		user := d.opener()
		if user == "" {
			return nil
		}
		if time.Now().After(deadline) || ctx.Err() != nil {
			return &export.BusyError{Path: d.Path(), Use: "open in " + user}
		}
		time.Sleep(udevTimeout / 20)
	}
}

// opener names something that has the device open. The kernel has no call for that.
func (d Device) opener() string {
	device := d.Path()
	loops, _ := filepath.Glob(filepath.Join(d.Sysfs, "block/loop*/loop/backing_file"))
	for _, file := range loops {
		if backing, _ := os.ReadFile(file); wholeDevice(strings.TrimSpace(string(backing))) == device {
			return filepath.Base(filepath.Dir(filepath.Dir(file)))
		}
	}
	processes, _ := os.ReadDir("/proc")
	for _, p := range processes {
		if _, err := strconv.Atoi(p.Name()); err != nil {
			continue
		}
		dir := "/proc/" + p.Name()
		fds, _ := os.ReadDir(dir + "/fd")
		for _, fd := range fds {
			if node, _ := os.Readlink(dir + "/fd/" + fd.Name()); strings.HasPrefix(node, device) && wholeDevice(node) == device {
				name, _ := os.ReadFile(dir + "/comm")
				return fmt.Sprintf("process %s (%s)", p.Name(), text.Clean(strings.TrimSpace(string(name))))
			}
		}
	}
	return ""
}
