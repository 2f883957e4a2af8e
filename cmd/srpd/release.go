package main

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"go.uber.org/zap"

	"srpd/internal/control"
	"srpd/internal/export/blockdev"
	"srpd/internal/export/nbddev"
	"srpd/internal/export/nbddev/resize"
	"srpd/internal/export/ublkdev"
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
			if strings.HasPrefix(name, "ublk") {
				return ublkdev.Release(name)
			}
			host := &blockdev.Host{Sysfs: string(g.sysfs), Log: zap.NewNop(), Names: blockdev.NamesDir(namesDir(g.socket))}
			driver := nbddev.Driver{Host: host, Resizes: resize.Dir(resizeDir(g.socket))}
			return driver.Release(name)
		},
	}
}

// deviceName gives the kernel's name for a node or a link.
func deviceName(arg string) string { return filepath.Base(followDeviceLink(arg)) }
