package main

import (
	"github.com/spf13/cobra"

	"srpd/internal/control"
)

func newInspectCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:   "inspect DEVICE",
		Short: "Show what a device's LUN says about itself, by each path",
		Long: `Ask each path for the LUN's INQUIRY data, vital product data, capacity and target port
groups, as sg_inq, sg_vpd, sg_readcap and sg_rtpg would. With --json, each answer's bytes
are there too.`,
		Example:           "  srpd inspect /dev/nbd1000",
		Args:              takesArgs(1, 1, "one device"),
		ValidArgsFunction: completeFromStatus(g, deviceNames),
		RunE: func(cmd *cobra.Command, args []string) error {
			result, err := g.client().Inspect(cmd.Context(), control.DeviceRequest{Device: followDeviceLink(args[0])})
			if err != nil {
				return err
			}
			return showResult(cmd, g, result, func(p *page) {
				for _, path := range result.Paths {
					renderInspected(p, path)
				}
			})
		},
	}
}

func renderInspected(p *page, path control.InspectedPath) {
	p.gap()
	p.linef("%s LUN %d", path.Path, path.LUN)
	for _, s := range path.Sections {
		p.linef("  %s", s.Name)
		for _, f := range s.Fields {
			p.linef("    %s: %s", f.Name, f.Value)
		}
		if s.Error != "" {
			p.linef("    refused: %s", s.Error)
		}
	}
	if path.Error != "" {
		p.linef("  %s", path.Error)
	}
}
