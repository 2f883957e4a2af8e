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

func TestWritesAreHandedOnThoughStateCannotBeSaved(t *testing.T) {
	s := loggedIn(t, alone, 0)
	s.stop()
	s.reboot()
	s.fillStateFolder()
	s.start()
	s.await(onePath)
	s.stopWithUnflushed(block(1))
	s.start()
	s.await(onePath)
	s.client(0).wantFlush(nbd.OK, "after the replay")
	if s.firstByte() != 1 {
		t.Fatal("the write is gone")
	}
}

// killDuringAWrite leaves one in the target's backend.
func (s *site) killDuringAWrite() {
	s.loop.Call(func() { s.intercept(sim.OpWrite10, sim.Fault{Drop: true}) })
	s.client(0).send(nbd.OpWrite, 4096, block(1))
	s.eventually("the write", func() (landed bool) { return s.firstByte() == 1 })
	s.kill(s.target.Stop)
}

func TestOnlyAnUnknownOutcomeIsFollowedByAFence(t *testing.T) {
	s := loggedIn(t, "", 0)
	kill := func() { s.kill(func() {}) }
	for i, step := range []struct {
		end              func()
		atOnce, byAWrite int
	}{{s.stop, 0, 0}, {func() { s.stop(); s.reboot() }, 0, 0}, {kill, 0, 0}, {s.killDuringAWrite, 1, 1}, {func() { kill(); s.reboot() }, 0, 1}} {
		step.end()
		s.start()
		s.await(onePath)
		atOnce := s.resets()
		if s.client(0).do(nbd.OpWrite, block(2)); atOnce != step.atOnce || s.resets() != step.byAWrite {
			t.Fatalf("step %d: %d resets, and then %d", i, atOnce, s.resets())
		}
	}
}

func TestFenceThatIsDueOutlastsALogoutAndTheDaemon(t *testing.T) {
	s := loggedIn(t, "", 0)
	s.killDuringAWrite()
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
	s := loggedIn(t, alone, 0)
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

func TestLUNWithNoNameResumesThroughItsSocketUnlessItsDataHasChanged(t *testing.T) {
	s := loggedIn(t, "")
	contents := byte(1)
	s.before = func() {
		s.target.Map(1, nil)
		s.luns[0] = s.target.AddLUN(0, sim.LUNConfig{NoIdentity: true, SizeBytes: 1 << 20})
		s.luns[0].Poke(bytes.Repeat([]byte{contents}, 1<<20), 0)
	}
	s.loop.Call(s.before)
	uri := s.login(s.specs[0]).Devices[0].Path
	s.eventually("the samples", func() (taken bool) { s.loop.Call(func() { taken = s.luns[0].Reads >= 10 }); return taken })
	for _, want := range []string{"up up", "holding refused"} {
		_, err := s.dial(uri)
		s.must(err)
		s.stop()
		s.start()
		s.eventually(want, func() bool { return strings.HasSuffix(s.summary(), want) })
		contents = 2
	}
}

// The sample was left by a stop in an outage, with 4 KiB of nines unflushed on the first disk, and a loss on the second.
func TestSecondReleasesStateIsTakenUpWhole(t *testing.T) {
	s := loggedIn(t, "")
	s.stop()
	s.must(os.CopyFS(s.stateFile(""), os.DirFS("../state/testdata/3d1b9e1")))
	s.start()
	s.await(twoPaths)
	if all := s.status().Devices; all[0].ID != "36001405f000000000000000000000000-8235c6cf9637" || all[1].LossReason != "the target failed a flush" {
		t.Errorf("got %+v", all)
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

func TestStateIsPrivateAndHoldsNoData(t *testing.T) {
	s := loggedIn(t, alone, 0)
	s.stopWithUnflushed(block('S'))
	files := 0
	s.must(filepath.Walk(s.stateFile(""), func(name string, info fs.FileInfo, err error) error {
		if files++; err == nil && info.Mode().Perm()&0o077 != 0 {
			t.Errorf("%s has mode %v", name, info.Mode())
		}
		if data, _ := os.ReadFile(name); bytes.Contains(data, []byte("SSSSSSSS")) {
			t.Errorf("%s holds the LUN's bytes", name)
		}
		return err
	}))
	if files != 7 { // Two folders, three marks, state.json and unflushed.
		t.Errorf("%d files", files)
	}
}

func TestDeletedStateFolderComesBack(t *testing.T) {
	s := loggedIn(t, alone+"hold = '1s'", 0)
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
	s.fillStateFolder()
	st, err := s.SetPath(t.Context(), control.PathRequest{Path: "a/1", Enabled: true})
	if s.await(onePath); err != nil || !strings.Contains(st.StateError, "save the state") {
		t.Fatalf("got %q, %v", st.StateError, err)
	}
	s.writeFault.Store(nil)
	s.eventually("the state to be saved", func() bool { return s.status().StateError == "" })
	s.kill(func() {})
	s.start()
	s.await(onePath)
}

func TestStopFlushesOnlyADiskThatNeedsIt(t *testing.T) {
	s := loggedIn(t, alone, 0)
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
