package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"srpd/internal/control"
	"srpd/internal/fence"
	"srpd/internal/text"
)

// fenceAgentName is the link by which a cluster manager runs "srpd fence-agent".
const fenceAgentName = "fence_srpd"

// The exit codes of every fence agent.
const (
	exitFenceFailed = 1
	exitFenceOff    = 2
)

func newFenceAgentCommand(g *globals) *cobra.Command {
	var o fence.Options
	cmd := &cobra.Command{
		Use:   "fence-agent",
		Short: "Fence a cluster node by its reservation key; Pacemaker runs this as fence_srpd",
		Long: `A fence agent for srpd's devices. With no flags it reads NAME=VALUE lines from stdin.
"on" registers this node's key and sees to a reservation; "off" preempts another node's.
It exits 0 on success and 1 on failure; "status" exits 2 for a node that is off.`,
		Example: "  fence_srpd --action off --plug 0xb2 --devices /dev/nbd1000",
		Args:    cobra.NoArgs,
		Run: func(cmd *cobra.Command, _ []string) {
			switch err := runFenceAgent(cmd, g, &o); {
			case errors.Is(err, fence.ErrOff):
				fmt.Fprintln(cmd.OutOrStdout(), "Status: OFF")
				os.Exit(exitFenceOff)
			case err != nil:
				fmt.Fprintln(cmd.ErrOrStderr(), "Failed:", text.CleanLines(err.Error()))
				os.Exit(exitFenceFailed)
			}
		},
	}
	flags := cmd.Flags()
	flags.StringVarP(&o.Action, "action", "o", "off", "the `ACTION`: on, off, status, monitor, metadata or validate-all")
	flags.StringVarP(&o.Devices, "devices", "d", "", "the shared `DEVICES`, separated by commas")
	flags.StringVarP(&o.Plug, "plug", "n", "", "the `KEY` of the node to act on")
	return cmd
}

func runFenceAgent(cmd *cobra.Command, g *globals, o *fence.Options) error {
	if flags := cmd.Flags(); !flags.Changed("action") && !flags.Changed("devices") && !flags.Changed("plug") {
		if err := o.Read(cmd.InOrStdin()); err != nil {
			return err
		}
	}
	action := strings.ToLower(o.Action)
	if action == "metadata" {
		_, err := fmt.Fprint(cmd.OutOrStdout(), fence.Metadata)
		return err
	}
	agent := fence.Agent{Call: func(ctx context.Context, req control.ReservationRequest) (control.ReservationResult, error) {
		req.Device = followDeviceLink(req.Device)
		return g.client().Reservation(ctx, req)
	}, Watched: watchList(g)}
	err := agent.Run(cmd.Context(), *o)
	if said := map[string]string{"on": "Success: Powered ON", "off": "Success: Powered OFF", "status": "Status: ON"}[action]; err == nil && said != "" {
		fmt.Fprintln(cmd.OutOrStdout(), said)
	}
	return err
}

func watchList(g *globals) fence.WatchList {
	return fence.WatchList(filepath.Join(filepath.Dir(g.socket), "unfenced"))
}

// exitReboot tells watchdog(8) to reboot at once.
const exitReboot = 255

func newFenceCheckCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:   "fence-check",
		Short: "Tell watchdog(8) to reboot this host if it has been fenced",
		Long: `Exit 255, on which watchdog(8) reboots, if this host's key has gone from a device that the fence
agent has registered since the boot. Otherwise exit 0, also if the daemon does not answer.`,
		Example: "  ln -s /usr/share/srpd/fence_srpd_check /etc/watchdog.d/",
		Args:    cobra.NoArgs,
		Run: func(cmd *cobra.Command, _ []string) {
			ctx, cancel := context.WithTimeout(cmd.Context(), healthTimeout)
			err := watchList(g).Check(ctx, g.status)
			cancel()
			if errors.Is(err, fence.ErrFenced) {
				fmt.Fprintln(cmd.ErrOrStderr(), "srpd:", text.Clean(err.Error()))
				os.Exit(exitReboot)
			}
			if err != nil { // An upgrade must not reboot the host.
				showNotes(cmd, "cannot tell: "+err.Error())
			}
		},
	}
}
