package main

// The commands by which an operator vouches for one device.

import (
	"context"

	"github.com/spf13/cobra"

	"srpd/internal/control"
)

func newAcknowledgeCommand(g *globals) *cobra.Command {
	return onDevice(g, (*control.Client).Acknowledge, &cobra.Command{
		Use:   "acknowledge DEVICE",
		Short: "Clear a device's loss, so that its flushes succeed again",
		Long: `When acknowledged writes may be lost, every flush of the device fails, so that each
of its users hears of it. That ends once a flush has failed and nothing has the device
open, or with this command. It repairs nothing: check the data first.`,
		Example: "  srpd acknowledge /dev/nbd1000",
	})
}

func newAcceptCommand(g *globals) *cobra.Command {
	return onDevice(g, (*control.Client).Accept, &cobra.Command{
		Use:   "accept DEVICE",
		Short: "Say that a LUN which a device has refused is the same disk",
		Long: `A device refuses a LUN whose serial, WWID or data is not what it last saw. If you know
it to be the same disk, this command lets I/O resume on it, and remembers its new name.
If it is another disk, the device's writes will damage it.`,
		Example: "  srpd accept /dev/nbd1000",
	})
}

type deviceCall func(*control.Client, context.Context, control.DeviceRequest) (control.DeviceResult, error)

func onDevice(g *globals, call deviceCall, cmd *cobra.Command) *cobra.Command {
	cmd.Args, cmd.ValidArgsFunction = takesArgs(1, 1, "one device"), completeFromStatus(g, deviceNames)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		result, err := call(g.client(), cmd.Context(), control.DeviceRequest{Device: followDeviceLink(args[0])})
		if err != nil {
			return err
		}
		showNotes(cmd, result.Notes...)
		return showResult(cmd, g, result, func(p *page) { renderDevices(p, []control.Device{result.Device}) })
	}
	return cmd
}
