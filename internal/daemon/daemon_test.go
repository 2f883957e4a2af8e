package daemon

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"srpd/internal/control"
	"srpd/internal/export/socket"
	sim "srpd/internal/testing/simtarget"
	"srpd/nbd"
)

const (
	onePath  = "a login up up; first up up; second up up"
	twoPaths = "a login up up up; first up up up; second up up up"
)

func loggedIn(t *testing.T, toml string, ports ...int) *site {
	t.Parallel()
	s := newSite(t, toml)
	for _, port := range ports {
		_, err := s.Login(t.Context(), control.LoginRequest{Target: s.specs[port], Name: "a"})
		s.must(err)
	}
	return s
}

func (s *site) logout(name string, force bool) error {
	_, err := s.Logout(s.Context(), control.LogoutRequest{Target: name, Force: force})
	return err
}

func (s *site) reload(toml string) control.ReloadResult {
	s.Helper()
	s.configure(toml)
	r, err := s.Reload(s.Context())
	s.must(err)
	return r
}

func (s *site) dials() (n int) {
	s.loop.Call(func() { n = s.fabric.Dials() })
	return n
}

func TestRepeatedAndConcurrentLoginsShareEverything(t *testing.T) {
	s := loggedIn(t, "")
	results := make([]control.LoginResult, 8)
	var all sync.WaitGroup
	for i := range results {
		all.Go(func() { results[i], _ = s.Login(t.Context(), control.LoginRequest{Target: s.specs[i%2], Name: "a"}) })
	}
	all.Wait()
	s.await(twoPaths)
	for _, r := range append(results, s.login("a")) {
		if len(r.Devices) != 2 || r.Devices[0].Serial != "first" || r.Devices[1].Path != results[0].Devices[1].Path {
			t.Fatalf("got %+v", r.Devices)
		}
	}
	if s.dials() != 2 {
		t.Fatalf("%d dials", s.dials())
	}
	_, err := s.Login(t.Context(), control.LoginRequest{Target: "a", ReadOnly: true})
	s.wantError(err, control.CodeInvalid, "logged in for writing")
}

func TestFailedLoginLeavesNothing(t *testing.T) {
	s := loggedIn(t, "")
	s.loop.Call(s.target.Stop)
	_, err := s.Login(t.Context(), control.LoginRequest{Target: s.specs[0]})
	s.wantError(err, control.CodeFailed, "log in to")
	_, err = s.Login(t.Context(), control.LoginRequest{Target: "nobody"})
	s.wantError(err, control.CodeNotFound, `"nobody"`)
	if files, _ := os.ReadDir(filepath.Join(s.dir, "state")); s.summary() != "" || len(files) > 0 {
		t.Fatalf("left %q and %v", s.summary(), files)
	}
}

func TestLoginThatCannotBeRememberedFailsAndDisturbsNothing(t *testing.T) {
	s := loggedIn(t, "", 0)
	c := s.client(0)
	s.fillStateFolder()
	_, err := s.Login(t.Context(), control.LoginRequest{Target: s.specs[1], Name: "a"})
	s.wantError(err, control.CodeFailed, "save the state")
	if s.await(onePath); c.do(nbd.OpWrite, make([]byte, 512)) != nbd.OK {
		t.Fatal("I/O failed")
	}
}

func TestLogoutOfAPathKeepsTheDeviceAndOfTheLastNeedsItUnused(t *testing.T) {
	s := loggedIn(t, "", 0, 1)
	c, data := s.client(1), bytes.Repeat([]byte{7}, 4096)
	s.must(s.logout(s.specs[0], false))
	s.await(onePath)
	c.do(nbd.OpWrite, data)
	s.wantError(s.logout("a", false), control.CodeBusy, "open in 1 client")
	s.must(s.client(0).Close()) // The refused logout must have let go of its claim.
	s.must(c.Close())
	s.must(s.logout(s.status().Devices[0].Path, false))
	got := make([]byte, len(data))
	if s.loop.Call(func() { s.luns[1].PeekMedium(got, 0) }); !bytes.Equal(got, data) {
		t.Fatal("logout did not flush")
	}
	s.stop()
	if s.start(); s.summary() != "" {
		t.Fatalf("remembered %s", s.summary())
	}
}

func TestLogoutInAnOutageProtectsUnflushedWrites(t *testing.T) {
	s := loggedIn(t, "", 0)
	c := s.client(0)
	c.do(nbd.OpWrite, make([]byte, 512))
	s.loop.Call(s.target.Stop)
	s.must(c.Close())
	s.await("a login down reconnecting; first holding down; second holding down")
	if s.status().Devices[0].UnflushedBytes > 0 { // Unless this machine paused for the second that a flush waits.
		s.wantError(s.logout("a", false), control.CodeFailed, "512 unflushed bytes")
	}
	s.must(s.logout("a", true))
	s.await("")
}

func TestRestartBringsBackLogins(t *testing.T) {
	s := loggedIn(t, "", 0, 1)
	_, err := s.SetPath(t.Context(), control.PathRequest{Path: "a/2"})
	s.must(err)
	_, err = s.SetPath(t.Context(), control.PathRequest{Path: "a/1"})
	s.wantError(err, control.CodeBusy, "last working path")
	before := s.status().Devices[0].Path
	_, err = s.open()
	s.wantError(err, control.CodeFailed, "already running")

	s.stop()
	s.before = func() { s.target.Stop() }
	s.start()
	s.await("a login down connecting disabled; first holding down down; second holding down down")
	s.loop.Call(s.target.Start)
	s.await("a login degraded up disabled; first degraded up down; second degraded up down")
	if d := s.status().Devices[0]; d.Path != before {
		t.Fatalf("came back as %+v", d)
	}
	_, err = s.SetPath(t.Context(), control.PathRequest{Path: s.specs[1], Enabled: true})
	s.must(err)
	s.await(twoPaths)
}

func TestSwapWhileStoppedIsRefusedUntilARescan(t *testing.T) {
	s := loggedIn(t, "", 0)
	s.stop()
	var stranger *sim.LUN
	s.before = func() { stranger = s.target.AddLUN(0, sim.LUNConfig{Serial: "stranger"}) }
	s.start()
	s.await("a login up up; first holding refused; second up up")
	_, err := s.Rescan(t.Context(), control.RescanRequest{})
	s.must(err)
	s.await("a login up up; second up up; stranger up up")
	s.loop.Call(func() {
		if stranger.Resets+stranger.Writes > 0 {
			t.Error("the stranger was reset or written")
		}
	})
}

func TestReloadTouchesOnlyWhatChanged(t *testing.T) {
	s := loggedIn(t, "", 0)
	c := s.client(0)
	if r := s.reload("[[target]]\nname = 'b'\npaths = ['PORT0', 'PORT1']"); !slices.Equal(r.Added, []string{"b"}) {
		t.Fatalf("got %+v", r)
	}
	s.await("b config up up up; first up up up; second up up up")

	s.configure("holdd = 1")
	if _, err := s.Reload(t.Context()); err == nil {
		t.Fatal("a bad file was taken")
	}
	if r := s.reload("[[target]]\nname = 'b'\npaths = ['PORT0']\nread_only = true"); !slices.Equal(r.Changed, []string{"b"}) {
		t.Fatalf("got %+v", r)
	}
	if errno := c.do(nbd.OpWrite, make([]byte, 512)); errno != nbd.EPERM || s.dials() != 2 {
		t.Fatalf("errno %d after %d dials", errno, s.dials())
	}

	if r := s.reload(""); len(r.Removed) > 0 || len(r.Notes) != 1 || !strings.Contains(r.Notes[0], "open in 1 client") {
		t.Fatalf("got %+v", r)
	}
	s.must(c.Close())
	if r := s.reload(""); !slices.Equal(r.Removed, []string{"b"}) || s.summary() != "" {
		t.Fatalf("got %+v and %s", r, s.summary())
	}
}

func TestConfiguredTargetFollowsItsFilterAndTheFile(t *testing.T) {
	s := loggedIn(t, "")
	s.reload("[[target]]\nname = 'b'\npaths = ['PORT0']\nluns = [7]")
	if s.await("b config no-luns up"); !strings.Contains(s.status().Targets[0].Hint, "[7]") {
		t.Fatalf("hint: %s", s.status().Targets[0].Hint)
	}
	s.reload("[[target]]\nname = 'b'\npaths = ['PORT0']\nluns = [1]")
	s.await("b config up up; second up up")
	s.must(s.logout("b", false))
	s.login("b")
	s.await("b config up up; second up up")
	s.stop()
	s.configure("")
	if s.start(); s.summary() != "" {
		t.Fatalf("kept %s", s.summary())
	}
}

func TestStuckClientsStarveNobody(t *testing.T) {
	s := loggedIn(t, "", 0)
	for range 3 { // Together they hold all that a disk may borrow.
		s.client(0).send(nbd.OpRead, nbd.MaxPayloadBytes, nil)
	}
	for s.status().Devices[0].IO["read"].Requests < 3 {
		time.Sleep(10 * time.Millisecond)
	}
	if c := s.client(0); c.do(nbd.OpRead, make([]byte, 4096)) != nbd.OK || c.do(nbd.OpRead, make([]byte, nbd.MaxPayloadBytes)) != nbd.OK {
		t.Fatal("a read failed")
	}
}

func TestSocketIsPrivateAndLimited(t *testing.T) {
	s := loggedIn(t, "", 0)
	uri := s.status().Devices[0].Path
	_, path, _ := strings.Cut(uri, "socket=")
	if info, err := os.Stat(path); err != nil || info.Mode().Perm() != 0o600 {
		t.Fatalf("%v, %v", info, err)
	}
	for range socket.MaxClients {
		s.client(0)
	}
	if _, err := s.dial(uri); err == nil {
		t.Fatal("one client too many was admitted")
	}
}

func TestDiskIsExportedWhenASlowReplayEnds(t *testing.T) {
	s := loggedIn(t, alone+"", 0)
	s.stopWithUnflushed(make([]byte, 512))
	s.before = func() {
		s.target.Intercept = func(c sim.Command) sim.Fault {
			if c.Op.Modifies() {
				return sim.Fault{Backend: 300 * time.Millisecond}
			}
			return sim.Fault{}
		}
	}
	s.start()
	s.await(onePath)
}

func TestReadOnlyLoginSparesAWritableDevice(t *testing.T) {
	s := loggedIn(t, "", 0)
	_, err := s.Login(t.Context(), control.LoginRequest{Target: s.specs[1], ReadOnly: true})
	s.wantError(err, control.CodeInvalid, "logged in for writing")
	if s.await(onePath); s.status().Devices[0].ReadOnly {
		t.Fatal("it is read-only")
	}
	s.must(s.logout("a", false))
	if r, err := s.Login(t.Context(), control.LoginRequest{Target: s.specs[1], ReadOnly: true}); err != nil || !r.Devices[0].ReadOnly {
		t.Fatalf("got %+v, %v", r, err)
	}
}

func TestForcedLogoutFlushesAfterTheLastWriter(t *testing.T) {
	s := loggedIn(t, alone, 0)
	c := s.client(0)
	c.do(nbd.OpWrite, make([]byte, 512))
	sockets := -1
	s.loop.Call(func() {
		s.target.Intercept = func(c sim.Command) sim.Fault {
			if c.Op == sim.OpSyncCache {
				left, _ := filepath.Glob(filepath.Join(s.dir, "*.sock"))
				sockets = len(left)
			}
			return sim.Fault{}
		}
	})
	if s.must(s.logout("a", true)); sockets != 0 {
		t.Fatalf("%d sockets were open at the last flush", sockets)
	}
}
