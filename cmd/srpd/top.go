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
	ID     string  `json:"id"`
	Device string  `json:"device"`
	Alias  string  `json:"alias,omitempty"`
	State  string  `json:"state"`
	Read   topRate `json:"read"`
	Write  topRate `json:"write"`
	// Flush is of the commands that the target ran, and FlushWait of the writes that waited for them.
	Flush            topRate   `json:"flush"`
	FlushWait        topRate   `json:"flush_wait"`
	ErrorsPerSecond  float64   `json:"errors_per_second"`
	RetriesPerSecond float64   `json:"retries_per_second"`
	Queued           int       `json:"queued"`
	InFlight         int       `json:"in_flight"`
	OldestSeconds    float64   `json:"oldest_seconds"`
	Paths            []topPath `json:"paths"`
}

type topPath struct {
	Path             string  `json:"path"`
	LUN              uint64  `json:"lun"`
	State            string  `json:"state"`
	InFlight         int     `json:"in_flight"`
	IO               topRate `json:"io"`
	ALUA             string  `json:"alua,omitempty"`
	ErrorsPerSecond  float64 `json:"errors_per_second"`
	OldestSeconds    float64 `json:"oldest_seconds"`
	RoundTripSeconds float64 `json:"round_trip_seconds"`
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
		Long: `Show IOPS, throughput and mean latency by device and path until interrupted, with what hangs
first and then the busiest. FLUSH is the time of the target's flush, and WAIT how long a write
waits for it. OLDEST is the age of the oldest command in flight. PROBE is a round trip that
involves no disk.
A terminal is redrawn; elsewhere the reports follow each other.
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
	roundTrips := map[string]float64{}
	for _, t := range after.Targets {
		for _, p := range t.Paths {
			roundTrips[p.Name] = p.RoundTripSeconds
		}
	}
	devices := []topDevice{}
	for _, d := range after.Devices {
		old := earlier[d.ID]
		row := topDevice{
			ID: d.ID, Device: deviceLabel(d), Alias: d.Alias, State: string(d.State), Queued: d.Queued, Paths: []topPath{},
			Read: rateBetween(old.IO["read"], d.IO["read"], seconds), Write: rateBetween(old.IO["write"], d.IO["write"], seconds),
			Flush: rateBetween(old.Flushes, d.Flushes, seconds), FlushWait: rateBetween(old.FlushWait, d.FlushWait, seconds),
			InFlight: d.InFlight, OldestSeconds: d.OldestSeconds,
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
			row.Paths = append(row.Paths, topPath{
				Path: l.Path, LUN: l.LUN, State: l.State, ALUA: l.ALUA, InFlight: l.InFlight, OldestSeconds: l.OldestSeconds,
				IO: rateBetween(pathIO(was), pathIO(l), seconds), RoundTripSeconds: roundTrips[l.Path],
				ErrorsPerSecond: float64(ioSince(pathIO(was), pathIO(l)).Errors) / seconds,
			})
		}
		devices = append(devices, row)
	}
	slices.SortStableFunc(devices, func(a, b topDevice) int {
		// One that hangs completes nothing, and must not fall off the screen.
		return cmp.Or(cmp.Compare(max(b.OldestSeconds, longInFlight), max(a.OldestSeconds, longInFlight)),
			cmp.Compare(b.Read.IOPS+b.Write.IOPS, a.Read.IOPS+a.Write.IOPS))
	})
	return devices
}

func pathIO(l control.PathLUN) control.IO {
	return control.IO{Requests: l.Requests, Bytes: l.Bytes, Errors: l.Errors, Seconds: l.BusySeconds}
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

func timeCell(seconds float64) string {
	switch {
	case seconds == 0:
		return ""
	case seconds < 1:
		return fmt.Sprintf("%.3f ms", 1000*seconds)
	}
	return fmt.Sprintf("%.1f s", seconds)
}

func (r topRate) cells() []string {
	return []string{fmt.Sprintf("%.0f", r.IOPS), binarySize(r.BytesPerSecond) + "/s", timeCell(r.LatencySeconds)}
}

func (d topDevice) label() string { return control.Device{Path: d.Device, Alias: d.Alias}.Label() }

func (d topDevice) row() pageRow {
	return pageRow{cells: slices.Concat([]string{d.label(), d.State}, d.Read.cells(), d.Write.cells(), []string{
		timeCell(d.Flush.LatencySeconds), timeCell(d.FlushWait.LatencySeconds),
		fmt.Sprintf("%.1f", d.ErrorsPerSecond), fmt.Sprintf("%.1f", d.RetriesPerSecond),
		strconv.Itoa(d.Queued), strconv.Itoa(d.InFlight), timeCell(d.OldestSeconds),
	})}
}

func (l topPath) row(device string) pageRow {
	return pageRow{cells: slices.Concat([]string{l.Path, strconv.FormatUint(l.LUN, 10), l.State, l.ALUA}, l.IO.cells(), []string{
		timeCell(l.RoundTripSeconds), fmt.Sprintf("%.1f", l.ErrorsPerSecond), strconv.Itoa(l.InFlight), timeCell(l.OldestSeconds), device,
	})}
}

func drawTop(w io.Writer, frame topFrame) error {
	p := newPage(w)
	p.linef("%s, %s", frame.Time.Format(time.TimeOnly), counted(len(frame.Devices), "device"))
	var devices, paths []pageRow
	for _, d := range frame.Devices {
		devices = append(devices, d.row())
		for _, l := range d.Paths {
			paths = append(paths, l.row(d.label()))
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
	p.table([]string{
		"DEVICE", "STATE", "READS/S", "READ", "LATENCY", "WRITES/S", "WRITTEN", "LATENCY", "FLUSH", "WAIT",
		"ERRORS/S", "RETRIES/S", "QUEUED", "IN FLIGHT", "OLDEST",
	}, devices)
	p.gap()
	p.table([]string{"PATH", "LUN", "STATE", "ALUA", "IOPS", "DATA", "LATENCY", "PROBE", "ERRORS/S", "IN FLIGHT", "OLDEST", "DEVICE"}, paths)
	screen := append(p.buf.Bytes(), '\n')
	if terminal {
		// Overwriting each line, rather than clearing the screen first, avoids flicker.
		screen = slices.Concat([]byte("\x1b[H"), bytes.ReplaceAll(p.buf.Bytes(), []byte("\n"), []byte("\x1b[K\n")), []byte("\x1b[J"))
	}
	_, err := w.Write(screen)
	return err
}
