package main

import (
	"path/filepath"

	"github.com/spf13/cobra"

	"srpd/internal/control"
)

func newLogoutCommand(g *globals) *cobra.Command {
	var force bool
	cmd := &cobra.Command{
		Use:   "logout TARGET|PATH|DEVICE",
		Short: "Flush, detach and forget a target",
		Long: `Flush, detach and forget a target, or one of its paths. Given a device, log out of
every target that serves it; to remove that device alone, use "srpd detach".
It refuses while a device is mounted or open.
A target from the config file comes back at the next reload or restart.`,
		Example: `  srpd logout array1
  srpd logout /dev/nbd1000`,
		Args:              takesArgs(1, 1, "one target, path or device"),
		ValidArgsFunction: completeFromStatus(g, targetNames, pathNames, deviceNames),
		RunE: func(cmd *cobra.Command, args []string) error {
			stop := showWaiting(cmd, "Flushing")
			result, err := g.client().Logout(cmd.Context(), control.LogoutRequest{Target: followDeviceLink(args[0]), Force: force})
			stop()
			if err != nil {
				return err
			}
			showNotes(cmd, result.Notes...)
			if !result.Modified {
				showNotes(cmd, "it was logged out already")
			}
			return showResult(cmd, g, result, func(p *page) {
				p.each("Detached %s.", result.Devices)
				p.each("Closed path %s.", result.Paths)
				p.each("Logged out of %s.", result.Targets)
			})
		},
	}
	cmd.Flags().BoolVarP(&force, "force", "f", false, "detach even a device that is in use or cannot be flushed; data may be lost")
	return cmd
}

// followDeviceLink lets a name under /dev/disk stand for its device.
func followDeviceLink(arg string) string {
	if filepath.IsAbs(arg) {
		if device, err := filepath.EvalSymlinks(arg); err == nil {
			return device
		}
	}
	return arg
}
