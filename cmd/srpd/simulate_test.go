package main

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"
	"go.uber.org/zap"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/daemon"
	sim "srpd/internal/testing/simtarget"
	"srpd/reactor"
	"srpd/transport"
	"srpd/transport/ports"
)

// A simulation is a real daemon behind the real API, and a simulated target with two ports and two LUNs.
type simulation struct {
	loop   *reactor.Loop
	fabric *sim.Fabric
	target *sim.Target
	daemon *daemon.Daemon
	server *http.Server
}

type simulationKey struct{}

// scriptSimulate is "simulate start|stop|off|on|clone" or "simulate lun N". The daemon reads srpd.toml, and
// $PORT0 and $PORT1 are the target's strings.
func scriptSimulate(ts *testscript.TestScript, _ bool, args []string) {
	s := ts.Value(simulationKey{}).(*simulation)
	switch args[0] {
	case "start":
		ts.Check(s.start(ts.MkAbs(".")))
		ts.Setenv("PORT0", s.spec(0))
		ts.Setenv("PORT1", s.spec(1))
		ts.Defer(s.stop)
	case "stop":
		s.stop()
	case "off":
		s.loop.Call(s.target.Stop)
	case "on":
		s.loop.Call(s.target.Start)
	case "lun":
		n, err := strconv.Atoi(args[1])
		ts.Check(err)
		s.loop.Call(func() { s.addLUN(n) })
	case "clone": // Another target, at $CLONE, has a LUN with the name of LUN 0.
		s.loop.Call(func() {
			other := s.fabric.AddTarget(sim.TargetConfig{})
			other.AddLUN(0, lunConfig(0))
			ts.Setenv("CLONE", config.FormatTarget(other.Spec(0)))
		})
	default:
		ts.Fatalf("cannot simulate %s", args[0])
	}
}

func (s *simulation) addLUN(n int) {
	s.target.AddLUN(initiator.LUN(n), lunConfig(n))
}

func lunConfig(n int) sim.LUNConfig {
	return sim.LUNConfig{Serial: fmt.Sprint("lun", n), SizeBytes: 1 << 20}
}

func (s *simulation) spec(port int) string { return config.FormatTarget(s.target.Spec(port)) }

func startSimulation(t *testing.T, toml string) *simulation {
	dir, err := os.MkdirTemp("", "srpd") // The names of t.TempDir are too long for a socket.
	if err != nil {
		t.Fatal(err)
	}
	s := &simulation{}
	t.Cleanup(func() { s.stop(); _ = os.RemoveAll(dir) })
	if err := errors.Join(os.WriteFile(filepath.Join(dir, "srpd.toml"), []byte(toml), 0o600), s.start(dir)); err != nil {
		t.Fatal(err)
	}
	return s
}

// start lays dir out as a transcript's variables expect.
func (s *simulation) start(dir string) (err error) {
	socket, file := filepath.Join(dir, "run/c.sock"), filepath.Join(dir, "srpd.toml")
	s.daemon, err = daemon.Open(daemon.Options{
		Version: buildVersion(), StateDir: filepath.Join(dir, "state"), SocketDir: exportsDir(socket),
		ConfigCopy: filepath.Join(filepath.Dir(socket), "config.json"), Sysfs: ports.Sysfs(filepath.Join(dir, "sys")),
		Log: zap.NewNop(), LogLevel: zap.NewAtomicLevel(),
		LoadConfig: func() (*config.Config, error) { return config.Load(file) },
		NewDialer: func(loop *reactor.Loop) transport.Dialer {
			fabric := sim.NewFabric(loop)
			s.loop, s.fabric = loop, fabric
			loop.Call(func() {
				s.target = fabric.AddTarget(sim.TargetConfig{Ports: 2})
				s.addLUN(0)
				s.addLUN(1)
			})
			return fabric
		},
	})
	if err != nil {
		return err
	}
	l, err := control.Listen(socket)
	if err = errors.Join(err, s.daemon.Start()); err != nil {
		return err
	}
	server := &http.Server{Handler: control.Handler(s.daemon)}
	s.server = server
	go func() { _ = server.Serve(l) }()
	return nil
}

func (s *simulation) stop() {
	if s.server != nil {
		_ = s.server.Close()
		s.daemon.Stop()
		s.server = nil
	}
}

// scriptExpand is "expand FROM TO": it copies a file, with the script's variables put in.
func scriptExpand(ts *testscript.TestScript, _ bool, args []string) {
	ts.Check(os.MkdirAll(filepath.Dir(ts.MkAbs(args[1])), 0o755))
	ts.Check(os.WriteFile(ts.MkAbs(args[1]), []byte(os.Expand(ts.ReadFile(args[0]), ts.Getenv)), 0o600))
}

// scriptPick is "pick VARIABLE PATTERN": it sets a variable to the first group that matches in stdout.
func scriptPick(ts *testscript.TestScript, _ bool, args []string) {
	match := regexp.MustCompile(args[1]).FindStringSubmatch(ts.ReadFile("stdout"))
	if match == nil {
		ts.Fatalf("nothing matches %s", args[1])
	}
	ts.Setenv(args[0], match[1])
}

// scriptTwice is "twice ARGUMENT...": the first run must change something, and the second nothing.
func scriptTwice(ts *testscript.TestScript, _ bool, args []string) {
	for _, want := range []string{`"modified": true`, `"modified": false`} {
		ts.Check(ts.Exec("srpd", append([]string{"--json"}, args...)...))
		if !strings.Contains(ts.ReadFile("stdout"), want) {
			ts.Fatalf("the answer lacks %s", want)
		}
	}
}
