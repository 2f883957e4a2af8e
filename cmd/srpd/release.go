package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"go.uber.org/zap"

	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/export"
	"srpd/internal/export/blockdev"
	"srpd/internal/export/nbddev"
	"srpd/internal/export/nbddev/resize"
	"srpd/internal/export/ublkdev"
	"srpd/nbd"
)

func newReleaseCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:   "release DEVICE",
		Short: "Remove a device for which no daemon can come back",
		Long: `Remove one of srpd's devices that has no daemon. The I/O that waits for one fails,
and writes that were not flushed are lost, as in a power cut.`,
		Example: "  srpd release /dev/nbd1000",
		Args:    takesArgs(1, 1, "one device"),
		RunE: func(cmd *cobra.Command, args []string) error {
			name := deviceName(args[0])
			// In an outage the kernel cannot tell that an NBD device is served.
			status, err := g.status(cmd.Context())
			if err != nil && !errors.Is(err, control.ErrNoDaemon) {
				return fmt.Errorf("cannot tell whether the daemon serves /dev/%s: %w", name, err)
			}
			if slices.ContainsFunc(status.Devices, func(d control.Device) bool { return d.Path == "/dev/"+name }) {
				return &control.Error{Code: control.CodeBusy, Message: fmt.Sprintf("the daemon serves /dev/%s; use 'srpd logout' or 'srpd detach'", name)}
			}
			modified, err := release(g, name)
			if err != nil {
				return err
			}
			if !modified {
				showNotes(cmd, "it was released already")
			}
			return showResult(cmd, g, releaseResult{modified}, func(*page) {})
		},
	}
}

type releaseResult struct {
	Modified bool `json:"modified"`
}

func release(g *globals, name string) (modified bool, err error) {
	if isUnconfigured(string(g.sysfs), name) {
		return false, nil
	}
	if strings.HasPrefix(name, "ublk") {
		return true, ublkdev.Release(name)
	}
	host := &blockdev.Host{Sysfs: string(g.sysfs), Log: zap.NewNop(), Names: blockdev.NamesDir(namesDir(g.socket))}
	driver := nbddev.Driver{Host: host, Resizes: resize.Dir(resizeDir(g.socket))}
	err = driver.Release(name)
	if errors.Is(err, nbd.ErrGone) { // One that is still open keeps its place.
		return false, nil
	}
	return true, err
}

var wholeDevice = regexp.MustCompile(`^(nbd|ublkb)(\d+)$`)

// isUnconfigured reports whether the kernel has no such device, or only an empty one.
func isUnconfigured(sysfs, name string) bool {
	parts := wholeDevice.FindStringSubmatch(name)
	if parts == nil {
		return false
	}
	sign := "block/" + name + "/pid"
	if parts[1] == "ublkb" {
		sign = "class/ublk-char/ublkc" + parts[2]
	}
	_, err := os.Stat(filepath.Join(sysfs, sign))
	return errors.Is(err, fs.ErrNotExist)
}

// deviceName gives the kernel's name for a node or a link, or for the alias, ID or WWID that udev has named one by.
func deviceName(arg string) string {
	if !strings.Contains(arg, "/") && !wholeDevice.MatchString(arg) {
		const byID = "/dev/disk/by-id/"
		for _, link := range []string{export.AliasDir + arg, export.Link(initiator.DiskID(arg)), byID + arg, byID + "scsi-" + arg} {
			if node, err := filepath.EvalSymlinks(link); err == nil {
				return filepath.Base(node)
			}
		}
	}
	return filepath.Base(followDeviceLink(arg))
}
