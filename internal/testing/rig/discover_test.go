//go:build rig

package rig_test

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"

	"srpd/config"
	"srpd/internal/testing/rig"
)

func sameAsIbsrpdm(s subnet, wantLines int) {
	s.Helper()
	want := s.output("ibsrpdm", "-c")
	if n := strings.Count(want, "\n"); n != wantLines {
		s.Fatalf("ibsrpdm printed %d lines, want %d", n, wantLines)
	}
	if diff := cmp.Diff(want, s.output(srpd, "discover", "-c")); diff != "" {
		s.Errorf("-ibsrpdm +srpd:\n%s", diff)
	}
}

func TestListEqualsIbsrpdm(t *testing.T) {
	targets := slices.Concat(many(100, rig.Target{Controllers: 3, Services: 5}), []rig.Target{
		{Controllers: 255},
		{Services: 255},
		{Topspin: true},
		putting(rig.AttrProfile, 28, "\xff\x00"),
		putting(rig.AttrProfile, 44, "\x00\x00\x03\xe4"),
		putting(rig.AttrServices, 0, "SRP.T10:2005C0FFEE0046A1:suffix"),
		putting(rig.AttrServices, 0, "SRP.T10:46a1\x00"),
		{Stopped: true},
		putting(rig.AttrServices, 0, "Ethernet gateway\x00"),
		putting(rig.AttrUnitInfo, 4, "\x0f"),
	})
	for name, noMaskMatch := range map[string]bool{"by capability bit": false, "one by one": true} {
		t.Run(name, func(t *testing.T) {
			s := start(t, rig.Options{Targets: targets, NoMaskMatch: noMaskMatch})
			const lines = 100*3*5 + 2*255 + 5
			sameAsIbsrpdm(s, lines)
			// With ib_srp loaded, ibsrpdm adds a limit for targets that take only small messages.
			s.must(s.WriteSysfs(map[string]string{
				"module/ib_srp/parameters/use_imm_data": "Y", "module/ib_srp/parameters/max_imm_data": "8192",
			}))
			sameAsIbsrpdm(s, lines)
			wantIn(t, s.output(srpd, "discover", "-c"), ",io_class=ff00\n", ",max_it_iu_size=996\n")
		})
	}
}

func TestEveryPartitionGetsALineAsInIbsrpdm(t *testing.T) {
	both := []uint16{0xffff, 0x8001}
	sameAsIbsrpdm(start(t, rig.Options{HostPKeys: both, Targets: many(4, rig.Target{PKeys: both, Services: 2})}), 16)
}

func TestTargetOnlyInAnotherPartition(t *testing.T) {
	// Two limited members of the default partition cannot talk in it.
	s := start(t, rig.Options{HostPKeys: []uint16{0x8001, 0x7fff}, Targets: []rig.Target{
		{}, {PKeys: []uint16{0x7fff, 0x8001}}, {PKeys: []uint16{0x7fff, 0x8002}},
	}})
	if diff := cmp.Diff(line(0, 0x7fff)+line(1, 0x8001), s.output(srpd, "discover", "-c")); diff != "" {
		t.Error(diff)
	}
}

func TestSilentPortsHideNoOther(t *testing.T) {
	targets, want := many(200, rig.Target{}), ""
	for i := range targets {
		if targets[i].Silent = i == 0 || i == 77 || i == 199; !targets[i].Silent {
			want += line(i, 0xffff)
		}
	}
	s := start(t, rig.Options{Targets: targets})
	const runs = 10
	failures := make(chan string, runs)
	for range runs {
		cmd := s.command(srpd, "discover", "-c", "--timeout", "2s")
		go func() {
			var stderr strings.Builder
			cmd.Stderr = &stderr
			stdout, err := cmd.Output()
			// On a busy machine a healthy port can be slow enough to be printed out of turn.
			got := strings.Join(slices.Sorted(strings.Lines(string(stdout))), "")
			if err != nil || got != want || strings.Count(stderr.String(), "no answer") != 3 || !strings.Contains(stderr.String(), "(LID 80)") {
				failures <- fmt.Sprintf("%v, %d targets\n%s", err, strings.Count(got, "\n"), &stderr)
			} else {
				failures <- ""
			}
		}()
	}
	for range runs {
		if failure := <-failures; failure != "" {
			t.Error(failure)
		}
	}
}

func TestSilentPortsDelayNoOther(t *testing.T) {
	// More of them than a sweep asks at once, and all ahead of the one that answers.
	s := start(t, rig.Options{Targets: append(many(300, rig.Target{Silent: true}), rig.Target{})})
	cmd := s.command(srpd, "discover", "-c", "--timeout", "10m")
	stdout, err := cmd.StdoutPipe()
	s.must(err)
	s.must(cmd.Start())
	defer func() { _ = cmd.Process.Kill(); _ = cmd.Wait() }()
	defer time.AfterFunc(time.Minute, func() { _ = cmd.Process.Kill() }).Stop()
	if got, _ := bufio.NewReader(stdout).ReadString('\n'); got != line(300, 0xffff) {
		t.Errorf("got %q before the silent ports timed out", got)
	}
}

func TestSlowLossyAndBusyTargetsAreFound(t *testing.T) {
	var lost, refused int
	s := start(t, rig.Options{Targets: []rig.Target{
		{Delay: 600 * time.Millisecond},
		editing(rig.AttrProfile, func(reply []byte) []byte {
			if lost++; lost == 1 {
				return nil
			}
			return reply
		}),
		editing(rig.AttrServices, func(reply []byte) []byte {
			if refused++; refused < 3 {
				reply[5] = 1
				clear(reply[24:])
			}
			return reply
		}),
	}})
	got := slices.Sorted(strings.Lines(s.output(srpd, "discover", "-c")))
	if diff := cmp.Diff([]string{line(0, 0xffff), line(1, 0xffff), line(2, 0xffff)}, got); diff != "" {
		t.Error(diff)
	}
}

func wantPrintable(t *testing.T, text string) {
	t.Helper()
	if strings.ContainsFunc(text, func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) || r == unicode.ReplacementChar }) {
		t.Errorf("unprintable output: %q", text)
	}
}

func TestOddTargetsAreDroppedWithAReason(t *testing.T) {
	cases := []struct {
		target rig.Target
		reason string
		found  bool
	}{
		{editing(rig.AttrUnitInfo, func(r []byte) []byte { return r[:20] }), "too few for a header", false},
		{editing(rig.AttrProfile, func(r []byte) []byte { return r[:100] }), "100 bytes where 192 are needed", false},
		{editing(rig.AttrServices, func(r []byte) []byte { return append(r, make([]byte, 9000)...) }), "more than one datagram", false},
		{editing(rig.AttrUnitInfo, func(r []byte) []byte { r[17] = 0x11; return r }), "asked for attribute 0x10", false},
		{editing(rig.AttrUnitInfo, func(r []byte) []byte { r[1] = 9; return r }), "do not fit the request", false},
		{editing(rig.AttrUnitInfo, func(r []byte) []byte { r[5] = 2; return r }), "redirected", false},
		{editing(rig.AttrUnitInfo, func(r []byte) []byte { r[5] = 1; return r }), "busy", false},
		{putting(rig.AttrProfile, 0, "\x00\x00\x00\x00\x00\x00\x00\x00"), "GUID 0000000000000000", false},
		{putting(rig.AttrServices, 8, strings.Repeat("1", 32)), "does not end in a NUL", false},
		{putting(rig.AttrServices, 8, "1,dest=192.0.2.9"), "no hex number", false},
		{putting(rig.AttrServices, 8, "\x1b[2J\n\xff"), `\x1b[2J\n\xff`, false},
		{putting(rig.AttrProfile, 64, strings.Repeat("x", 64)), "dropped its description", true},
		{putting(rig.AttrProfile, 64, "\x1b]0;title\a\r\n\u202e\x9b\x00"), "", true},
		{putting(rig.AttrUnitInfo, 4, "\x11"), "controller 2: invalid field", true},
	}
	var targets []rig.Target
	for _, c := range cases {
		targets = append(targets, c.target)
	}
	s := start(t, rig.Options{Targets: targets})
	stdout, stderr, err := s.run(srpd, "discover", "-c")
	s.must(err)
	for i, c := range cases {
		if strings.Contains(stdout, fmt.Sprintf("%016x", rig.TargetGUID(i)+1)) != c.found {
			t.Errorf("case %d: found is not %t", i, c.found)
		}
		if c.reason != "" && !slices.ContainsFunc(strings.Split(stderr, "\n"), func(l string) bool {
			return strings.Contains(l, fmt.Sprintf("(LID %d)", i+3)) && strings.Contains(l, c.reason)
		}) {
			t.Errorf("case %d: no %q in:\n%s", i, c.reason, stderr)
		}
	}
	for _, format := range []string{"-c", "--json", "--timeout=5s"} {
		stdout, stderr, err := s.run(srpd, "discover", format)
		s.must(err)
		wantPrintable(t, stdout+stderr)
	}
}

func TestNoiseHarmsNoHealthyTarget(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	noisy := rig.Target{Controllers: 2, Services: 6, Mangle: func(_ uint16, reply []byte) []byte {
		for range random.IntN(40) {
			reply[24+random.IntN(232)] = byte(random.Uint32())
		}
		return reply
	}}
	s := start(t, rig.Options{Targets: append(many(60, noisy), rig.Target{})})
	stdout, stderr, err := s.run(srpd, "discover", "-c")
	s.must(err)
	wantIn(t, stdout, line(60, 0xffff))
	wantPrintable(t, stdout+stderr)
}

func TestTableJSONAndChoiceOfPort(t *testing.T) {
	s := start(t, rig.Options{SecondPort: true, Targets: []rig.Target{putting(rig.AttrProfile, 28, "\xff\x00")}})
	var result struct {
		Targets []struct{ Name, Spec, Port, Description string }
	}
	s.must(json.Unmarshal([]byte(s.output(srpd, "discover", "--json")), &result))
	if len(result.Targets) != 2 {
		t.Fatalf("got %+v, want a way from each port", result)
	}
	for i, found := range result.Targets {
		target, _, err := config.ParseTarget(found.Spec)
		s.must(err)
		if port := fmt.Sprintf("ibsim%d:1", i); found.Port != port || target.Address.Port.String() != port ||
			found.Name != result.Targets[0].Name || found.Description != "rig target t0" ||
			!target.OldIOClass || target.MaxIUBytes != 8260 || uint64(target.InitiatorExt) != rig.TargetGUID(0)+1 {
			t.Errorf("got %+v", found)
		}
	}

	want := "NAME          PORT      TARGET PORT       PKEY  ID_EXT            DESCRIPTION\n" +
		result.Targets[0].Name + "  ibsim1:1  0002c90300030001  ffff  2002c90300030000  rig target t0\n"
	for _, args := range [][]string{{"-d", "ibsim1"}, {"-d", "ibsim1:1"}, {"-d", "ibsim1", "-p", "1"}, {"-d", "/dev/infiniband/umad1"}} {
		if diff := cmp.Diff(want, s.output(srpd, append([]string{"discover"}, args...)...)); diff != "" {
			t.Errorf("%s:\n%s", args, diff)
		}
	}

	s.SetHostLink(false)
	await(t, "the link to go down", func() bool {
		stdout, stderr, err := s.run(srpd, "discover", "-t", "100ms")
		return err == nil && stdout == want && stderr == "warning: ibsim0:1: the link is down\n"
	})
}

func TestEachLackHasItsOwnMessage(t *testing.T) {
	s := start(t, rig.Options{Targets: []rig.Target{{Stopped: true}}})
	refused := func(args string, words ...string) {
		t.Helper()
		stdout, stderr, err := s.run(srpd, strings.Fields("discover "+args)...)
		if err == nil || stdout != "" || strings.Count(stderr, "\n") != 1 {
			t.Errorf("%s: %v\n%s%s", args, err, stdout, stderr)
		}
		wantIn(t, stderr, words...)
	}
	if _, stderr, err := s.run(srpd, "discover"); err != nil || !strings.Contains(stderr, "No SRP target answered") {
		t.Errorf("an empty subnet: %v, %s", err, stderr)
	}
	refused("-d mlx5_9", "no such port", "ibsim0:1")
	refused("-p 2", "no such port")
	s.StopManager()
	refused("-t 100ms", "no subnet manager answers at LID 1")
	s.must(os.Remove(filepath.Join(s.Sysfs(), "class/infiniband_mad/abi_version")))
	refused("", "modprobe ib_umad")
	s.must(s.WriteSysfs(map[string]string{"devices/ibsim0/ports/1/link_layer": "Ethernet"}))
	refused("", "only Ethernet (ibsim0:1)", "dest=ADDRESS:PORT")
	s.must(s.SetPresent(false))
	refused("", "no RDMA device", "dest=ADDRESS:PORT")
}

func TestProgressShowsOnATerminal(t *testing.T) {
	s := start(t, rig.Options{Targets: []rig.Target{{}, {Silent: true}}})
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	s.must(err)
	defer master.Close()
	s.must(unix.IoctlSetPointerInt(int(master.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetInt(int(master.Fd()), unix.TIOCGPTN)
	s.must(err)
	terminal, err := os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	s.must(err)
	cmd := s.command(srpd, "discover", "-c", "-t", "2s")
	cmd.Env, cmd.Stderr = append(cmd.Env, "TERM=xterm"), terminal
	stdout, err := cmd.Output()
	terminal.Close()
	shown, _ := io.ReadAll(master) // It ends in EIO.
	if err != nil || string(stdout) != line(0, 0xffff) {
		t.Errorf("%v: %s", err, stdout)
	}
	wantIn(t, string(shown), "1 of 2 ports done", "\r\x1b[Kwarning:")
}

// await polls, and returns how long that took. Its limit only ends a test that has hung.
func await(t testing.TB, what string, holds func() bool) time.Duration {
	t.Helper()
	began := time.Now()
	for !holds() {
		if time.Since(began) > 30*time.Second {
			t.Fatal("gave up waiting for", what)
		}
		time.Sleep(10 * time.Millisecond)
	}
	return time.Since(began)
}
