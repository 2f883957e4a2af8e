package daemon

import (
	"context"
	"errors"
	"os"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"srpd/initiator"
	"srpd/internal/control"
	sim "srpd/internal/testing/simtarget"
	"srpd/nbd"
)

// allocations stand for work, since no load on the machine changes them. No parallel test runs meanwhile.
func allocations(f func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	f()
	runtime.ReadMemStats(&after)
	return after.Mallocs - before.Mallocs
}

func TestAReloadThatDropsMuchIsLinear(t *testing.T) {
	for name, cost := range map[string]func(s *site, n int) uint64{
		"targets": func(s *site, n int) uint64 {
			s.reload(absentTargets(n, 2))
			return allocations(func() { s.reload("") })
		},
		"LUNs": func(s *site, n int) uint64 {
			s.loop.Call(func() {
				for i := 2; i < n; i++ {
					s.target.AddLUN(initiator.LUN(i), sim.LUNConfig{SizeBytes: 64 << 10})
				}
			})
			s.login(s.specs[0])
			return allocations(func() { s.reload("luns = [0]") })
		},
	} {
		var costs []uint64
		for _, n := range []int{20, 200} {
			s := newSite(t, "")
			costs = append(costs, cost(s, n))
			if st := s.status(); len(st.Targets) > 1 || len(st.Devices) > 1 {
				t.Errorf("%d %s: it left %s", n, name, s.summary())
			}
			s.stop()
		}
		if costs[1] > 30*costs[0] {
			t.Errorf("ten times the %s took %d allocations, against %d", name, costs[1], costs[0])
		}
	}
}

func TestAReloadKeepsOnlyTheTargetsOfADeviceInUse(t *testing.T) {
	s := loggedIn(t, "")
	s.reload("[[target]]\nname = 'a'\npaths = ['PORT0']\nluns = [0]\n[[target]]\nname = 'b'\npaths = ['PORT1']\nluns = [1]\n" + absentTargets(1, 1))
	s.login("a")
	user := s.client(0)
	s.login("b")
	if r := s.reload(""); strings.Join(r.Removed, " ") != "b t0" || !mentions(r.Notes, "a keeps what the config no longer lists") {
		t.Errorf("got %+v", r)
	}
	if user.do(nbd.OpWrite, block(1)) != nbd.OK {
		t.Error("the device in use went")
	}
}

// beginStuckDetach returns while the detach of the first device waits for a flush that never ends.
func (s *site) beginStuckDetach() (outcome <-chan error) {
	flushes := 0
	writer, id := s.client(0), s.status().Devices[0].ID
	s.loop.Call(func() {
		s.target.Intercept = func(c sim.Command) sim.Fault {
			if c.Op != sim.OpSyncCache || c.LUN != 0 {
				return sim.Fault{}
			}
			flushes++
			return sim.Fault{Status: sim.StatusBusy}
		}
	})
	writer.do(nbd.OpWrite, block(1))
	s.must(writer.Close())
	d, ended := s.Daemon, make(chan error, 1)
	go func() {
		_, err := d.Detach(context.Background(), control.DetachRequest{Device: id})
		ended <- err
	}()
	s.eventually("the flush", func() (tried bool) {
		s.model.locks.mu.Lock()
		defer s.model.locks.mu.Unlock()
		s.loop.Call(func() { tried = flushes > 0 && len(s.model.locks.holders) > 0 })
		return tried
	})
	return ended
}

func TestAStuckFlushHoldsUpNoOtherCommand(t *testing.T) {
	s := loggedIn(t, alone, 0)
	devices := s.status().Devices
	stuck := s.beginStuckDetach()
	s.must(s.detach(devices[1].ID))
	s.attach(devices[1].ID)
	s.reload(alone + "hold = '1h'")
	if len(stuck) > 0 {
		t.Fatalf("they waited for the stuck detach to end with %v", <-stuck)
	}
	r, err := s.Detach(t.Context(), control.DetachRequest{Device: devices[0].ID, Force: true})
	if first := <-stuck; err != nil || !r.Modified || !errors.Is(first, errInterrupted) {
		t.Errorf("force gave %+v, %v; the first detach %v", r, err, first)
	}
}

func TestAStopEndsAStuckDetach(t *testing.T) {
	s := loggedIn(t, alone, 0)
	stuck := s.beginStuckDetach()
	s.stop()
	if err := <-stuck; !errors.Is(err, errStopping) {
		t.Errorf("the detach gave %v", err)
	}
	s.start()
	s.await(onePath)
}

func TestAStalledStateFolderStopsNoAnswerAndDefersNoCommand(t *testing.T) {
	s := loggedIn(t, "reservation_key = 'a1'", 0)
	user, device := s.client(1), s.status().Devices[1].ID
	pipe := s.stateFile("state.json.new") // Opening it waits for a reader.
	s.must(s.gate.do(t.Context(), func() error { return syscall.Mkfifo(pipe, 0o600) }))
	resume := sync.OnceFunc(func() {
		reader, _ := os.OpenFile(pipe, os.O_RDONLY|syscall.O_NONBLOCK, 0)
		_ = os.Remove(pipe)
		_ = reader.Close()
	})
	defer resume()
	s.loop.Call(func() { s.target.AddLUN(2, sim.LUNConfig{SizeBytes: 64 << 10}) })
	s.eventually("the stall to show", func() bool { return strings.Contains(s.status().StateError, "has not ended") })

	for _, req := range []control.ReservationRequest{{Action: control.ActionRegister}, {Action: control.ActionPreempt, Victim: "b2"}} {
		_, err := s.reservation(req)
		s.must(err)
	}
	brief, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	if _, err := s.Detach(brief, control.DetachRequest{Device: device, Force: true}); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("the detach gave %v", err)
	}
	resume()
	s.eventually("the new device", func() bool { d := s.status().Devices; return len(d) == 3 && d[2].Path != "" })
	if user.do(nbd.OpRead, block(0)) != nbd.OK {
		t.Error("the detach ran after its caller had gone")
	}
}
