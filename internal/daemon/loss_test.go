package daemon

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"srpd/internal/control"
	sim "srpd/internal/testing/simtarget"
	"srpd/nbd"
)

// loseWrite lets an outage outlast the hold, which the config must keep short.
func (s *site) loseWrite(c client) {
	s.Helper()
	s.beginOutage(c, block(1))
	s.eventually("the loss", func() bool { return s.status().Devices[0].Lost })
	s.loop.Call(s.target.Start)
	s.await(onePath)
}

func (s *site) acknowledge(name string) (control.DeviceResult, error) {
	return s.Acknowledge(s.Context(), control.DeviceRequest{Device: name})
}

func TestLossReachesEveryUserAndOutlastsThem(t *testing.T) {
	s := loggedIn(t, alone+"hold = '1s'", 0)
	writer, bystander := s.client(0), s.client(0)
	s.loseWrite(writer)
	bystander.wantFlush(nbd.EIO, "a bystander")
	s.must(bystander.Close())
	writer.wantFlush(nbd.EIO, "the writer")
	writer.wantFlush(nbd.EIO, "the writer again")
	other := s.client(1)
	other.wantFlush(nbd.OK, "another disk")
	s.must(other.Close())
	if d := s.status().Devices[0]; !d.Lost || !strings.Contains(d.LossReason, "hold time") {
		t.Fatalf("shown as %+v", d)
	}
	s.must(writer.Close())
	s.eventually("the users to go", func() bool { return !s.model.inUse(s.firstDisk()) })
	s.wantError(s.logout("a", false), control.CodeFailed, "srpd acknowledge")
	s.client(0).wantFlush(nbd.EIO, "a new user")
}

func TestLossSurvivesKillsAndStopsUntilItIsAcknowledged(t *testing.T) {
	s := loggedIn(t, alone+"hold = '1s'", 0)
	s.loseWrite(s.client(0))
	s.awaitMark(0, "lost")
	for _, end := range []func(){func() { s.kill(func() {}) }, s.stop, func() { s.stop(); s.reboot() }, func() { s.kill(func() {}) }} {
		end()
		s.start()
		s.await(onePath)
		s.client(0).wantFlush(nbd.EIO, "after a restart")
	}
	d := s.status().Devices[0]
	if !strings.Contains(d.LossReason, "hold time") {
		t.Errorf("the reason became %q", d.LossReason)
	}
	_, err := s.acknowledge("a")
	s.wantError(err, control.CodeInvalid, "not one device")
	if r, err := s.acknowledge(d.Path); err != nil || r.Device.Lost || !r.Modified || len(r.Notes) > 0 {
		t.Fatalf("got %+v, %v", r, err)
	}
	s.kill(func() {})
	s.start()
	s.await(onePath)
	s.client(0).wantFlush(nbd.OK, "acknowledged")
	if r, err := s.acknowledge(d.ID); err != nil || r.Modified || len(r.Notes) != 1 {
		t.Fatalf("got %+v, %v", r, err)
	}
}

func TestFailureOfTheDaemonsOwnFlushSurvivesAKill(t *testing.T) {
	s := loggedIn(t, alone, 0)
	s.loop.Call(func() { s.intercept(sim.OpSyncCache, sim.Fault{Sense: sim.SenseHardwareError}) })
	s.client(0).do(nbd.OpWrite, block(1))
	s.awaitMark(0, "lost")
	s.kill(func() {})
	s.start()
	s.await(onePath)
	s.client(0).wantFlush(nbd.EIO, "after the kill")
}

func TestStopFlushes(t *testing.T) {
	s := loggedIn(t, "unflushed_writes = 'trust'", 0)
	s.client(0).do(nbd.OpWrite, block(1))
	s.stop()
	got := make([]byte, 512)
	if s.luns[0].PeekMedium(got, 0); got[0] != 1 {
		t.Fatal("the write is still only in the cache")
	}
}

func TestFlushThatFailsAtAStopFailsTheNext(t *testing.T) {
	s := loggedIn(t, "unflushed_writes = 'trust'", 0)
	s.client(0).do(nbd.OpWrite, block(1))
	s.loop.Call(func() { s.intercept(sim.OpSyncCache, sim.Fault{Sense: sim.SenseHardwareError}) })
	s.stop()
	s.start()
	s.await(onePath)
	s.client(0).wantFlush(nbd.EIO, "the disk that was written")
	s.client(1).wantFlush(nbd.OK, "the other")
}

func TestWritesThatAreNotHandedOnAreALoss(t *testing.T) {
	for name, stop := range map[string]func(*site){
		"no record after a stop": func(s *site) {
			s.stopWithUnflushed(block(1))
			s.must(os.RemoveAll(s.records))
		},
		"no record after a kill": func(s *site) {
			s.beginOutage(s.client(0), block(1))
			s.awaitMark(0, "risk")
			s.kill(func() {})
			s.must(os.RemoveAll(s.records))
		},
		"a damaged record": func(s *site) {
			id := s.firstDisk()
			s.stopWithUnflushed(block(1))
			s.must(os.WriteFile(filepath.Join(s.records, string(id)), []byte("junk"), 0o600))
		},
		"no state file": func(s *site) {
			s.stopWithUnflushed(block(1))
			s.must(os.Remove(s.stateFile("state.json")))
			s.start()
			s.stop()
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := loggedIn(t, alone, 0)
			stop(s)
			s.start()
			s.login(s.specs[0])
			s.client(0).wantFlush(nbd.EIO, "the disk that was written")
			s.client(1).wantFlush(nbd.OK, "the other")
		})
	}
}

func TestLossOfADiskThatIsNotLoggedInIsShownAndCanBeAcknowledged(t *testing.T) {
	s := loggedIn(t, alone, 0)
	id := s.status().Devices[0].ID
	s.stopWithUnflushed(block(1))
	s.must(os.Remove(s.stateFile("state.json")))
	s.start()
	if got := s.status().AbsentLosses; len(got) != 1 || got[0].ID != id {
		t.Fatalf("got %+v", got)
	}
	_, err := s.acknowledge(id)
	s.must(err)
	s.kill(func() {})
	s.start()
	s.login(s.specs[0])
	s.client(0).wantFlush(nbd.OK, "acknowledged")
}

func TestLogoutNeverDropsWritesInSilence(t *testing.T) {
	s := loggedIn(t, alone, 0)
	s.stopWithUnflushed(make([]byte, 512))
	s.before = func() { s.target.Stop() }
	s.start()
	s.wantError(s.logout("a", false), control.CodeFailed, "512 unflushed bytes")
	s.reload(alone + "hold = '1s'")
	s.eventually("the loss", func() bool { return s.status().Devices[0].Lost })
	s.wantError(s.logout("a", false), control.CodeFailed, "may have been lost")
	s.must(s.logout("a", true))
}

func TestFUAReachesTheMedium(t *testing.T) {
	s := loggedIn(t, "unflushed_writes = 'trust'", 0)
	c, got := s.client(0), make([]byte, 512)
	for flags, want := range []byte{0, 1} {
		c.flags = uint16(flags)
		c.do(nbd.OpWrite, block(1))
		if s.loop.Call(func() { s.luns[0].PeekMedium(got, 0) }); got[0] != want {
			t.Fatalf("with flags %d the medium holds %d", flags, got[0])
		}
	}
}
