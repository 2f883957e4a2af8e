package main

import (
	"fmt"
	"html"
	"slices"
)

// chart draws each contender's IOPS as a multiple of the kernel initiator's, with the quartiles.
func chart(title string, races []race) []byte {
	const width, left, top, bar, gap = 760, 170, 70, 14, 16
	colours := []string{"#1f6feb", "#2da44e", "#57606a", "#d4a72c", "#9ecbff"}
	races = slices.DeleteFunc(slices.Clone(races), func(r race) bool { return !slices.Contains(r.names, kernelName) })
	ratio := func(r race, i int) spread { return r.ratio(i, r.base()) }
	most := 1.0
	for _, r := range races {
		for i := range r.names {
			most = max(most, ratio(r, i).high)
		}
	}
	x := func(v float64) float64 { return left + v/most*(width-left-50) }

	var body []byte
	put := func(format string, args ...any) { body = fmt.Appendf(body, format+"\n", args...) }
	put(`<text x="10" y="22" font-size="15">%s</text>`, html.EscapeString(title))
	y := top
	for n, r := range races {
		put(`<text x="10" y="%d">%s</text>`, y+len(r.names)*bar/2+4, html.EscapeString(r.name))
		for i, name := range r.names {
			if n == 0 {
				put(`<rect x="%d" y="38" width="12" height="12" fill="%s"/><text x="%d" y="49">%s</text>`, 10+i*150, colours[i], 28+i*150, html.EscapeString(name))
			}
			s := ratio(r, i)
			put(`<rect x="%d" y="%d" width="%.1f" height="%d" fill="%s"/>`, left, y, x(s.median)-left, bar-2, colours[i])
			put(`<path d="M%.1f %dH%.1f" stroke="black"/><text x="%.1f" y="%d">%.2f</text>`, x(s.low), y+bar/2-1, x(s.high), x(s.high)+5, y+bar-3, s.median)
			y += bar
		}
		y += gap
	}
	return fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" width="%[1]d" font-family="sans-serif" font-size="12">
<rect width="100%%" height="100%%" fill="white"/>
%[3]s</svg>
`, width, y, body)
}
