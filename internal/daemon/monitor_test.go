package daemon

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/metrics"
	sim "srpd/internal/testing/simtarget"
	"srpd/nbd"
	"srpd/transport/ports"
)

const aliasedLUN = "[[lun]]\ntarget = 'a'\nnumber = 0\nalias = 'db'\n"

func TestTheLogHasAliasesAndTablesThatMatchNothing(t *testing.T) {
	s := loggedIn(t, aliasedLUN+"[[lun]]\ntarget = 'b'\nnumber = 0\n", 0)
	s.stop()
	core, lines := observer.New(zap.InfoLevel)
	s.logger = zap.New(core)
	s.start()
	s.await(onePath)
	s.loop.Call(s.target.Stop)
	s.eventually("the alias in the engine's lines", func() bool { return lines.FilterMessageSnippet(" (db): ").Len() > 0 })
	if lines.FilterMessageSnippet("serving ").FilterField(zap.String("alias", "db")).Len() != 1 ||
		lines.FilterMessageSnippet("matches nothing: no target is named b").Len() != 1 {
		t.Errorf("the log is %v", lines.All())
	}
}

func TestAPathThatIsTakenDownIsNotLost(t *testing.T) {
	s := loggedIn(t, "", 0, 1)
	_, err := s.SetPath(t.Context(), control.PathRequest{Path: "a/2"})
	s.must(err)
	if d := s.status().Devices[0]; d.PathsLost != 0 {
		t.Errorf("%d paths are lost", d.PathsLost)
	}
	s.loop.Call(s.target.Stop)
	s.eventually("the other to be lost", func() bool { return s.status().Devices[0].PathsLost == 1 })
}

func TestTheStatusTellsASlowDiskFromItsWire(t *testing.T) {
	const flushTime, wireTime = 50 * time.Millisecond, 20 * time.Millisecond
	s := loggedIn(t, "", 0)
	c := s.client(0)
	s.loop.Call(func() { s.intercept(sim.OpSyncCache, sim.Fault{Backend: flushTime}) })
	c.do(nbd.OpWrite, block(1))
	if d := s.status().Devices[0]; d.Flushes.Mean() < flushTime || d.FlushWait.Mean() < flushTime {
		t.Errorf("a flush took %v, and the write waited %v", d.Flushes.Mean(), d.FlushWait.Mean())
	}
	s.loop.Call(func() { s.intercept(sim.OpRead10, sim.Fault{Sense: sim.SenseReadError}) })
	c.do(nbd.OpRead, block(0))
	s.loop.Call(func() { s.intercept(sim.OpReportLUNs, sim.Fault{Reply: wireTime}); s.luns[0].Stall() })
	c.send(nbd.OpRead, 4096, nil)
	s.eventually("the stuck read to show", func() bool {
		st := s.status()
		stuck, idle := st.Devices[0], st.Devices[1]
		return stuck.InFlight == 1 && stuck.OldestSeconds > 1 && stuck.Paths[0].Errors > 0 &&
			idle.OldestSeconds < 1 && idle.Paths[0].Errors == 0 && st.Targets[0].Paths[0].RoundTripSeconds >= wireTime.Seconds()
	})
	s.loop.Call(s.target.Unstick)
}

func TestARefusedLogoutOfOneDevicePointsToDetach(t *testing.T) {
	s := loggedIn(t, "", 0)
	s.client(0)
	idle := s.status().Devices[1]
	err := s.logout(idle.Path, false)
	s.wantError(err, control.CodeBusy, "srpd detach "+idle.ID)
	if strings.Contains(err.Error(), "force") {
		t.Errorf("it advises force: %v", err)
	}
	s.wantError(s.logout("a", false), control.CodeBusy, "--force")
}

func TestABadConfigStopsADaemonWithNothingToFallBackOn(t *testing.T) {
	for name, prepare := range map[string]func(*site){
		"no devices": func(s *site) { s.must(s.logout("a", false)) },
		"no copy":    func(s *site) { s.must(os.Remove(filepath.Join(s.dir, "config.json"))) },
	} {
		t.Run(name, func(t *testing.T) {
			s := loggedIn(t, "", 0)
			prepare(s)
			s.stop()
			s.configure("hlod = '1h'")
			if _, err := s.open(); err == nil || !strings.Contains(err.Error(), "hlod") {
				t.Fatalf("got %v", err)
			}
		})
	}
}

// BenchmarkScrape is of 256 LUNs on four paths. Its CPU time includes the simulator's.
func BenchmarkScrape(b *testing.B) {
	const luns, paths = 256, 4
	s := newSite(b, "")
	var target *sim.Target
	s.loop.Call(func() {
		target = s.fabric.AddTarget(sim.TargetConfig{Ports: paths})
		for n := range initiator.LUN(luns) {
			target.AddLUN(n, sim.LUNConfig{Serial: fmt.Sprint("lun", n), SizeBytes: sparseBytes})
		}
	})
	for port := range paths {
		_, err := s.Login(b.Context(), control.LoginRequest{Target: config.FormatTarget(target.Spec(port)), Name: "array1"})
		s.must(err)
	}
	if devices := s.status().Devices; len(devices) != luns || len(devices[luns-1].Paths) != paths {
		b.Fatalf("there are %d devices", len(devices))
	}
	h := metrics.Handler(s.Status, ports.Sysfs(s.dir))
	scrape := func(encoding string) *httptest.ResponseRecorder {
		w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/metrics", nil)
		r.Header.Set("Accept-Encoding", encoding)
		h.ServeHTTP(w, r)
		return w
	}
	began, sent := cpuTime(), 0
	for b.Loop() {
		sent = scrape("gzip").Body.Len()
	}
	b.ReportMetric((cpuTime()-began).Seconds()/float64(b.N), "CPU-s")
	plain := scrape("identity").Body.String()
	b.ReportMetric(float64(strings.Count(plain, "\nsrpd_")), "series")
	b.ReportMetric(float64(len(plain))/1e6, "MB")
	b.ReportMetric(float64(sent)/1e6, "gzip-MB")
}
