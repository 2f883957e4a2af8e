package main

import (
	"github.com/spf13/cobra"

	"srpd/internal/control"
)

func newPathCommand(g *globals) *cobra.Command {
	var req control.PathRequest
	set := func(cmd *cobra.Command, args []string) error {
		req.Path, req.Enabled = args[0], cmd.Name() == "up"
		stop := showWaiting(cmd, "Waiting for the path")
		result, err := g.client().SetPath(cmd.Context(), req)
		stop()
		if err != nil {
			return err
		}
		return showStatus(cmd, g, result, result.Status)
	}
	onePath := takesArgs(1, 1, `one path, as named by "srpd list"`)
	down := &cobra.Command{
		Use:   "down NAME",
		Short: "Move I/O off a path and disconnect it",
		Long: `Move I/O off a path and disconnect it, for maintenance. NAME is a path's name in
"srpd list", or its target string. It refuses a device's last working path.`,
		Example:           "  srpd path down array1/2",
		Args:              onePath,
		ValidArgsFunction: completeFromStatus(g, pathNames),
		RunE:              set,
	}
	down.Flags().BoolVarP(&req.Force, "force", "f", false, "take down even a last working path; I/O then waits")
	up := &cobra.Command{
		Use:               "up NAME",
		Short:             "Bring back a path that was taken down",
		Example:           "  srpd path up array1/2",
		Args:              onePath,
		ValidArgsFunction: completeFromStatus(g, pathNames),
		RunE:              set,
	}
	return newGroupCommand("path", "Take a path down for maintenance, or bring it back", down, up)
}
