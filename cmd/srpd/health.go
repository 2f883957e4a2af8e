package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"srpd/internal/daemon"
	"srpd/internal/doctor"
	"srpd/internal/export"
	"srpd/internal/export/blockdev"
	"srpd/internal/text"
	"srpd/nbd"
)

// healthTimeout is within the 10 s that monitors give a plugin.
const healthTimeout = 8 * time.Second

func newHealthCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "health",
		Short: "Print one line for a monitor, with Nagios's exit codes",
		Long: `Print one line, and exit 0 (OK), 1 (WARNING), 2 (CRITICAL) or 3 (UNKNOWN), as Nagios and
its kin expect. A lost path is a warning. Held or failing I/O, lost writes, and exports
with no daemon are critical. A path that was taken down is neither. It needs no root.`,
		Example:           "  srpd health\n  srpd health --json",
		ValidArgsFunction: cobra.NoFileCompletions,
		Run: func(cmd *cobra.Command, args []string) {
			if err := cobra.NoArgs(cmd, args); err != nil {
				exitUnknown(cmd, err)
			}
			ctx, cancel := context.WithTimeout(cmd.Context(), healthTimeout)
			status, err := g.status(ctx)
			cancel()
			health := doctor.HealthOf(status, err, countExports(g))
			if err := showResult(cmd, g, health, func(p *page) { p.linef("%v", health) }); err != nil {
				exitUnknown(cmd, err)
			}
			os.Exit(int(health.Severity))
		},
	}
	cmd.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		exitUnknown(cmd, err)
		return err
	})
	return cmd
}

// exitUnknown is for a mistake in the command line too, whose usual code a monitor would take for critical.
func exitUnknown(cmd *cobra.Command, err error) {
	fmt.Fprintf(cmd.OutOrStdout(), "SRPD %v - %s\n", doctor.Unknown, text.Clean(err.Error()))
	os.Exit(int(doctor.Unknown))
}

// countExports goes by what any user can see. Only root can ask whose a ublk device is, so those count as far
// as the daemon has left names for them.
func countExports(g *globals) int {
	onNBD := 0
	devices, _ := nbd.List(string(g.sysfs))
	for _, d := range devices {
		if strings.HasPrefix(d.Backend, export.NamePrefix) {
			onNBD++
		}
	}
	named, _ := blockdev.NamesDir(namesDir(g.socket)).Disks()
	onUblk, _ := filepath.Glob(filepath.Join(string(g.sysfs), "block/ublkb*"))
	return onNBD + min(len(onUblk), max(len(named)-onNBD, 0)) + daemon.LeftSockets(exportsDir(g.socket))
}
