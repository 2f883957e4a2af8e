package main

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"html"
	"os"
	"slices"
)

// A chartRow is one kind of work under the default settings, as multiples of ib_srp's rate.
type chartRow struct {
	name      string
	nbd, ublk float64
}

// runChart draws the table that "scripts/bench rows" prints, from its best row to its worst.
func runChart(options) error {
	var rows []chartRow
	lines := bufio.NewScanner(os.Stdin)
	for lines.Scan() {
		var r chartRow
		var exclusive float64
		if _, err := fmt.Sscan(lines.Text(), &r.name, &r.nbd, &exclusive, &r.ublk); err == nil {
			rows = append(rows, r)
		}
	}
	if len(rows) == 0 {
		return errors.Join(errors.New("the input has no row of scripts/bench rows"), lines.Err())
	}
	slices.SortStableFunc(rows, func(a, b chartRow) int { return cmp.Compare(b.nbd+b.ublk, a.nbd+a.ublk) })
	_, err := os.Stdout.Write(chart(rows))
	return err
}

func chart(rows []chartRow) (svg []byte) {
	const width, left, top, bar, gap = 700, 150, 56, 8, 4
	const nbdColour, ublkColour = "#1f6feb", "#2da44e"
	height, most := top+len(rows)*(2*bar+gap), 1.0
	for _, r := range rows {
		most = max(most, r.nbd, r.ublk)
	}
	length := func(ratio float64) float64 { return ratio / most * (width - left - 10) }
	put := func(format string, args ...any) { svg = fmt.Appendf(svg, format+"\n", args...) }

	put(`<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" width="%[1]d" font-family="sans-serif" font-size="12">`, width, height)
	put(`<rect width="100%%" height="100%%" fill="white"/>`)
	put(`<text x="10" y="20" font-size="14">Rate with default settings, by instructions in emulation: <tspan fill="%s">NBD</tspan> and <tspan fill="%s">ublk</tspan></text>`,
		nbdColour, ublkColour)
	for i, r := range rows {
		y := top + i*(2*bar+gap)
		put(`<text x="10" y="%d">%s</text>`, y+bar+4, html.EscapeString(r.name))
		put(`<rect x="%d" y="%d" width="%.0f" height="%d" fill="%s"/>`, left, y, length(r.nbd), bar, nbdColour)
		put(`<rect x="%d" y="%d" width="%.0f" height="%d" fill="%s"/>`, left, y+bar, length(r.ublk), bar, ublkColour)
	}
	for ratio, label := range []string{"0", "half", kernelName} {
		put(`<path d="M%.0f %dV%d" stroke="black"/><text x="%.0[1]f" y="%[4]d" text-anchor="middle">%s</text>`,
			left+length(float64(ratio)/2), top-4, height, top-8, label)
	}
	put(`</svg>`)
	return svg
}
