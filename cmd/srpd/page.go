package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strings"
	"time"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"srpd/internal/text"
)

// showResult prints a result as JSON, or as the page that render writes.
func showResult[Result any](cmd *cobra.Command, g *globals, result Result, render func(*page)) error {
	out := cmd.OutOrStdout()
	if g.json {
		return encodeResult(out, result, "  ")
	}
	p := newPage(out)
	render(p)
	_, err := out.Write(p.buf.Bytes())
	return err
}

// encodeResult also escapes the control characters that JSON allows but a terminal would obey.
func encodeResult[Result any](w io.Writer, result Result, indent string) error {
	var plain, safe bytes.Buffer
	encoder := json.NewEncoder(&plain)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", indent)
	if err := encoder.Encode(result); err != nil {
		return err
	}
	for _, r := range plain.String() {
		if r == '\n' || unicode.IsPrint(r) {
			safe.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&safe, `\u%04x`, unit)
		}
	}
	_, err := w.Write(safe.Bytes())
	return err
}

func showNotes(cmd *cobra.Command, notes ...string) {
	for _, note := range notes {
		fmt.Fprintln(cmd.ErrOrStderr(), "note:", text.Clean(note))
	}
}

// terminalOf returns the descriptor behind w, if it is a terminal that understands escape codes.
func terminalOf(w io.Writer) (fd int, ok bool) {
	f, ok := w.(*os.File)
	if !ok || os.Getenv("TERM") == "dumb" {
		return 0, false
	}
	return int(f.Fd()), term.IsTerminal(int(f.Fd()))
}

// showWaiting counts the seconds of a slow call on a terminal, until stop is called.
func showWaiting(cmd *cobra.Command, what string) (stop func()) {
	w := cmd.ErrOrStderr()
	if _, ok := terminalOf(w); !ok {
		return func() {}
	}
	quit, gone := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(gone)
		tick := time.NewTicker(time.Second)
		defer tick.Stop()
		for seconds := 1; ; seconds++ {
			select {
			case <-tick.C:
				fmt.Fprintf(w, "\r%s... %d s", what, seconds)
			case <-quit:
				if seconds > 1 {
					fmt.Fprint(w, "\r\x1b[K")
				}
				return
			}
		}
	}()
	return func() { close(quit); <-gone }
}

// A page is output for people. It cleans all text that is written to it.
type page struct {
	buf    bytes.Buffer
	colour bool
}

func newPage(w io.Writer) *page {
	_, terminal := terminalOf(w)
	return &page{colour: terminal && os.Getenv("NO_COLOR") == ""}
}

func (p *page) linef(format string, args ...any) {
	p.buf.WriteString(text.Clean(fmt.Sprintf(format, args...)) + "\n")
}

// each writes a line for each name.
func (p *page) each(format string, names []string) {
	for _, name := range names {
		p.linef(format, name)
	}
}

// gap starts a new section.
func (p *page) gap() {
	if p.buf.Len() > 0 {
		p.buf.WriteByte('\n')
	}
}

// A pageRow is a line of a table, with remarks that go under it and do not widen its columns.
type pageRow struct {
	cells   []string
	remarks []string
}

// table aligns rows under a header, and colours the column that is headed STATE.
func (p *page) table(header []string, rows []pageRow) {
	rows = append([]pageRow{{cells: header}}, rows...)
	widths := make([]int, len(header))
	for _, row := range rows {
		for i, cell := range row.cells {
			widths[i] = max(widths[i], utf8.RuneCountInString(cell))
		}
	}
	for _, row := range rows {
		var line strings.Builder
		for i, cell := range row.cells {
			if cell = text.Clean(cell); cell == "" {
				cell = "-"
			}
			padding := strings.Repeat(" ", widths[i]+2-utf8.RuneCountInString(cell))
			if code := stateColours[cell]; p.colour && header[i] == "STATE" && code != "" {
				cell = "\x1b[" + code + "m" + cell + "\x1b[0m"
			}
			line.WriteString(cell + padding)
		}
		p.buf.WriteString(strings.TrimRight(line.String(), " ") + "\n")
		for _, remark := range row.remarks {
			p.linef("    %s", remark)
		}
	}
}

const ansiRed, ansiGreen, ansiYellow = "31", "32", "33"

var stateColours = map[string]string{
	"up": ansiGreen, "ok": ansiGreen,
	"degraded": ansiYellow, "no-luns": ansiYellow, "connecting": ansiYellow, "disabled": ansiYellow, "warn": ansiYellow,
	"down": ansiRed, "holding": ansiRed, "failing": ansiRed, "reconnecting": ansiRed, "fail": ansiRed,
}

// binarySize gives the form "1.5 GiB".
func binarySize(bytes float64) string {
	units := []string{"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"}
	for bytes >= 1023.95 && len(units) > 1 {
		bytes, units = bytes/1024, units[1:]
	}
	return strings.TrimSuffix(fmt.Sprintf("%.1f", bytes), ".0") + " " + units[0]
}

func counted(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprintf("%d %s", n, noun)
}
