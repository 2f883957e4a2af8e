package main

// The commands that show what has happened.

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"srpd/internal/control"
	"srpd/internal/events"
	"srpd/internal/text"
)

const preciseTime = "2006-01-02 15:04:05.000"

func newEventsCommand(g *globals) *cobra.Command {
	var follow bool
	cmd := &cobra.Command{
		Use:   "events",
		Short: "Show what has happened, over restarts too",
		Long: `Show the daemon's latest log lines, oldest first. They are kept in the state folder,
up to 1 MiB, so they outlive a restart and need no daemon. With --json, each is one line.`,
		Example: `  srpd events | grep -v info
  srpd events --follow`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			err := events.History(g.stateDir).Read(cmd.Context(), follow, func(e events.Event) error {
				if g.json {
					return encodeResult(cmd.OutOrStdout(), e, "")
				}
				_, err := fmt.Fprintln(cmd.OutOrStdout(), describeEvent(e))
				return err
			})
			if errors.Is(err, fs.ErrPermission) {
				return fmt.Errorf("%w, or read its events: run this command with sudo", control.ErrNoPrivilege)
			}
			return err
		},
	}
	cmd.Flags().BoolVarP(&follow, "follow", "f", false, "wait for more, until interrupted")
	return cmd
}

func describeEvent(e events.Event) string {
	subject := strings.TrimSpace(control.Device{Path: e.Device, ID: e.Disk, Alias: e.Alias}.Label())
	parts := slices.DeleteFunc([]string{subject, e.Message, e.Error}, func(s string) bool { return s == "" })
	return text.Clean(fmt.Sprintf("%s %-5s %s", e.Time.Local().Format(preciseTime), e.Level, strings.Join(parts, ": ")))
}

func newTraceCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:   "trace DEVICE|TARGET|PATH",
		Short: "Show the latest SRP and SCSI messages",
		Long: `Show the latest 128 messages of each path, decoded, for all its LUNs. ">" went to the
target, and "<" came from it. They are always recorded, and hold no data from the disks.`,
		Example:           "  srpd trace /dev/nbd1000",
		Args:              takesArgs(1, 1, "one device, target or path"),
		ValidArgsFunction: completeFromStatus(g, deviceNames, targetNames, pathNames),
		RunE: func(cmd *cobra.Command, args []string) error {
			result, err := g.client().Trace(cmd.Context(), control.NameRequest{Name: followDeviceLink(args[0])})
			if err != nil {
				return err
			}
			return showResult(cmd, g, result, func(p *page) {
				for _, trace := range result.Paths {
					p.gap()
					p.linef("%s:", trace.Path)
					for _, m := range trace.Messages {
						p.linef("%s %s", m.Time.Local().Format(preciseTime+"000"), m.Text)
					}
				}
			})
		},
	}
}
