package main

import (
	"github.com/spf13/cobra"

	"srpd/internal/control"
)

func newRescanCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:   "rescan [TARGET|DEVICE]",
		Short: "Look for new, resized and removed LUNs",
		Long: `Examine the LUNs of one target or device again, and show the result. With no
argument, examine every target and scan the InfiniBand subnet too.`,
		Example: `  srpd rescan
  srpd rescan /dev/nbd1000 && resize2fs /dev/nbd1000`,
		Args:              takesArgs(0, 1, "at most one target or device"),
		ValidArgsFunction: completeFromStatus(g, targetNames, deviceNames),
		RunE: func(cmd *cobra.Command, args []string) error {
			var req control.RescanRequest
			if len(args) == 1 {
				req.Target = followDeviceLink(args[0])
			}
			stop := showWaiting(cmd, "Scanning")
			result, err := g.client().Rescan(cmd.Context(), req)
			stop()
			if err != nil {
				return err
			}
			return showStatus(cmd, g, result, result.Status)
		},
	}
}
