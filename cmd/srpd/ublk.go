package main

import (
	"fmt"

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
			d, err := ublkdev.Owner(deviceName(args[0]), blockdev.NamesDir(namesDir(g.socket)))
			if err != nil {
				return err
			}
			r := ublkID{string(d.Disk), export.NamePrefix + string(d.Disk)}
			return showResult(cmd, g, r, func(p *page) { p.linef("%s", r.Name) })
		},
	}, &cobra.Command{
		Use:   "partitions DEVICE",
		Short: "Read a ublk device's partition table again",
		Long: `Make a ublk device's partitions those of its table. The daemon does so when it makes
the device. Where the kernel never reads the table, the udev rules do so whenever
the device has been written and closed.`,
		Example: "  srpd ublk partitions /dev/ublkb0",
		Args:    takesArgs(1, 1, "one device"),
		RunE: func(_ *cobra.Command, args []string) error {
			name := deviceName(args[0])
			d, err := ublkdev.Owner(name, "")
			if err != nil {
				return err
			}
			if !d.Started {
				return fmt.Errorf("/dev/%s has not been started", name)
			}
			return blockdev.Device{Name: name, Sysfs: string(g.sysfs), Scan: d.Scan}.UpdatePartitions()
		},
	}, &cobra.Command{
		Use:    "properties DEVICE",
		Short:  "Print what the udev rules import",
		Hidden: true,
		Args:   takesArgs(1, 1, "one device"),
		RunE: func(cmd *cobra.Command, args []string) error {
			d, err := ublkdev.Owner(deviceName(args[0]), blockdev.NamesDir(namesDir(g.socket)))
			if err != nil {
				return err
			}
			_, err = fmt.Fprintf(cmd.OutOrStdout(), "SRPD_BACKEND=%s%s\nSRPD_DEAD=%t\nSRPD_ADDS_PARTITIONS=%t\n",
				export.NamePrefix, d.Disk, !d.Started, d.Scan == blockdev.ScanNever)
			return err
		},
	})
	return cmd
}
