package daemon

import (
	"context"
	"errors"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/engine"
	"srpd/internal/export"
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
			s.reload(configOfAbsent(n, 2))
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

func TestAbsentTargetsCostAHealthyDiskLittle(t *testing.T) {
	const paths = 4
	var costs []uint64
	for _, targets := range []int{100, 1000} {
		s := newSite(t, "")
		s.login(s.specs[0])
		user := s.client(0)
		costs = append(costs, allocations(func() {
			s.reload(configOfAbsent(targets, paths))
			s.eventually("every path to have dialled", func() bool { return s.dials() > targets*paths })
		}))
		for range 100 {
			if user.do(nbd.OpRead, block(0)) != nbd.OK {
				t.Fatal("a read failed")
			}
		}
		s.stop()
	}
	if costs[1] > 30*costs[0] {
		t.Errorf("ten times the targets took %d allocations, against %d", costs[1], costs[0])
	}
}

func TestAReloadKeepsOnlyTheTargetsOfADeviceInUse(t *testing.T) {
	s := loggedIn(t, "")
	s.reload("[[target]]\nname = 'a'\npaths = ['PORT0']\nluns = [0]\n[[target]]\nname = 'b'\npaths = ['PORT1']\nluns = [1]\n" + configOfAbsent(1, 1))
	user, err := s.dial(s.login("a").Devices[0].Path)
	s.must(err)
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

// stallSaves returns once the status shows that a save is stuck.
func (s *site) stallSaves() (resume func()) {
	resumed := make(chan struct{})
	s.writeFault.Store(new(func() error {
		<-resumed
		return syscall.EIO
	}))
	resume = sync.OnceFunc(func() {
		s.writeFault.Store(nil)
		close(resumed)
	})
	s.Cleanup(resume)
	s.loop.Call(func() { s.target.AddLUN(2, sim.LUNConfig{SizeBytes: 64 << 10}) })
	s.eventually("the stall to show", func() bool { return strings.Contains(s.status().StateError, "has not ended") })
	return resume
}

// giveUpOnce runs a call, whose caller goes away once it has had its effect.
func (s *site) giveUpOnce(what string, done func() bool, call func(context.Context) error) error {
	s.Helper()
	ctx, cancel := context.WithCancel(s.Context())
	defer cancel()
	outcome := inBackground(func() error { return call(ctx) })
	s.eventually(what, done)
	cancel()
	return <-outcome
}

func TestAStalledStateFolderHoldsUpOnlyWhatMustBeStored(t *testing.T) {
	s := loggedIn(t, "reservation_key = 'a1'", 0)
	user, device := s.client(0), s.status().Devices[1].ID
	resume := s.stallSaves()

	for _, req := range []control.ReservationRequest{{Action: control.ActionRegister}, {Action: control.ActionPreempt, Victim: "b2"}} {
		_, err := s.reservation(req)
		s.must(err)
	}
	s.reload("reservation_key = 'a1'\nhold = '1h'")
	err := s.giveUpOnce("the detach", func() bool { return len(s.status().Detached) > 0 }, func(ctx context.Context) error {
		_, err := s.Detach(ctx, control.DetachRequest{Device: device, Force: true})
		return err
	})
	s.wantError(err, control.CodeFailed, "a restart may log in again")
	err = s.giveUpOnce("the choice", func() (made bool) {
		s.model.read(func() { made = s.model.targets[0].paths[0].disabled })
		return made
	}, func(ctx context.Context) error {
		_, err := s.SetPath(ctx, control.PathRequest{Path: "a/1", Force: true})
		return err
	})
	if d := s.status().Devices; !errors.Is(err, context.Canceled) || d[1].Path != "" {
		t.Errorf("path down gave %v, and the disk that is not stored has the device %q", err, d[1].Path)
	}

	resume()
	s.eventually("the new device", func() bool { d := s.status().Devices; return len(d) == 2 && d[1].Path != "" })
	if user.do(nbd.OpRead, block(0)) != nbd.OK || s.status().Targets[0].State != control.TargetUp {
		t.Error("the path went down after its caller had gone")
	}
}

// A slowDriver stops in the calls for one disk, until proceed is closed.
type slowDriver struct {
	export.Driver
	serial           string
	inRemove         bool // And not in Attach.
	stopped, proceed chan struct{}
}

type slowExport struct {
	export.Export
	pause func()
}

func (d *slowDriver) pause() {
	select {
	case d.stopped <- struct{}{}:
	default:
	}
	<-d.proceed
}

func (d *slowDriver) Attach(disk *engine.Disk, r export.Request) (export.Export, error) {
	var serial string
	disk.Loop().Call(func() { serial = disk.Info().Serial })
	if serial == d.serial && !d.inRemove {
		d.pause()
	}
	e, err := d.Driver.Attach(disk, r)
	if serial == d.serial && d.inRemove && err == nil {
		e = slowExport{e, d.pause}
	}
	return e, err
}

func (e slowExport) Remove() error {
	e.pause()
	return e.Export.Remove()
}

func (s *site) slowDriver(serial string, inRemove bool) (stopped <-chan struct{}, proceed func()) {
	d := &slowDriver{s.model.drivers[config.ExportSocket], serial, inRemove, make(chan struct{}, 1), make(chan struct{})}
	s.must(s.gate.do(s.Context(), func() error {
		s.model.drivers[config.ExportSocket] = d
		return nil
	}))
	proceed = sync.OnceFunc(func() { close(d.proceed) })
	s.Cleanup(proceed)
	return d.stopped, proceed
}

func inBackground(f func() error) <-chan error {
	outcome := make(chan error, 1)
	go func() { outcome <- f() }()
	return outcome
}

func TestASlowExportHoldsUpOnlyItsOwnRemoval(t *testing.T) {
	s := loggedIn(t, "", 0)
	stopped, proceed := s.slowDriver("third", false)
	s.loop.Call(func() { s.target.AddLUN(2, sim.LUNConfig{Serial: "third", SizeBytes: 64 << 10}) })
	<-stopped
	devices := s.status().Devices
	s.must(s.detach(devices[0].ID))
	s.reload("hold = '1h'")

	force := func(ctx context.Context) error {
		_, err := s.Detach(ctx, control.DetachRequest{Device: devices[2].ID, Force: true})
		return err
	}
	brief, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	if err := force(brief); !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("the detach gave %v", err)
	}
	proceed()
	s.await("a login up up; second up up; third up up")
	if s.client(1).do(nbd.OpRead, block(0)) != nbd.OK {
		t.Error("the forced detach ran after its caller had gone")
	}
}

func TestASlowRemovalHoldsUpOnlyALoginToItsPath(t *testing.T) {
	s := newSite(t, "")
	stopped, proceed := s.slowDriver("first", true)
	const a = "[[target]]\nname = 'a'\npaths = ['PORT0']\n"
	s.reload(a)
	s.login("a")
	logout := inBackground(func() error { return s.logout("a", true) })
	<-stopped

	s.loop.Call(func() { s.target.AddLUN(2, sim.LUNConfig{Serial: "third", SizeBytes: 64 << 10}) })
	s.eventually("the new LUN", func() bool { return len(s.engine.Snapshot().Disks) == 3 })
	_, err := s.Rescan(t.Context(), control.RescanRequest{})
	if s.must(err); len(s.status().Devices) != 2 {
		t.Errorf("a path that is leaving got a new device: %s", s.summary())
	}
	reload := inBackground(func() error { _, err := s.Reload(t.Context()); return err })
	select {
	case err := <-reload:
		t.Fatalf("a reload counted on a path that is leaving, and gave %v", err)
	case <-time.After(100 * time.Millisecond):
	}
	proceed()
	s.must(errors.Join(<-logout, <-reload))
	s.await("a config up up; first up up; second up up; third up up")
}

func TestADiskGoesWithTheLastOfTwoLogoutsThatOverlap(t *testing.T) {
	s := newSite(t, "")
	stopped, proceed := s.slowDriver("first", true)
	s.reload("[[target]]\nname = 'a'\npaths = ['PORT0']\n[[target]]\nname = 'b'\npaths = ['PORT1']\nluns = [1]\n")
	s.login("a")
	s.login("b")
	first := inBackground(func() error { return s.logout("a", false) })
	<-stopped
	s.must(s.logout("b", false))
	proceed()
	s.must(<-first)
	s.await("")
}

func TestAStopWaitsForAnExportThatIsBeingMade(t *testing.T) {
	s := loggedIn(t, "", 0)
	stopped, proceed := s.slowDriver("third", false)
	s.loop.Call(func() { s.target.AddLUN(2, sim.LUNConfig{Serial: "third", SizeBytes: 64 << 10}) })
	<-stopped
	context.AfterFunc(s.gate.life, proceed)
	s.stop()
	if n := LeftSockets(s.dir); n != 3 {
		t.Errorf("the stop knew of %d sockets", n)
	}
}

func TestAKeyThatIsSlowToRegisterHoldsUpNoCommand(t *testing.T) {
	s := loggedIn(t, "", 0)
	var asked atomic.Bool
	s.loop.Call(func() {
		s.target.Intercept = func(c sim.Command) sim.Fault {
			if c.Op != sim.OpReserveOut || c.LUN != 0 {
				return sim.Fault{}
			}
			asked.Store(true)
			return sim.Fault{Drop: true}
		}
	})
	s.reload("reservation_key = 'a1'")
	s.eventually("the registration", asked.Load)
	s.must(s.detach(s.status().Devices[1].ID))
	// The reconciler takes no caller until it has done waiting.
	select {
	case s.reconciler.callers <- make(chan error, 1):
		t.Error("the detach waited for the key")
	case <-time.After(100 * time.Millisecond):
	}
}
