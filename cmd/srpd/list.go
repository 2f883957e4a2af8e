package main

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"srpd/initiator"
	"srpd/internal/control"
)

func newListCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:     "list [TARGET|DEVICE]",
		Aliases: []string{"ls", "status"},
		Short:   "Show devices, targets and paths with their state",
		Long: `Show devices, targets and paths with their state, and the targets seen on the subnet.
Given a name, show that one in full, with its settings and where each came from.
It exits 0 whenever the daemon answers; "srpd doctor" exits 1 on a fault.`,
		Example: `  srpd list
  srpd list /dev/nbd1000
  srpd list --json | jq -r '.devices[] | select(.state != "up") | .path'`,
		Args:              takesArgs(0, 1, "at most one target or device"),
		ValidArgsFunction: completeFromStatus(g, targetNames, deviceNames),
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 1 {
				return showOne(cmd, g, args[0])
			}
			status, err := g.status(cmd.Context())
			if err != nil {
				return err
			}
			return showStatus(cmd, g, status, status)
		},
	}
}

// showStatus takes the status itself as result, or an answer that holds it.
func showStatus[Result any](cmd *cobra.Command, g *globals, result Result, status control.Status) error {
	if len(status.Targets) == 0 && !g.json {
		showNotes(cmd, `no target is logged in; add one with "srpd login"`)
	}
	return showResult(cmd, g, result, func(p *page) {
		renderDevices(p, status.Devices)
		renderDetached(p, status.Detached)
		renderUnserved(p, status.Unserved)
		renderTargets(p, status.Targets)
		renderSubnet(p, status)
		for _, l := range status.AbsentLosses {
			p.gap()
			p.linef(`%s is not logged in, and has WRITES LOST: %s; "srpd acknowledge" it`, l.ID, l.Reason)
		}
		renderDaemonFaults(p, status)
	})
}

func renderDaemonFaults(p *page, status control.Status) {
	if status.StateError != "" {
		p.gap()
		p.linef("The state folder is out of date: %s", status.StateError)
	}
	if status.MetricsError != "" {
		p.gap()
		p.linef("warning: %s", status.MetricsError)
	}
	if len(status.Config.UnmatchedLUNs) > 0 {
		p.gap()
		p.each("warning: %s", status.Config.UnmatchedLUNs)
	}
	if status.Config.Error != "" {
		p.gap()
		p.linef(`THE CONFIG IS REFUSED, and the last good one is in force. Correct it, then run "srpd reload":`)
		p.each("    %s", strings.Split(status.Config.Error, "\n"))
	}
}

func renderDetached(p *page, disks []control.DetachedDisk) {
	if len(disks) == 0 {
		return
	}
	var rows []pageRow
	for _, d := range disks {
		rows = append(rows, pageRow{cells: []string{d.ID, d.Alias}})
	}
	p.gap()
	p.table([]string{"DETACHED", "ALIAS"}, rows)
}

// deviceLabel is what a user calls a device, even one that is not exported yet.
func deviceLabel(d control.Device) string { return cmp.Or(d.Path, d.ID) }

func renderDevices(p *page, devices []control.Device) {
	if len(devices) == 0 {
		return
	}
	var rows []pageRow
	for _, d := range devices {
		row := pageRow{remarks: deviceRemarks(d)}
		if d.Warning != "" {
			row.remarks = append(row.remarks, "warning: "+d.Warning)
		}
		up := 0
		for _, l := range d.Paths {
			if l.State == string(initiator.PathUp) {
				up++
			}
			row.remarks = append(row.remarks, l.Path+" "+describeLUN(l))
		}
		mode := "rw"
		if d.ReadOnly {
			mode = "ro"
		}
		row.cells = []string{
			deviceLabel(d), binarySize(float64(d.SizeBytes)), strconv.Itoa(d.BlockBytes), mode, string(d.State),
			fmt.Sprintf("%d/%d", up, len(d.Paths)), d.WWID, strings.Join(d.Mounts, ", "),
		}
		rows = append(rows, row)
	}
	p.gap()
	p.table([]string{"DEVICE", "SIZE", "BLOCK", "MODE", "STATE", "PATHS", "WWID", "MOUNTED"}, rows)
}

// longInFlight is the age, in seconds, from which a command is worth a look.
const longInFlight = 1

func deviceRemarks(d control.Device) (remarks []string) {
	remark := func(needed bool, format string, args ...any) {
		if needed {
			remarks = append(remarks, fmt.Sprintf(format, args...))
		}
	}
	remark(d.Alias != "", "alias %s", d.Alias)
	remark(d.LUNSizeBytes > 0, "the LUN has %s", binarySize(float64(d.LUNSizeBytes)))
	remark(d.Reason != "", "%s%s", d.Reason, when(" (since %s)", d.HeldSince))
	remark(d.Lost, `WRITES LOST%s: %s; flushes fail until "srpd acknowledge %s"`, when(" (seen at %s)", d.LostAt), d.LossReason, d.ID)
	if d.Reservation != nil {
		remarks = append(remarks, describeReservation(*d.Reservation))
	}
	remark(d.OldestSeconds >= longInFlight, "a command has been unanswered for %.0f s", d.OldestSeconds)
	remark(d.Flushes.Requests > 0 && d.FlushWait.Requests == 0, "a flush takes %v", d.Flushes.Mean())
	remark(d.FlushWait.Requests > 0, "a flush takes %v, and a write waits %v for it", d.Flushes.Mean(), d.FlushWait.Mean())
	remark(d.Twin != "", "%s", d.Twin)
	remark(d.Sharing != "", "sharing %s, unflushed writes %s, fence %s", d.Sharing, d.UnflushedWrites, d.Fence)
	remark(d.Conflicts != "", "its targets' settings disagree, so the safer ones hold: %s", d.Conflicts)
	return remarks
}

func renderUnserved(p *page, devices []control.UnservedDevice) {
	if len(devices) > 0 {
		p.gap()
	}
	for _, d := range devices {
		p.linef("%s (%s) is not served by this daemon; log in to its target to take it over", d.Path, d.ID)
	}
}

// when gives nothing for a time that is not known.
func when(format string, t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return fmt.Sprintf(format, t.Local().Format(time.DateTime))
}

func describeLUN(l control.PathLUN) string {
	s := fmt.Sprintf("LUN %d: %s", l.LUN, l.State)
	if l.ALUA != "" {
		s += ", " + l.ALUA
	}
	if l.Reason != "" {
		s += " (" + l.Reason + ")"
	}
	return s
}

func noLUNsRemark(t control.Target) string {
	return "logged in, but no LUNs: " + cmp.Or(t.Hint, `check the target's LUN mapping against "srpd identity"`)
}

func renderTargets(p *page, targets []control.Target) {
	if len(targets) == 0 {
		return
	}
	var targetRows, pathRows []pageRow
	for _, t := range targets {
		up := 0
		for _, path := range t.Paths {
			if path.State == string(initiator.SessionUp) {
				up++
			}
			pathRows = append(pathRows, pathRow(t, path))
		}
		row := pageRow{cells: []string{t.Name, string(t.Origin), t.Export, string(t.State), fmt.Sprintf("%d/%d", up, len(t.Paths))}}
		if t.State == control.TargetNoLUNs {
			row.remarks = []string{noLUNsRemark(t)}
		}
		targetRows = append(targetRows, row)
	}
	p.gap()
	p.table([]string{"TARGET", "ORIGIN", "EXPORT", "STATE", "PATHS"}, targetRows)
	p.gap()
	p.table([]string{"PATH", "TARGET", "ADDRESS", "PORT", "STATE", "RECONNECTS"}, pathRows)
}

func pathRow(t control.Target, path control.Path) pageRow {
	row := pageRow{cells: []string{path.Name, t.Name, path.Address, path.Port, path.State, strconv.FormatUint(path.Reconnects, 10)}}
	if path.LastError != "" {
		row.remarks = append(row.remarks, "last error: "+path.LastError+when(" (at %s)", path.LastErrorAt))
	}
	for _, l := range path.LUNs {
		if l.Device == "" { // The rest are shown under their devices.
			row.remarks = append(row.remarks, describeLUN(l))
		}
	}
	return row
}

func renderSubnet(p *page, status control.Status) {
	var rows []pageRow
	for _, d := range status.Discovered {
		loggedIn := "no"
		if d.LoggedIn {
			loggedIn = "yes"
		}
		rows = append(rows, pageRow{cells: []string{d.Name, d.Port, loggedIn, d.Description}})
	}
	if len(rows) > 0 {
		p.gap()
		p.table([]string{"DISCOVERED", "PORT", "LOGGED IN", "DESCRIPTION"}, rows)
	}
	for _, port := range status.Discovery {
		if port.LastError != "" {
			p.gap()
			p.linef("Discovery on %s: %s", port.Port, port.LastError)
		}
	}
}
