package daemon

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"srpd/config"
	"srpd/internal/control"
	"srpd/internal/discovery"
	sim "srpd/internal/testing/simtarget"
	"srpd/transport"
	"srpd/transport/ports"
)

func TestPathFollowsItsPortAndPartition(t *testing.T) {
	s := newSite(t, "[discovery]\nrules = ['d pkey=8003']")
	spec := s.target.NativeSpec(0)
	spec.Address.Port = transport.PortName{Device: "hca0", Number: 1}
	s.login(config.FormatTarget(spec))

	port := func(device string, guid transport.GUID) ports.Port {
		return ports.Port{InfiniBand: true, Endpoint: transport.Endpoint{
			Port: transport.PortName{Device: device, Number: 1}, GID: transport.NewGID(0xfe80<<48, guid),
		}}
	}
	type keys = []transport.PKey
	for _, step := range []struct {
		name  string
		local []ports.Port // The first finds the target.
		keys  keys
		want  string
	}{
		{"the GUID is learnt", []ports.Port{port("hca0", 0xa)}, keys{0xffff}, "ffff hca0:1@000000000000000a"},
		{"its partition is one of two", []ports.Port{port("hca0", 0xa)}, keys{0x8001, 0x7fff}, "ffff hca0:1@000000000000000a"},
		{"the rules deny the new one", []ports.Port{port("hca0", 0xa)}, keys{0x8003}, "ffff hca0:1@000000000000000a"},
		{"renamed, and moved", []ports.Port{port("ibp1", 0xa)}, keys{0x8003, 0x8001}, "8001 hca0:1@000000000000000a"},
		{"another takes the name", []ports.Port{port("hca0", 0xb), port("ibp1", 0xa)}, keys{0xffff}, "8001 hca0:1@000000000000000a"},
		{"the adapter is replaced", []ports.Port{port("hca0", 0xb)}, keys{0x8001}, "8001 hca0:1@000000000000000b"},
	} {
		found := discovery.Found{Target: spec, OtherPKeys: step.keys[1:]}
		a := &found.Target.Address
		a.Port, a.PortGUID, a.PKey = step.local[0].Port, step.local[0].GID.GUID(), step.keys[0]
		s.gate.Lock()
		s.model.update(func(e *edit) {
			e.follow(step.local, []discovery.Found{found})
			now := e.targets[0].paths[0].spec.Address
			if got := now.PKey.String() + " " + now.LocalPort(); got != step.want {
				t.Errorf("%s: got %s, want %s", step.name, got, step.want)
			}
		})
		s.gate.Unlock()
	}
}

func TestFailedLoginLeavesAConfiguredTargetLoggedOut(t *testing.T) {
	s := newSite(t, "")
	s.reload("[[target]]\nname = 'b'\npaths = ['PORT0']")
	s.await("b config up up; first up up; second up up")
	s.must(s.logout("b", false))
	s.loop.Call(s.target.Stop)
	_, err := s.Login(t.Context(), control.LoginRequest{Target: "b"})
	s.wantError(err, control.CodeFailed, "nothing listens")
	if left := s.summary(); left != "" {
		t.Errorf("the login left %s", left)
	}
}

func TestRememberedLoginKeepsTheZeroIDOnIWARP(t *testing.T) {
	s := newSite(t, "")
	s.before = func() { s.target.Port(0).Local.GID = transport.GID{2, 0, 0, 0, 0, 7} }
	const own = "0200000000070000"
	wantID := func(when, want string) {
		t.Helper()
		s.eventually("the login", func() bool { return s.status().Targets[0].State == control.TargetUp })
		var login sim.Login
		s.loop.Call(func() { login = s.target.Port(0).LastLogin })
		if got := login.Initiator.String(); got != strings.Repeat("0", 32-len(want))+want {
			t.Errorf("%s: logged in as %s", when, got)
		}
	}
	restart := func() { s.stop(); s.start() }
	restart()
	s.login(s.specs[0])
	restart()
	wantID("a new login, after a restart", own)

	s.stop()
	stored, err := os.ReadFile(s.stateFile("state.json"))
	s.must(err)
	s.must(os.WriteFile(s.stateFile("state.json"), regexp.MustCompile(`,\s*"own_id": ?true`).ReplaceAll(stored, nil), 0o600))
	s.start()
	wantID("the login of an earlier version", "")
	restart()
	wantID("after another restart", "")
}
