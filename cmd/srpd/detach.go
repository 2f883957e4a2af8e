package main

import (
	"github.com/spf13/cobra"

	"srpd/internal/control"
)

func newDetachCommand(g *globals) *cobra.Command {
	var req control.DetachRequest
	cmd := &cobra.Command{
		Use:   "detach DEVICE",
		Short: "Flush and remove one device, and leave its neighbours",
		Long: `Flush and remove one device, as before its LUN is retired. The target's other devices
stay. The disk stays detached across restarts, until "srpd attach". It refuses while
the device is mounted, open or held.`,
		Example:           "  srpd detach /dev/nbd1000",
		Args:              takesArgs(1, 1, "one device"),
		ValidArgsFunction: completeFromStatus(g, deviceNames),
		RunE: func(cmd *cobra.Command, args []string) error {
			req.Device = followDeviceLink(args[0])
			stop := showWaiting(cmd, "Flushing")
			result, err := g.client().Detach(cmd.Context(), req)
			stop()
			if err != nil {
				return err
			}
			showNotes(cmd, result.Notes...)
			if !result.Modified {
				showNotes(cmd, "it was detached already")
			}
			return showResult(cmd, g, result, func(p *page) { p.linef(`Detached. "srpd attach %s" brings it back.`, result.ID) })
		},
	}
	cmd.Flags().BoolVarP(&req.Force, "force", "f", false, "detach it even if it is in use or cannot be flushed; data may be lost")
	return cmd
}

func newAttachCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:   "attach DEVICE|TARGET|PATH:LUN",
		Short: "Give a detached disk its device again",
		Long: `Give a detached disk its device again. "srpd list" shows such LUNs under their paths.
A target stands for all that were detached from it, but not for an array's management LUN.
PATH:LUN makes an unconfirmed LUN a disk of its own. Do that only for a copy: two devices of
one LUN damage it.`,
		Example:           "  srpd attach array1",
		Args:              takesArgs(1, 1, "one disk or target"),
		ValidArgsFunction: completeFromStatus(g, targetNames, detachedNames),
		RunE: func(cmd *cobra.Command, args []string) error {
			stop := showWaiting(cmd, "Attaching")
			result, err := g.client().Attach(cmd.Context(), control.NameRequest{Name: followDeviceLink(args[0])})
			stop()
			if err != nil {
				return err
			}
			if showNotes(cmd, result.Notes...); len(result.Devices)+len(result.Notes) == 0 {
				showNotes(cmd, "nothing of it is detached")
			}
			return showResult(cmd, g, result, func(p *page) { renderDevices(p, result.Devices) })
		},
	}
}
