//go:build rig

package rig_test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"srpd/internal/control"
	"srpd/internal/testing/rig"
)

// neverByTimer leaves only traps and port events to prompt a scan.
const neverByTimer = `interval = "1h"`

// A daemon is "srpd daemon" on the rig's host.
type daemon struct {
	subnet
	dir string
	pid int
}

type daemonOptions struct {
	discovery string // The config's [discovery] section.
	shims     []rig.Shim
	env       []string
}

func (s subnet) startDaemon(opts daemonOptions) daemon {
	s.Helper()
	dir, err := os.MkdirTemp("", "srpd") // Short enough for a socket.
	s.must(err)
	d := daemon{subnet: s, dir: dir}
	s.must(os.WriteFile(d.path("srpd.toml"), []byte("[discovery]\n"+opts.discovery+"\n"), 0o600))
	log, err := os.Create(d.path("log"))
	s.must(err)
	defer log.Close()
	cmd, err := s.Command(opts.shims, srpd, "daemon", "--config", d.path("srpd.toml"), "--socket", d.path("socket"), "--state-dir", d.path("state"))
	s.must(err)
	cmd.Env, cmd.Stdout, cmd.Stderr = append(cmd.Env, opts.env...), log, log
	s.must(cmd.Start())
	d.pid = cmd.Process.Pid
	s.Cleanup(func() {
		defer time.AfterFunc(20*time.Second, func() { _ = cmd.Process.Signal(syscall.SIGQUIT) }).Stop()
		_ = cmd.Process.Signal(syscall.SIGTERM)
		if err := cmd.Wait(); err != nil || s.Failed() {
			s.Errorf("the daemon ended with %v. Its log:\n%s", cmd.ProcessState, d.log())
		}
		os.RemoveAll(dir)
	})
	await(s, "the daemon", func() bool { _, _, err := s.run(srpd, "list", "--socket", d.path("socket")); return err == nil })
	return d
}

func (d daemon) path(name string) string { return filepath.Join(d.dir, name) }

func (d daemon) log() string {
	text, _ := os.ReadFile(d.path("log"))
	return string(text)
}

func (d daemon) ask(command string) (status control.Status) {
	d.Helper()
	d.must(json.Unmarshal([]byte(d.output(srpd, command, "--json", "--socket", d.path("socket"))), &status))
	return status
}

func isTarget(spec string, target int) bool {
	return strings.Contains(spec, fmt.Sprintf("ioc_guid=%016x", rig.TargetGUID(target)))
}

func (d daemon) awaitSeen(target int, want bool) time.Duration {
	d.Helper()
	return await(d, fmt.Sprintf("target %d to be listed: %t", target, want), func() bool {
		return want == slices.ContainsFunc(d.ask("list").Discovered, func(f control.Discovered) bool { return isTarget(f.Spec, target) })
	})
}

func (d daemon) awaitPort(what string, holds func(control.DiscoveryPort) bool) {
	d.Helper()
	await(d, what, func() bool { return slices.ContainsFunc(d.ask("list").Discovery, holds) })
}

func (d daemon) awaitScans(n uint64) {
	d.Helper()
	d.awaitPort("a scan", func(p control.DiscoveryPort) bool { return p.Scans >= n })
}

func (s subnet) setStopped(target int, stopped bool) {
	s.Change(target, func(t *rig.Target) { t.Stopped = stopped })
}

func TestNewTargetIsSeenWithinTwoSeconds(t *testing.T) {
	// Half are started (trap 144) and half are plugged in (trap 64), while three ports stay silent.
	// They are spread over the switches, since opensm ignores a switch that sends ten traps in a row.
	const rounds, spacing = 20, 6
	targets := append(many(rounds*spacing, rig.Target{}), many(3, rig.Target{Silent: true})...)
	for i := 0; i < rounds; i += 2 {
		targets[i*spacing].Stopped = true
	}
	s := start(t, rig.Options{Targets: targets})
	d := s.startDaemon(daemonOptions{discovery: neverByTimer})
	const ordinary = rounds*spacing - rounds
	d.awaitPort("the first scan", func(p control.DiscoveryPort) bool { return p.Targets == ordinary+rounds/2 })
	for i := 1; i < rounds; i += 2 {
		s.SetLink(i*spacing, false)
	}
	d.awaitPort("trap 65", func(p control.DiscoveryPort) bool { return p.Targets == ordinary })
	// opensm may still be waiting for the ports that left during its sweep. This is not srpd's time.
	s.SetLink(2, false)
	d.awaitSeen(2, false)
	s.SetLink(2, true)
	d.awaitSeen(2, true)

	var slowest time.Duration
	for i := 0; i < rounds*spacing; i += spacing {
		if targets[i].Stopped {
			s.setStopped(i, false)
		} else {
			s.SetLink(i, true)
		}
		slowest = max(slowest, d.awaitSeen(i, true))
	}
	t.Logf("the slowest of %d took %v", rounds, slowest)
	if slowest > 2*time.Second {
		t.Fail()
	}
	s.setStopped(0, true)
	d.awaitSeen(0, false)
	d.awaitPort("the silent ports", func(p control.DiscoveryPort) bool {
		return p.Traps && p.SilentPorts == 3 && p.Targets == rounds*spacing-1
	})
}

func TestBurstOfTrapsLosesNoTarget(t *testing.T) {
	const targets = 300
	s := start(t, rig.Options{Targets: many(targets, rig.Target{Stopped: true, Delay: 20 * time.Millisecond})})
	d := s.startDaemon(daemonOptions{discovery: neverByTimer})
	d.awaitScans(1)
	for i := range targets {
		s.setStopped(i, false)
	}
	d.awaitPort("every target", func(p control.DiscoveryPort) bool { return p.Targets == targets })
	if n := strings.Count(d.log(), "\n"); n > 40 {
		t.Errorf("the log has %d lines", n)
	}
}

func TestTimerAloneIsEnough(t *testing.T) {
	s := start(t, rig.Options{Targets: []rig.Target{{Silent: true}, {Stopped: true}}})
	d := s.startDaemon(daemonOptions{discovery: `interval = "1s"`, env: []string{"SRPD_RIG_REPORTS_TAKEN=1"}})
	await(t, "the lack of traps", func() bool { return strings.Contains(d.log(), "no traps") })
	s.setStopped(1, false)
	d.awaitSeen(1, true)
	s.SetLink(1, false)
	d.awaitSeen(1, false)
	if d.ask("list").Discovery[0].Traps || strings.Count(d.log(), "no traps") != 1 {
		t.Error("the lack of traps should show in the status, and once in the log")
	}
}

func TestRescanFindsWhatNoTrapAnnounces(t *testing.T) {
	both := []uint16{0xffff, 0x8001}
	s := start(t, rig.Options{HostPKeys: both, SecondPort: true, Targets: []rig.Target{{PKeys: both}}})
	d := s.startDaemon(daemonOptions{discovery: neverByTimer})
	d.awaitSeen(0, true)
	s.Change(0, func(t *rig.Target) { t.Services = 3 })
	found := d.ask("rescan").Discovered
	names := map[string]int{}
	for _, f := range found {
		names[f.Name]++
	}
	if len(found) != 6 || len(names) != 3 {
		t.Errorf("want 3 services, once from each of 2 ports whatever the partitions; got %+v", found)
	}
}

func TestManagerFailover(t *testing.T) {
	s := start(t, rig.Options{Targets: []rig.Target{{}, {Stopped: true}, {Stopped: true}}})
	d := s.startDaemon(daemonOptions{discovery: neverByTimer})
	d.awaitScans(1)
	s.StopManager()
	s.setStopped(1, false) // Its trap goes nowhere.
	d.awaitSeen(0, true)
	s.must(s.MoveManager())
	d.awaitSeen(1, true)
	s.setStopped(2, false) // This trap comes from the new manager.
	d.awaitSeen(2, true)
	d.awaitSeen(0, true)
}

// sysfs looks the same after such a restart. Only the port's event tells of it.
func TestManagerRestartsAtTheSameLID(t *testing.T) {
	s := start(t, rig.Options{Targets: many(2, rig.Target{Stopped: true})})
	d := s.startDaemon(daemonOptions{discovery: neverByTimer, shims: []rig.Shim{rig.Verbs}})
	d.awaitScans(1)
	s.StopManager()
	s.setStopped(0, false)
	s.must(s.StartManager())
	d.awaitSeen(0, true)
	s.setStopped(1, false)
	d.awaitSeen(1, true)
}

func TestLocalPortComesAndGoes(t *testing.T) {
	s := start(t, rig.Options{Targets: []rig.Target{{}}})
	s.must(s.SetPresent(false))
	d := s.startDaemon(daemonOptions{discovery: neverByTimer})
	var files []int
	for _, set := range []func(bool){func(b bool) { s.must(s.SetPresent(b)) }, s.SetHostLink} {
		s.must(s.SetPresent(true))
		d.awaitSeen(0, true)
		set(false)
		d.awaitSeen(0, false)
		set(true)
		d.awaitSeen(0, true)
		open, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", d.pid))
		s.must(err)
		files = append(files, len(open))
	}
	// The connection of the last "srpd list" may not be closed yet.
	if lines := strings.Count(d.log(), "\n"); lines > 20 || files[1] > files[0]+1 {
		t.Errorf("%d lines of log, and open files went from %d to %d", lines, files[0], files[1])
	}
}

func TestAutomaticLoginFollowsTheRules(t *testing.T) {
	s := start(t, rig.Options{Targets: []rig.Target{{}, {}, {}, {Stopped: true}}})
	off := s.startDaemon(daemonOptions{discovery: neverByTimer, env: []string{"SRPD_RIG_REPORTS_TAKEN=1"}})

	rules := filepath.Join(t.TempDir(), "srp_daemon.conf")
	s.must(os.WriteFile(rules, fmt.Appendf(nil, "a ioc_guid=%x,queue_size=17\r\n  a ioc_guid=0x%x # late\r\nd", rig.TargetGUID(1), rig.TargetGUID(3)), 0o600))
	d := s.startDaemon(daemonOptions{discovery: fmt.Sprintf("%s\nauto_login = true\nrules = [\"a ioc_guid=%x\"]\nrules_file = %q", neverByTimer, rig.TargetGUID(0), rules)})
	specs := func() (all []string) {
		for _, target := range d.ask("list").Targets {
			if target.Origin != control.OriginDiscovery || len(target.Paths) != 1 {
				t.Fatalf("got %+v", target)
			}
			all = append(all, target.Paths[0].Spec)
		}
		slices.Sort(all)
		return all
	}
	await(t, "two logins", func() bool { return len(specs()) == 2 })
	s.setStopped(3, false)
	await(t, "a third login", func() bool { return len(specs()) == 3 })
	got := specs()
	if !isTarget(got[0], 0) || !isTarget(got[1], 1) || !isTarget(got[2], 3) ||
		strings.Contains(got[0], "queue_size") || !strings.Contains(got[1], "queue_size=17") {
		t.Errorf("logged in to %q", got)
	}

	if status := off.ask("rescan"); len(status.Discovered) < 3 || len(status.Targets) != 0 {
		t.Errorf("without auto_login: %+v", status)
	}
}
