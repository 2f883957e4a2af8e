package main

import (
	"fmt"
	"strconv"

	"github.com/spf13/cobra"

	"srpd/internal/control"
)

// showOne is "list NAME".
func showOne(cmd *cobra.Command, g *globals, name string) error {
	result, err := g.client().Show(cmd.Context(), control.NameRequest{Name: followDeviceLink(name)})
	if err != nil {
		return err
	}
	return showResult(cmd, g, result, func(p *page) {
		renderDevices(p, result.Devices)
		if len(result.Devices) == 1 {
			renderDetails(p, result.Devices[0])
		}
		renderTargets(p, result.Targets)
		var rows []pageRow
		for _, s := range result.Settings {
			rows = append(rows, pageRow{cells: []string{s.Key, s.Value, s.Source}})
		}
		p.gap()
		p.table([]string{"SETTING", "VALUE", "FROM"}, rows)
	})
}

func renderDetails(p *page, d control.Device) {
	var rows []pageRow
	add := func(name, value string) { rows = append(rows, pageRow{cells: []string{name, value}}) }
	size := func(name string, bytes int64) {
		if bytes > 0 {
			add(name, binarySize(float64(bytes)))
		}
	}
	add("ID", d.ID)
	add("vendor, model, serial", fmt.Sprintf("%s, %s, %s", d.Vendor, d.Model, d.Serial))
	add("write cache", strconv.FormatBool(d.WriteCache))
	size("physical block", d.Geometry.PhysicalBlockBytes)
	size("alignment offset", d.Geometry.AlignmentBytes)
	size("minimum I/O", d.Geometry.MinimumIOBytes)
	size("optimal I/O", d.Geometry.OptimalIOBytes)
	size("trim granule", d.Geometry.TrimGranuleBytes)
	size("trim alignment", d.Geometry.TrimAlignmentBytes)
	if xfs, ext4 := mkfsOptions(d); xfs != "" {
		add("mkfs.xfs", xfs)
		add("mkfs.ext4", ext4)
	}
	p.gap()
	p.table([]string{"PROPERTY", "VALUE"}, rows)
}

// mkfsOptions gives what mkfs would have chosen for itself, had NBD passed the geometry on.
func mkfsOptions(d control.Device) (xfs, ext4 string) {
	const fsBlock = 4096
	g := d.Geometry
	if g.PhysicalBlockBytes > int64(d.BlockBytes) {
		xfs, ext4 = fmt.Sprintf("-s size=%d ", min(g.PhysicalBlockBytes, fsBlock)), "-b 4096 "
	}
	if g.MinimumIOBytes > fsBlock && g.MinimumIOBytes%fsBlock == 0 && g.OptimalIOBytes >= g.MinimumIOBytes {
		xfs += fmt.Sprintf("-d su=%d,sw=%d", g.MinimumIOBytes, g.OptimalIOBytes/g.MinimumIOBytes)
		ext4 = fmt.Sprintf("-b 4096 -E stride=%d,stripe_width=%d", g.MinimumIOBytes/fsBlock, g.OptimalIOBytes/fsBlock)
	}
	return xfs, ext4
}
