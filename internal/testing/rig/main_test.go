//go:build rig

package rig_test

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"srpd/internal/testing/rig"
)

// srpd is the binary under test.
var srpd string

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "srpd-rig")
	if err != nil {
		panic(err)
	}
	// Under GOFLAGS=-race, every command would otherwise take a second to exit.
	os.Setenv("GORACE", "atexit_sleep_ms=0")
	srpd = filepath.Join(dir, "srpd")
	code := 1
	if said, err := exec.Command("go", "build", "-o", srpd, "srpd/cmd/srpd").CombinedOutput(); err != nil {
		fmt.Printf("build srpd: %v\n%s", err, said)
	} else {
		code = m.Run()
	}
	os.RemoveAll(dir)
	os.Exit(code)
}

// A subnet is a rig whose failures end the test.
type subnet struct {
	testing.TB
	*rig.Rig
}

func start(t testing.TB, opts rig.Options) subnet {
	t.Helper()
	r, err := rig.Start(opts)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(r.Close)
	return subnet{t, r}
}

func (s subnet) must(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

func (s subnet) command(name string, args ...string) *exec.Cmd {
	s.Helper()
	var shims []rig.Shim
	if name == "ibsrpdm" {
		shims = append(shims, rig.Verbs)
	}
	cmd, err := s.Command(shims, name, args...)
	s.must(err)
	return cmd
}

func (s subnet) run(name string, args ...string) (stdout, stderr string, err error) {
	var out, said bytes.Buffer
	cmd := s.command(name, args...)
	cmd.Stdout, cmd.Stderr = &out, &said
	err = cmd.Run()
	return out.String(), said.String(), err
}

// output is that of a command that succeeds without complaint.
func (s subnet) output(name string, args ...string) string {
	s.Helper()
	stdout, stderr, err := s.run(name, args...)
	if err != nil || stderr != "" {
		s.Fatalf("%s %s: %v\n%s", name, args, err, stderr)
	}
	return stdout
}

func many(n int, t rig.Target) []rig.Target {
	targets := make([]rig.Target, n)
	for i := range targets {
		targets[i] = t
	}
	return targets
}

// line is what -c should print for an ordinary target's first service.
func line(target int, pkey uint16) string {
	guid := rig.TargetGUID(target)
	return fmt.Sprintf("id_ext=%016x,ioc_guid=%016x,dgid=fe80000000000000%016x,pkey=%04x,service_id=%016x\n",
		0x2<<60|guid, guid, guid+1, pkey, 0x5<<60|guid)
}

// editing changes the replies for one attribute.
func editing(attribute uint16, edit func(reply []byte) []byte) rig.Target {
	return rig.Target{Mangle: func(a uint16, reply []byte) []byte {
		if a == attribute {
			return edit(reply)
		}
		return reply
	}}
}

// putting overwrites part of an attribute.
func putting(attribute uint16, offset int, text string) rig.Target {
	return editing(attribute, func(reply []byte) []byte { copy(reply[64+offset:], text); return reply })
}

func wantIn(t testing.TB, text string, words ...string) {
	t.Helper()
	for _, word := range words {
		if !strings.Contains(text, word) {
			t.Errorf("no %q in:\n%s", word, text)
		}
	}
}
