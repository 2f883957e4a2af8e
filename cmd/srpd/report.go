package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"srpd/config"
	"srpd/internal/events"
)

const (
	// kernelLines is how many of those that concern RDMA and NBD go into a report.
	kernelLines = 500
	// inspectedDevices are few, since each may wait for a target that is away.
	inspectedDevices = 2
)

var kernelTopics = regexp.MustCompile(`(?i)nbd|ublk|rdma|infiniband|\bib_|\bsrp|mlx|rxe|hfi1|bnxt_re|blocked for more|iommu|dmar`)

func newReportCommand(g *globals) *cobra.Command {
	var configFile string
	cmd := &cobra.Command{
		Use:   "report [FILE]",
		Short: "Gather what a bug report needs into one file",
		Long: `Write one text file with the versions, the adapters and their counters, the config,
what doctor, list, trace, discover and events print, the daemon's last crash, and the
kernel's messages about RDMA and NBD.
It holds addresses, serials and mount points, but no data from the disks. It works
with no daemon, and says what it could not gather. FILE must not exist.`,
		Example: "  sudo srpd report",
		Args:    takesArgs(0, 1, "at most one file"),
		RunE: func(cmd *cobra.Command, args []string) error {
			name := append(args, time.Now().Format("srpd-report-20060102-150405.txt"))[0]
			file, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
			if err != nil {
				return fmt.Errorf("write the report: %w", err)
			}
			r := &report{cmd: cmd, g: g}
			r.gather(configFile)
			_, err = file.Write(r.buf.Bytes())
			if err = errors.Join(err, file.Close()); err != nil {
				return fmt.Errorf("write the report: %w", err)
			}
			return showResult(cmd, g, reportResult{name}, func(p *page) { p.linef("Wrote %s. Read it before you send it.", name) })
		},
	}
	addConfigFlag(cmd, &configFile)
	return cmd
}

type reportResult struct {
	File string `json:"file"`
}

// A report is a page, so that whatever a target or a file says stays text.
type report struct {
	page
	cmd *cobra.Command
	g   *globals
}

func (r *report) section(title, body string, err error) {
	r.gap()
	r.linef("== %s", title)
	for line := range strings.Lines(body) {
		r.linef("%s", strings.TrimRight(strings.ReplaceAll(line, "\t", " "), "\r\n"))
	}
	if err != nil {
		r.linef("(%v)", err)
	}
}

// run adds what another command prints.
func (r *report) run(args ...string) {
	var out bytes.Buffer
	root := newRootCommand()
	root.SetOut(&out)
	root.SetErr(&out)
	root.SetArgs(append([]string{"--socket", r.g.socket, "--state-dir", r.g.stateDir}, args...))
	ctx, cancel := context.WithTimeout(r.cmd.Context(), statusTimeout)
	defer cancel()
	err := root.ExecuteContext(ctx)
	r.section("srpd "+strings.Join(args, " "), out.String(), err)
}

func (r *report) file(name string) {
	data, err := os.ReadFile(name)
	r.section(name, string(data), err)
}

func (r *report) attributes(title string, patterns ...string) {
	var lines strings.Builder
	for _, pattern := range patterns {
		names, _ := filepath.Glob(filepath.Join(string(r.g.sysfs), pattern))
		for _, name := range names {
			if value, err := os.ReadFile(name); err == nil {
				fmt.Fprintf(&lines, "%s: %s\n", name, bytes.TrimSpace(value))
			}
		}
	}
	r.section(title, lines.String(), nil)
}

func (r *report) gather(configFile string) {
	r.linef("srpd report of %s", time.Now().Format(time.RFC3339))
	r.run("version")
	for _, name := range []string{"/proc/version", "/etc/os-release", configFile} {
		r.file(name)
	}
	dropIns, _ := config.DropIns(configFile) // doctor says why not.
	for _, name := range dropIns {
		r.file(name)
	}
	r.run("doctor", "--config", configFile)
	r.run("identity")
	const adapter, port = "class/infiniband/*/", "class/infiniband/*/ports/*/"
	r.attributes("adapters", adapter+"fw_ver", adapter+"hca_type", adapter+"board_id", adapter+"device/uevent", port+"state", port+"phys_state",
		port+"rate", port+"link_layer", port+"lid", port+"sm_lid", port+"pkeys/[0-7]", port+"gids/[0-7]", port+"counters/*", port+"hw_counters/*")
	r.attributes("kernel devices", "module/nbd/parameters/*", "block/nbd*/backend", "block/nbd*/inflight",
		"module/ublk_drv/parameters/*", "block/ublkb*/inflight")
	r.run("list")
	r.run("list", "--json")
	status, _ := r.g.status(r.cmd.Context()) // list has said why not.
	for _, t := range status.Targets {
		r.run("trace", t.Name)
	}
	for _, d := range status.Devices[:min(len(status.Devices), inspectedDevices)] {
		r.run("inspect", d.ID)
	}
	r.run("discover", "--json")
	r.run("events")
	for _, name := range events.History(r.g.stateDir).Crashes() {
		if info, err := os.Stat(name); err == nil && info.Size() > 0 {
			data, err := os.ReadFile(name)
			r.section("crash of "+info.ModTime().Format(time.RFC3339), string(data), err)
		}
	}
	r.kernelLog()
}

func (r *report) kernelLog() {
	buf := make([]byte, 4<<20)
	n, err := unix.Klogctl(unix.SYSLOG_ACTION_READ_ALL, buf)
	lines := slices.DeleteFunc(slices.Collect(strings.Lines(string(buf[:max(n, 0)]))), func(l string) bool { return !kernelTopics.MatchString(l) })
	r.section("kernel log", strings.Join(lines[max(len(lines)-kernelLines, 0):], ""), err)
}
