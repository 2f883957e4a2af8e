package blockdev

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"regexp"

	"github.com/moby/sys/mountinfo"

	"srpd/internal/text"
)

// ourNode matches the nodes of the drivers that srpd uses.
var ourNode = regexp.MustCompile(`^(/dev/(?:nbd|ublkb)\d+)(p\d+)?$`)

// wholeDevice gives the device of ours that a node is, or is a partition of; otherwise "".
func wholeDevice(node string) string {
	if m := ourNode.FindStringSubmatch(node); m != nil {
		return m[1]
	}
	return ""
}

// Mounts lists the host's mount points of our devices and their partitions, by device node. It touches
// none of them, since one may be in an outage. It is for showing: a device may be in use with none.
func Mounts(sysfs string) map[string][]string {
	// The service has a mount namespace of its own, so ask for init's view first.
	table, err := os.ReadFile("/proc/1/mountinfo")
	if err != nil {
		table, _ = os.ReadFile("/proc/self/mountinfo")
	}
	all, _ := mountinfo.GetMountsFromReader(bytes.NewReader(table), nil)
	mounts := map[string][]string{}
	for _, m := range all {
		// Btrfs shows a made-up number, and a mount by label may show a link as its source.
		device := wholeDevice(m.Source)
		if device == "" && m.Major != 0 {
			link, _ := os.Readlink(fmt.Sprintf("%s/dev/block/%d:%d", sysfs, m.Major, m.Minor))
			device = wholeDevice("/dev/" + filepath.Base(link))
		}
		if device != "" {
			mounts[device] = append(mounts[device], text.Clean(m.Mountpoint))
		}
	}
	return mounts
}
