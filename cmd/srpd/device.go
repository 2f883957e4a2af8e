package main

// The commands by which an operator settles a loss, or the identity of a LUN.

import (
	"context"
	"strings"

	"github.com/spf13/cobra"

	"srpd/internal/control"
)

func newAcknowledgeCommand(g *globals) *cobra.Command {
	call := func(ctx context.Context, device string, _ []string) (control.DeviceResult, error) {
		return g.client().Acknowledge(ctx, control.DeviceRequest{Device: device})
	}
	return onDevice(g, call, &cobra.Command{
		Use:   "acknowledge DEVICE",
		Short: "Clear a device's loss, so that its flushes succeed again",
		Long: `When answered writes may be lost, every flush of the device fails, so that each of its
users hears of it. That ends only with this command, which repairs nothing: check the data.`,
		Example: "  srpd acknowledge /dev/nbd1000",
		Args:    takesArgs(1, 1, "one device"),
	})
}

func newAcceptCommand(g *globals) *cobra.Command {
	call := func(ctx context.Context, device string, rest []string) (control.DeviceResult, error) {
		return g.client().Accept(ctx, control.AcceptRequest{Device: device, LUN: strings.Join(rest, "")})
	}
	return onDevice(g, call, &cobra.Command{
		Use:   "accept DEVICE [PATH:LUN]",
		Short: "Say that a refused or unconfirmed LUN is a device's disk",
		Long: `A device refuses a LUN whose serial, WWID or data is not what it last saw. A LUN that has
the device's name in another place is unconfirmed. If you know it to be the same disk,
this command makes it a path of the device. Name the LUN if several wait.
If it is another disk, the device's writes will damage it.`,
		Example: "  srpd accept /dev/nbd1000\n  srpd accept /dev/nbd1000 array1/2:3",
		Args:    takesArgs(1, 2, "one device, and at most one LUN"),
	})
}

type deviceCall func(ctx context.Context, device string, rest []string) (control.DeviceResult, error)

func onDevice(g *globals, call deviceCall, cmd *cobra.Command) *cobra.Command {
	cmd.ValidArgsFunction = completeFromStatus(g, deviceNames)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		result, err := call(cmd.Context(), followDeviceLink(args[0]), args[1:])
		if err != nil {
			return err
		}
		showNotes(cmd, result.Notes...)
		return showResult(cmd, g, result, func(p *page) { renderDevices(p, []control.Device{result.Device}) })
	}
	return cmd
}
