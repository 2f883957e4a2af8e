package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"srpd/internal/control"
)

// A topFrame is the I/O between two snapshots.
type topFrame struct {
	Time    time.Time   `json:"time"`
	Seconds float64     `json:"seconds"`
	Devices []topDevice `json:"devices"`
}

type topDevice struct {
	ID               string    `json:"id"`
	Device           string    `json:"device"`
	Alias            string    `json:"alias,omitempty"`
	State            string    `json:"state"`
	Read             topRate   `json:"read"`
	Write            topRate   `json:"write"`
	Flush            topRate   `json:"flush"`
	ErrorsPerSecond  float64   `json:"errors_per_second"`
	RetriesPerSecond float64   `json:"retries_per_second"`
	Queued           int       `json:"queued"`
	Paths            []topPath `json:"paths"`
}

type topPath struct {
	Path     string  `json:"path"`
	LUN      uint64  `json:"lun"`
	State    string  `json:"state"`
	InFlight int     `json:"in_flight"`
	IO       topRate `json:"io"`
}

type topRate struct {
	IOPS           float64 `json:"iops"`
	BytesPerSecond float64 `json:"bytes_per_second"`
	LatencySeconds float64 `json:"latency_seconds"` // The mean.
}

func newTopCommand(g *globals) *cobra.Command {
	var (
		interval time.Duration
		count    uint
	)
	cmd := &cobra.Command{
		Use:   "top",
		Short: "Watch IOPS, throughput and latency by device and path",
		Long: `Show IOPS, throughput and mean latency by device and path, busiest first, until
interrupted. A terminal is redrawn; elsewhere the reports follow each other.
With --json, each report is one line.`,
		Example: `  srpd top
  srpd top --interval 10s --count 6 --json`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if interval < 10*time.Millisecond {
				return invalidInput(errors.New("--interval must be at least 10ms"))
			}
			return runTop(cmd, g, interval, count)
		},
	}
	cmd.Flags().DurationVarP(&interval, "interval", "i", time.Second, "time between reports")
	cmd.Flags().UintVarP(&count, "count", "n", 0, "stop after `N` reports")
	return cmd
}

// runTop needs a daemon at first. Later it waits through a restart, and counts no report meanwhile.
func runTop(cmd *cobra.Command, g *globals, interval time.Duration, count uint) error {
	before, err := g.status(cmd.Context())
	if err != nil {
		return err
	}
	then, away := time.Now(), false
	for n := uint(0); count == 0 || n < count; {
		time.Sleep(interval)
		after, err := g.status(cmd.Context())
		if err != nil {
			if !away {
				showNotes(cmd, "waiting for the daemon: "+err.Error())
			}
			away = true
			continue
		}
		now := time.Now()
		if !away { // Or else the counters have begun anew, at an unknown time.
			seconds := now.Sub(then).Seconds()
			if err := showTop(cmd, g, topFrame{now, seconds, topDevices(before, after, seconds)}); err != nil {
				return err
			}
			n++
		}
		before, then, away = after, now, false
	}
	return nil
}

func showTop(cmd *cobra.Command, g *globals, frame topFrame) error {
	if g.json {
		return encodeResult(cmd.OutOrStdout(), frame, "")
	}
	return drawTop(cmd.OutOrStdout(), frame)
}

func topDevices(before, after control.Status, seconds float64) []topDevice {
	earlier := make(map[string]control.Device, len(before.Devices))
	for _, d := range before.Devices {
		earlier[d.ID] = d
	}
	devices := []topDevice{}
	for _, d := range after.Devices {
		old := earlier[d.ID]
		row := topDevice{
			ID: d.ID, Device: deviceLabel(d), Alias: d.Alias, State: string(d.State), Queued: d.Queued, Paths: []topPath{},
			Read: rateBetween(old.IO["read"], d.IO["read"], seconds), Write: rateBetween(old.IO["write"], d.IO["write"], seconds),
			Flush: rateBetween(old.IO["flush"], d.IO["flush"], seconds),
		}
		for op, now := range d.IO {
			since := ioSince(old.IO[op], now)
			row.ErrorsPerSecond += float64(since.Errors) / seconds
			row.RetriesPerSecond += float64(since.Retries) / seconds
		}
		for _, l := range d.Paths {
			var was control.PathLUN
			if i := slices.IndexFunc(old.Paths, func(o control.PathLUN) bool { return o.Path == l.Path && o.LUN == l.LUN }); i >= 0 {
				was = old.Paths[i]
			}
			row.Paths = append(row.Paths, topPath{l.Path, l.LUN, l.State, l.InFlight, rateBetween(pathIO(was), pathIO(l), seconds)})
		}
		devices = append(devices, row)
	}
	slices.SortStableFunc(devices, func(a, b topDevice) int {
		return cmp.Compare(b.Read.IOPS+b.Write.IOPS, a.Read.IOPS+a.Write.IOPS)
	})
	return devices
}

func pathIO(l control.PathLUN) control.IO {
	return control.IO{Requests: l.Requests, Bytes: l.Bytes, Seconds: l.BusySeconds}
}

func ioSince(old, now control.IO) control.IO {
	if now.Requests < old.Requests || now.Bytes < old.Bytes || now.Errors < old.Errors || now.Retries < old.Retries || now.Seconds < old.Seconds {
		return now // The daemon has restarted, and counts from zero.
	}
	return control.IO{
		Requests: now.Requests - old.Requests, Bytes: now.Bytes - old.Bytes,
		Errors: now.Errors - old.Errors, Retries: now.Retries - old.Retries, Seconds: now.Seconds - old.Seconds,
	}
}

func rateBetween(old, now control.IO, seconds float64) topRate {
	d := ioSince(old, now)
	if d.Requests == 0 {
		return topRate{}
	}
	return topRate{float64(d.Requests) / seconds, float64(d.Bytes) / seconds, d.Seconds / float64(d.Requests)}
}

func (r topRate) cells() []string {
	latency := ""
	if r.IOPS > 0 {
		latency = fmt.Sprintf("%.3f ms", 1000*r.LatencySeconds)
	}
	return []string{fmt.Sprintf("%.0f", r.IOPS), binarySize(r.BytesPerSecond) + "/s", latency}
}

func drawTop(w io.Writer, frame topFrame) error {
	p := newPage(w)
	p.linef("%s, %s", frame.Time.Format(time.TimeOnly), counted(len(frame.Devices), "device"))
	var devices, paths []pageRow
	for _, d := range frame.Devices {
		devices = append(devices, pageRow{cells: slices.Concat(
			[]string{d.Device, d.State}, d.Read.cells(), d.Write.cells(),
			[]string{fmt.Sprintf("%.1f", d.ErrorsPerSecond), fmt.Sprintf("%.1f", d.RetriesPerSecond), strconv.Itoa(d.Queued)})})
		for _, l := range d.Paths {
			paths = append(paths, pageRow{cells: slices.Concat(
				[]string{l.Path, strconv.FormatUint(l.LUN, 10), l.State}, l.IO.cells(), []string{strconv.Itoa(l.InFlight), d.Device})})
		}
	}
	fd, terminal := terminalOf(w)
	if _, height, err := term.GetSize(fd); terminal && err == nil && height > 0 {
		// The title, two gaps, two headers and the cursor take six lines.
		room := max(height-6, 2)
		devices = devices[:min(len(devices), max(room/2, room-len(paths)))]
		paths = paths[:min(len(paths), room-len(devices))]
	}
	p.gap()
	p.table([]string{"DEVICE", "STATE", "READS/S", "READ", "LATENCY", "WRITES/S", "WRITTEN", "LATENCY", "ERRORS/S", "RETRIES/S", "QUEUED"}, devices)
	p.gap()
	p.table([]string{"PATH", "LUN", "STATE", "IOPS", "DATA", "LATENCY", "IN FLIGHT", "DEVICE"}, paths)
	screen := append(p.buf.Bytes(), '\n')
	if terminal {
		// Overwriting each line, rather than clearing the screen first, avoids flicker.
		screen = slices.Concat([]byte("\x1b[H"), bytes.ReplaceAll(p.buf.Bytes(), []byte("\n"), []byte("\x1b[K\n")), []byte("\x1b[J"))
	}
	_, err := w.Write(screen)
	return err
}
