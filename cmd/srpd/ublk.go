package main

import (
	"github.com/spf13/cobra"

	"srpd/internal/export"
	"srpd/internal/export/blockdev"
	"srpd/internal/export/ublkdev"
)

type ublkID struct {
	ID   string `json:"id"`
	Name string `json:"name"`
}

func newUblkCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "ublk",
		Short: "Do for a ublk device what the kernel does for /dev/nbdX",
	}
	cmd.AddCommand(&cobra.Command{
		Use:     "id DEVICE",
		Short:   "Print the stable name of a ublk device, or fail if it is not srpd's",
		Example: "  srpd ublk id /dev/ublkb0",
		Args:    takesArgs(1, 1, "one device"),
		RunE: func(cmd *cobra.Command, args []string) error {
			id, err := ublkdev.Owner(deviceName(args[0]), blockdev.NamesDir(namesDir(g.socket)))
			if err != nil {
				return err
			}
			r := ublkID{string(id), export.NamePrefix + string(id)}
			return showResult(cmd, g, r, func(p *page) { p.linef("%s", r.Name) })
		},
	}, &cobra.Command{
		Use:   "partitions DEVICE",
		Short: "Read a ublk device's partition table again",
		Long: `Make a ublk device's partitions those of its table. The daemon does so when it makes
the device, and the udev rules whenever the device has been written and closed.`,
		Example: "  srpd ublk partitions /dev/ublkb0",
		Args:    takesArgs(1, 1, "one device"),
		RunE: func(_ *cobra.Command, args []string) error {
			device := blockdev.Device{Name: deviceName(args[0]), Sysfs: string(g.sysfs)}
			if _, err := ublkdev.Owner(device.Name, ""); err != nil {
				return err
			}
			return device.UpdatePartitions()
		},
	})
	return cmd
}
