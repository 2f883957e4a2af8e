package daemon

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"srpd/internal/control"
	sim "srpd/internal/testing/simtarget"
	"srpd/nbd"
)

func (s *site) resets() (n int) {
	s.loop.Call(func() { n = s.luns[0].Resets + s.luns[1].Resets })
	return n
}

// reboot makes the state folder look as it would after one.
func (s *site) reboot() {
	names, err := filepath.Glob(s.stateFile("marks/*.boot"))
	s.must(errors.Join(err, os.Rename(names[0], s.stateFile("marks/earlier.boot"))))
}

func TestLossAfterARebootIsKeptThoughStateCannotBeSaved(t *testing.T) {
	s := loggedIn(t, "", 0)
	s.stop()
	s.reboot()
	for _, name := range []string{"state.json.new/x", "unflushed.new/x"} {
		s.must(os.MkdirAll(s.stateFile(name), 0o700))
	}
	s.start()
	s.await(onePath)
	s.stopWithUnflushed(block(1))
	s.start()
	s.await(onePath)
	s.client(0).wantFlush(nbd.EIO, "with the write gone")
}

func TestOnlyAKillIsFollowedByAFence(t *testing.T) {
	s := loggedIn(t, "", 0)
	for _, step := range []struct {
		end    func()
		resets int
	}{{s.stop, 0}, {func() { s.stop(); s.reboot() }, 0}, {func() { s.kill(func() {}) }, 2}, {s.stop, 0}} {
		s.client(0).do(nbd.OpWrite, block(1))
		step.end()
		s.start()
		if s.await(onePath); s.resets() != step.resets {
			t.Fatalf("%d resets, want %d", s.resets(), step.resets)
		}
	}
}

func TestFenceThatIsDueOutlastsALogoutAndTheDaemon(t *testing.T) {
	s := loggedIn(t, "", 0)
	s.kill(func() {})
	s.before = func() { s.target.Stop() }
	s.start()
	s.must(s.logout("a", true))
	s.stop()
	s.before = func() {}
	s.start()
	if s.login(s.specs[0]); s.client(0).do(nbd.OpWrite, block(1)) != nbd.OK || s.status().Devices[0].Paths[0].Fences != 1 {
		t.Fatalf("got %+v", s.status().Devices[0])
	}
}

func TestStopInAnOutageHandsUnflushedWritesOnOnce(t *testing.T) {
	s := loggedIn(t, "", 0)
	data, got := bytes.Repeat([]byte{9}, 8192), make([]byte, 8192)
	s.stopWithUnflushed(data)
	for _, want := range [][]byte{data, make([]byte, len(data))} {
		s.start()
		s.await(onePath)
		if c := s.client(0); c.do(nbd.OpFlush, nil) != nbd.OK || c.do(nbd.OpRead, got) != nbd.OK || !bytes.Equal(got, want) {
			t.Fatalf("read % x, want % x", got[:4], want[:4])
		}
		s.stop()
	}
}

func TestSavedWritesSpareAnotherHosts(t *testing.T) {
	for name, c := range map[string]struct {
		before, after string
		between       func(*site)
		lost          bool
	}{
		"read-only": {before: "sharing = 'exclusive'", after: "read_only = true", lost: true},
		"shared":    {before: "sharing = 'exclusive'", after: "sharing = 'shared'", lost: true},
		"rebooted":  {before: "sharing = 'exclusive'", after: "sharing = 'exclusive'", between: (*site).reboot},
		"older than the hold, over restarts": {
			before: "sharing = 'exclusive'", after: "sharing = 'exclusive'\nhold = '2s'", lost: true,
			between: func(s *site) {
				s.before = func() { s.target.Stop() }
				for range 3 {
					time.Sleep(700 * time.Millisecond)
					s.start()
					s.stop()
				}
			},
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := loggedIn(t, c.before, 0)
			s.stopWithUnflushed(block(0xa))
			if c.between != nil {
				c.between(s)
			}
			s.configure(c.after)
			s.before = func() { s.luns[0].Poke(block(0xb), 0) }
			s.start()
			s.await(onePath)
			if got, lost := s.firstByte(), s.status().Devices[0].Lost; got != 0xb || lost != c.lost {
				t.Fatalf("the other host's block holds %#x; lost: %v", got, lost)
			}
		})
	}
}

func TestMissingWritesAreReplayedOnlyForAUser(t *testing.T) {
	for _, restart := range []bool{false, true} {
		for _, stays := range []bool{false, true} {
			t.Run("", func(t *testing.T) {
				s := loggedIn(t, "", 0)
				c := s.client(0)
				if s.beginOutage(c, block(1)); !stays {
					s.must(c.Close())
					s.eventually("the client to go", func() bool { return !s.ledger.inUse(s.firstDisk()) })
				}
				if restart {
					s.stop()
					s.start()
				} else {
					s.loop.Call(s.target.Start)
				}
				if s.await(onePath); s.firstByte() != 0 {
					t.Fatal("a passive host wrote")
				}
				if errno := s.client(0).do(nbd.OpFlush, nil); (errno == nbd.OK) != stays || (s.firstByte() == 1) != stays {
					t.Fatalf("restart %v, client stays %v: errno %d, and the block holds %d", restart, stays, errno, s.firstByte())
				}
			})
		}
	}
}

func TestSavedWritesAreGivenUpIfNoClientComesBack(t *testing.T) {
	s := loggedIn(t, "", 0)
	s.stopWithUnflushed(block(0xa))
	s.before = func() { s.luns[0].Poke(block(0xb), 0) }
	s.start()
	s.await(onePath)
	s.ledger.mu.Lock()
	s.ledger.graceEnds = time.Now()
	s.ledger.mu.Unlock()
	s.awaitMark(0, "lost")
	if s.client(0).doAt(nbd.OpWrite, 1<<20, block(1)); s.firstByte() != 0xb {
		t.Fatal("a later client's write brought the old one back")
	}
}

func TestUnidentifiedLUNDoesNotResumeThroughItsSocket(t *testing.T) {
	s := loggedIn(t, "")
	var lun *sim.LUN
	s.before = func() {
		s.target.Map(1, nil)
		lun = s.target.AddLUN(0, sim.LUNConfig{NoIdentity: true})
	}
	s.loop.Call(s.before)
	uri := s.login(s.specs[0]).Devices[0].Path
	s.stop()
	s.start()
	s.eventually("the refusal", func() bool { return strings.Contains(s.summary(), "refused") })
	_, err := s.Rescan(t.Context(), control.RescanRequest{})
	s.must(err)
	for _, d := range s.status().Devices {
		if d.Path == uri && d.State == control.DeviceUp {
			t.Errorf("the old socket serves the stranger: %+v", d)
		}
	}
	if s.stop(); lun.Writes+lun.Resets > 0 {
		t.Error("the stranger was reset or written")
	}
}

// The sample is a state folder as the first release left it, with these names.
func TestReleasedStateKeepsItsDisksAndSockets(t *testing.T) {
	s := loggedIn(t, "")
	s.stop()
	s.must(os.CopyFS(s.stateFile(""), os.DirFS("../state/testdata/577923c")))
	s.start()
	s.await(twoPaths)
	for i, want := range []string{
		"36001405f000000000000000000000000-8235c6cf9637 b6e3651fbf6483b4.sock",
		"36001405ecd0000000000000000000000-0e4fb5518340 3be3e76ce9d778c9.sock",
	} {
		if d := s.status().Devices[i]; d.ID+" "+filepath.Base(d.Path) != want || s.client(i).do(nbd.OpWrite, block(1)) != nbd.OK {
			t.Errorf("got %+v, want %s", d, want)
		}
	}
}

func TestStateIsPrivate(t *testing.T) {
	s := loggedIn(t, "", 0)
	s.stopWithUnflushed(block(1))
	files := 0
	s.must(filepath.Walk(s.stateFile(""), func(name string, info fs.FileInfo, err error) error {
		if files++; err == nil && info.Mode().Perm()&0o077 != 0 {
			t.Errorf("%s has mode %v", name, info.Mode())
		}
		return err
	}))
	if files != 7 { // Two folders, three marks, state.json and unflushed.
		t.Errorf("%d files", files)
	}
}

func TestDeletedStateFolderComesBack(t *testing.T) {
	s := loggedIn(t, "hold = '1s'", 0)
	s.loseWrite(s.client(0))
	s.awaitMark(0, "lost")
	s.must(os.Rename(s.stateFile(""), filepath.Join(s.dir, "deleted")))
	s.awaitMark(0, "lost")
	s.eventually("state.json", s.store.Intact)
	_, err := s.open()
	s.wantError(err, control.CodeFailed, "already running")
	s.kill(func() {})
	s.start()
	s.await(onePath)
	s.client(0).wantFlush(nbd.EIO, "after the kill")
}

func TestFullStateFolderIsShownAndDoesNotBlockPathUp(t *testing.T) {
	s := loggedIn(t, "", 0)
	_, err := s.SetPath(t.Context(), control.PathRequest{Path: "a/1", Force: true})
	s.must(err)
	blocker := s.stateFile("state.json.new")
	s.gate.Lock()
	err = os.MkdirAll(blocker+"/x", 0o700)
	s.gate.Unlock()
	s.must(err)
	st, err := s.SetPath(t.Context(), control.PathRequest{Path: "a/1", Enabled: true})
	if s.await(onePath); err != nil || !strings.Contains(st.StateError, "save the state") {
		t.Fatalf("got %q, %v", st.StateError, err)
	}
	s.must(os.RemoveAll(blocker))
	s.eventually("the state to be saved", func() bool { return s.status().StateError == "" })
	s.kill(func() {})
	s.start()
	s.await(onePath)
}

func TestStopFlushesOnlyADiskThatNeedsIt(t *testing.T) {
	s := loggedIn(t, "", 0)
	flushesOfStop := func() (n int) {
		s.loop.Call(func() { n = s.luns[0].Flushes })
		s.stop()
		return s.luns[0].Flushes - n
	}
	if c := s.client(0); c.do(nbd.OpWrite, block(1)) != nbd.OK || c.do(nbd.OpFlush, nil) != nbd.OK {
		t.Fatal("cannot write")
	}
	if n := flushesOfStop(); n != 0 {
		t.Errorf("%d flushes of a disk that had nothing to store", n)
	}
	s.start()
	s.await(onePath)
	if s.client(0).do(nbd.OpWrite, block(2)) != nbd.OK {
		t.Fatal("cannot write")
	}
	s.stop()
	got := []byte{0}
	if s.luns[0].PeekMedium(got, 0); got[0] != 2 {
		t.Errorf("the medium has %d after a stop", got[0])
	}
}
