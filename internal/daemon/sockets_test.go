package daemon

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"srpd/internal/control"
	sim "srpd/internal/testing/simtarget"
	"srpd/nbd"
)

func TestSocketListensWhileItsTargetIsAway(t *testing.T) {
	s := loggedIn(t, "", 0)
	uri, data := s.status().Devices[0].Path, bytes.Repeat([]byte{3}, 4096)
	s.stop()
	s.before = func() { s.luns[0].Poke(data, 0); s.target.Stop() }
	s.start()
	s.await("a login down connecting; first holding down; second holding down")
	c, err := s.dial(uri)
	s.must(err)
	c.send(nbd.OpRead, len(data), nil)
	s.loop.Call(s.target.Start)
	reply := make([]byte, 16+len(data))
	if _, err := io.ReadFull(c, reply); err != nil || !bytes.Equal(reply[16:], data) {
		t.Fatalf("got % x, %v", reply[:20], err)
	}
}

func TestRescanKeepsTheSocketOfAMissingDiskWhileAClientWaits(t *testing.T) {
	s := loggedIn(t, "", 0)
	s.stop()
	var stranger *sim.LUN
	s.before = func() { stranger = s.target.AddLUN(0, sim.LUNConfig{Serial: "stranger"}) }
	s.start()
	const waiting = "a login up up; first holding refused; second up up"
	s.await(waiting)
	s.client(0).send(nbd.OpWrite, 512, make([]byte, 512))
	_, err := s.Rescan(t.Context(), control.RescanRequest{})
	if s.must(err); !strings.Contains(s.summary(), "first holding") {
		t.Errorf("got %s", s.summary())
	}
	s.loop.Call(func() {
		if stranger.Resets+stranger.Writes > 0 {
			t.Error("the stranger was reset or written")
		}
	})
}

// pause leaves a client with a reply that it does not take.
func (s *site) pause(device int) client {
	before := s.status().Devices[device].IO["read"].Requests
	c := s.client(device)
	c.send(nbd.OpRead, nbd.MaxPayloadBytes, nil)
	for s.status().Devices[device].IO["read"].Requests == before {
		time.Sleep(10 * time.Millisecond)
	}
	return c
}

func TestDrainDoesNotWaitForAPausedClient(t *testing.T) {
	s := loggedIn(t, "", 0)
	s.pause(0)
	drained := make(chan struct{})
	s.model.read(func() {
		e := s.model.devices[s.engine.Snapshot().Disks[0].ID].export
		go func() { e.Drain(t.Context()); close(drained) }()
	})
	select {
	case <-drained:
	case <-time.After(time.Minute):
		t.Fatal("it is still waiting")
	}
}

func TestPausedClientsGiveThePoolUpToAnotherDisk(t *testing.T) {
	s := loggedIn(t, "")
	s.stop()
	s.must(os.WriteFile(filepath.Join(s.dir, "srpd.toml"), []byte("buffer_bytes = '128MiB'\n[defaults]\nexport = 'socket'"), 0o600))
	s.before = func() { s.target.AddLUN(2, sim.LUNConfig{Serial: "third"}) }
	s.start()
	s.login(s.specs[0])
	var paused []client
	for _, device := range []int{0, 0, 1, 1} {
		paused = append(paused, s.pause(device))
	}
	time.Sleep(2 * time.Second) // Until they count as stuck.
	if s.client(2).do(nbd.OpRead, make([]byte, 2<<20)) != nbd.OK {
		t.Fatal("the read failed")
	}
	if _, err := io.CopyN(io.Discard, paused[0], nbd.MaxPayloadBytes); err == nil {
		t.Error("a paused client kept its buffers")
	}
}

func TestSocketGroupCanReachItsSockets(t *testing.T) {
	s := loggedIn(t, "")
	s.stop()
	s.must(os.Chmod(s.dir, 0o700)) // As a strict umask leaves it.
	s.must(os.WriteFile(filepath.Join(s.dir, "srpd.toml"), fmt.Appendf(nil, "socket_group = '%d'\n[defaults]\nexport = 'socket'", os.Getgid()), 0o600))
	s.start()
	_, socket, _ := strings.Cut(s.login(s.specs[0]).Devices[0].Path, "socket=")
	for path, want := range map[string]os.FileMode{s.dir: 0o711, socket: 0o660} {
		if info, err := os.Stat(path); err != nil || info.Mode().Perm() != want {
			t.Errorf("%s: %v, %v", path, info, err)
		}
	}

	warns := func(words string) {
		t.Helper()
		if got := s.status().Devices[0].Warning; !strings.Contains(got, words) {
			t.Errorf("the warning is %q, want %q", got, words)
		}
	}
	s.must(os.Chmod(s.dir, 0o700))
	warns("socket_group cannot enter " + s.dir)
	s.must(os.Remove(socket))
	warns("deleted")
}
