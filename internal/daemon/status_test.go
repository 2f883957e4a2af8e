package daemon

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/engine"
	sim "srpd/internal/testing/simtarget"
	"srpd/reactor"
)

// A turnClock times the loop's turns. The loop polls it right after a turn's handlers, among which
// are all calls from other goroutines.
type turnClock struct {
	loop  *reactor.Loop
	began time.Time
	turn  time.Duration
	// lags holds, for each turn, how far the time of the poll is ahead of the turn's start. The two
	// clocks differ by a constant, which the shortest lag gives.
	lags []time.Duration
}

func (c *turnClock) Arm() {}

func (c *turnClock) Poll() bool {
	if now := c.loop.Now(); now != c.turn {
		c.turn, c.lags = now, append(c.lags, time.Since(c.began)-now)
	}
	return false
}

// BenchmarkStatus reports how long a status call keeps I/O waiting at 256 LUNs: the call's longest turn
// of the loop, as the median and 99th percentile over calls, and the median sum of its turns.
func BenchmarkStatus(b *testing.B) {
	const luns = 256
	for paths := 1; paths <= 2; paths++ {
		b.Run(fmt.Sprint(paths, "-path"), func(b *testing.B) {
			s := newSite(b, "")
			s.loop.Call(func() {
				for lun := initiator.LUN(len(s.luns)); lun < luns; lun++ {
					s.target.AddLUN(lun, sim.LUNConfig{Serial: "lun" + lun.String(), SizeBytes: 64 << 10})
				}
			})
			for _, spec := range s.specs[:paths] {
				_, err := s.Login(b.Context(), control.LoginRequest{Target: spec, Name: "a"})
				s.must(err)
			}
			clock := &turnClock{loop: s.loop.(*reactor.Loop), began: time.Now(), lags: make([]time.Duration, 0, 1<<16)}
			s.loop.Call(func() { s.loop.(*reactor.Loop).AddPoller(clock) })

			var longest, total []time.Duration
			for b.Loop() {
				s.loop.Call(func() { clock.lags = clock.lags[:0] })
				if n := len(s.status().Devices); n != luns {
					b.Fatalf("%d devices", n)
				}
				s.loop.Call(func() {
					idle, sum := slices.Min(clock.lags), time.Duration(0)
					for _, lag := range clock.lags {
						sum += lag - idle
					}
					longest, total = append(longest, slices.Max(clock.lags)-idle), append(total, sum)
				})
			}
			b.ReportMetric(percentile(longest, 50), "µs-longest-turn")
			b.ReportMetric(percentile(longest, 99), "µs-longest-turn-p99")
			b.ReportMetric(percentile(total, 50), "µs-all-turns")
		})
	}
}

func percentile(all []time.Duration, p int) (microseconds float64) {
	slices.Sort(all)
	return float64(all[len(all)*p/100]) / float64(time.Microsecond)
}

// duringLogout logs out of target a, and runs f while the last flush is under way.
func (s *site) duringLogout(f func()) {
	s.reload("unflushed_writes = 'trust'")
	s.writeAndLeave()
	flushing := make(chan struct{}, 1)
	s.loop.Call(func() {
		s.target.Intercept = func(c sim.Command) sim.Fault {
			if c.Op != sim.OpSyncCache {
				return sim.Fault{}
			}
			select {
			case flushing <- struct{}{}:
			default:
			}
			return sim.Fault{Backend: 2 * time.Second}
		}
	})
	done := make(chan error)
	go func() { done <- s.logout("a", false) }()
	<-flushing
	f()
	s.must(<-done)
}

func TestStatusAnswersDuringALogout(t *testing.T) {
	s := loggedIn(t, "", 0)
	s.duringLogout(func() {
		if got := s.summary(); got != onePath {
			t.Errorf("status waited for the logout, and says %q", got)
		}
	})
}

func TestLogoutClosesADiskFoundMeanwhile(t *testing.T) {
	s := loggedIn(t, "", 0)
	var sessions []engine.SessionID
	s.model.read(func() { sessions = sessionsOf(s.model.targets[0].paths) })
	s.duringLogout(func() {
		s.loop.Call(func() { s.target.AddLUN(2, sim.LUNConfig{Serial: "third"}) })
		for _, done := range s.engine.Rescan(sessions, false) {
			<-done
		}
		if n := len(s.engine.Snapshot().Disks); n != 3 {
			t.Errorf("%d disks are open during the logout", n)
		}
	})
	if disks := s.engine.Snapshot().Disks; len(disks) > 0 {
		t.Fatalf("%s is still open", disks[0].ID)
	}
}

func TestLogNamesThePathAndTheDevice(t *testing.T) {
	t.Parallel()
	s := newSite(t, "")
	s.stop()
	core, logged := observer.New(zap.InfoLevel)
	s.logger = zap.New(core)
	s.start()
	uri := s.login(s.specs[0]).Devices[0].Path
	s.reload("[[target]]\nname = 'b'\npaths = ['PORT0']") // Which renames the path.
	s.loop.Call(s.target.Stop)
	for _, line := range []string{"b/1: connection lost", uri + ": holding I/O"} {
		s.eventually(line, func() bool { return logged.FilterMessageSnippet(line).Len() > 0 })
		if logged.FilterMessageSnippet(line).Len() == 0 {
			t.Errorf("no line says %q: %v", line, logged.All())
		}
	}
}

func TestEvictionsReachTheStatus(t *testing.T) {
	s := loggedIn(t, "", 0)
	for n := range 3 {
		s.loop.Call(s.target.Port(0).Disconnect)
		for s.status().Targets[0].Paths[0].Reconnects == uint64(n) {
			time.Sleep(10 * time.Millisecond)
		}
		s.await(onePath)
	}
	if got := s.status().Targets[0].Paths[0]; got.Evictions != 3 {
		t.Errorf("%d evictions, with %q", got.Evictions, got.LastError)
	}
}
