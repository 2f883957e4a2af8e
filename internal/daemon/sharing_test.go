package daemon

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/export"
	sim "srpd/internal/testing/simtarget"
	"srpd/nbd"
)

func (s *site) firstDisk() initiator.DiskID { return initiator.DiskID(s.status().Devices[0].ID) }

func (s *site) wantSettings(want string) {
	s.Helper()
	if d := s.status().Devices[0]; fmt.Sprint(d.Sharing, " ", d.UnflushedWrites, " ", d.Fence) != want {
		s.Fatalf("in force: %s %s %s; want %s", d.Sharing, d.UnflushedWrites, d.Fence, want)
	}
}

func mentions(notes []string, words string) bool {
	return slices.ContainsFunc(notes, func(n string) bool { return strings.Contains(n, words) })
}

func TestLoginSetsSharingAndSaysWhenItMatters(t *testing.T) {
	s := loggedIn(t, "")
	if r := s.login(s.specs[0]); len(r.Notes) != 1 || !mentions(r.Notes, "--sharing") {
		t.Fatalf("notes: %q", r.Notes)
	}
	s.wantSettings("shared fua lun-reset")
	_, err := s.Login(t.Context(), control.LoginRequest{Target: s.specs[0], Sharing: "mine"})
	s.wantError(err, control.CodeInvalid, "not a kind of sharing")
	if r, err := s.Login(t.Context(), control.LoginRequest{Target: s.specs[0], Sharing: "shared"}); err != nil || len(r.Notes) > 0 {
		t.Fatal(r.Notes, err)
	}
	s.kill(func() {})
	s.configure("unflushed_writes = 'replay'")
	s.start()
	s.login(s.specs[0])
	s.wantSettings("shared fua lun-reset")

	s.reload("[[target]]\nname = 'b'\npaths = ['PORT0']")
	_, err = s.Login(t.Context(), control.LoginRequest{Target: "b", Sharing: "exclusive"})
	s.wantError(err, control.CodeInvalid, "is in the config")
}

func TestRuleSetsSharing(t *testing.T) {
	s := loggedIn(t, "[discovery]\nauto_login = false\nrules = ['a sharing=exclusive']")
	s.login(config.FormatTarget(s.target.NativeSpec(0)))
	s.wantSettings("exclusive replay lun-reset")
	s.reload("")
	s.wantSettings("shared fua lun-reset")
}

func TestSaferSettingsHoldWhicheverTargetLogsInFirst(t *testing.T) {
	for slow := range 2 {
		t.Run(fmt.Sprint("port ", slow, " is slow"), func(t *testing.T) {
			s := loggedIn(t, "")
			s.loop.Call(func() { s.target.Port(slow).Latency = 20 * time.Millisecond })
			s.reload("[[target]]\nname = 'strict'\npaths = ['PORT0']\n" +
				"[[target]]\nname = 'lax'\npaths = ['PORT1']\nsharing = 'exclusive'\nfence = 'none'")
			s.await("strict config up up; lax config up up; first up up up; second up up up")
			s.wantSettings("shared fua lun-reset")
			if got := s.status().Devices[0].Conflicts; !strings.Contains(got, "sharing = shared") {
				t.Errorf("conflicts: %q", got)
			}
			s.stop()
			s.before = func() { s.target.Port(0).SetWire(sim.Unplugged) }
			s.start()
			s.eventually("the lax path", func() bool { return s.status().Devices[0].State == control.DeviceDegraded })
			s.wantSettings("shared fua lun-reset")
		})
	}
}

func TestDroppedTargetKeepsItsSettingsWhileItsDeviceIsInUse(t *testing.T) {
	s := loggedIn(t, "")
	s.reload("[[target]]\nname = 'b'\npaths = ['PORT0']\nfence = 'none'\nsharing = 'shared'")
	s.await("b config up up; first up up; second up up")
	s.client(0)
	s.reload("")
	s.wantSettings("shared fua none")

	// Only a kernel device keeps such a target over a restart.
	id := s.firstDisk()
	s.stop()
	var err error
	s.Daemon, err = s.open()
	s.must(err)
	s.model.drivers[config.ExportSocket] = withOrphan{s.model.drivers[config.ExportSocket], id}
	s.must(s.Start())
	s.wantSettings("shared fua none")
}

type withOrphan struct {
	export.Driver
	id initiator.DiskID
}

func (d withOrphan) Orphans([]initiator.DiskID) map[initiator.DiskID][]export.Orphan {
	return map[initiator.DiskID][]export.Orphan{d.id: {{Path: "/dev/left"}}}
}

func TestRefusedLoginLeavesNoPathEvenInAnOutage(t *testing.T) {
	s := loggedIn(t, "", 0)
	s.loop.Call(func() { s.target.Port(0).SetWire(sim.Unplugged); s.target.Port(0).Cut() })
	const outage = "a login down reconnecting; first holding down; second holding down"
	s.await(outage)
	_, err := s.Login(t.Context(), control.LoginRequest{Target: s.specs[1], Name: "ro", ReadOnly: true})
	s.wantError(err, control.CodeInvalid, "logged in for writing")
	if got := s.summary(); got != outage {
		t.Fatalf("left %s", got)
	}
	s.loop.Call(func() { s.target.Port(0).SetWire(sim.Open) })
	if errno := s.client(0).do(nbd.OpWrite, block(1)); errno != nbd.OK {
		t.Fatalf("errno %d", errno)
	}
}

func TestReloadThatMovesATargetKeepsItsDevices(t *testing.T) {
	const at = "[[target]]\nname = 'b'\npaths = ['PORT%d']"
	s := loggedIn(t, "")
	s.reload(fmt.Sprintf(at, 0))
	s.await("b config up up; first up up; second up up")
	c, unused := s.client(0), s.status().Devices[1]
	moved := func(port int) {
		s.eventually("the move", func() bool {
			paths := s.status().Targets[0].Paths
			return len(paths) == 1 && paths[0].Spec == s.specs[port]
		})
		if c.do(nbd.OpWrite, block(byte(port))) != nbd.OK || s.firstByte() != byte(port) {
			t.Fatal("the client lost its disk")
		}
		if d := s.status().Devices[1]; d.Path != unused.Path || d.IO["read"].Requests != 1 {
			t.Fatalf("the unused device was made anew: %+v", d)
		}
	}
	idle := s.client(1)
	idle.do(nbd.OpRead, block(0))
	s.must(idle.Close())
	if r := s.reload(fmt.Sprintf(at, 1)); len(r.Notes) > 0 {
		t.Fatalf("notes: %q", r.Notes)
	}
	moved(1)

	s.loop.Call(func() { s.target.Admit = func(*sim.Port, sim.Login) error { return errors.New("not yet") } })
	if r := s.reload(fmt.Sprintf(at, 0)); !mentions(r.Notes, "keeps its old paths") {
		t.Fatalf("notes: %q", r.Notes)
	}
	s.loop.Call(func() { s.target.Admit = nil })
	moved(0)
}

func TestLogoutThatRacesANewPathLeavesNoDeadExport(t *testing.T) {
	const early = "unflushed_writes = 'trust'\n"
	s := loggedIn(t, early, 0)
	s.writeAndLeave()
	s.loop.Call(func() { s.target.Port(1).SetWire(sim.Unplugged) })
	s.reload(early + "[[target]]\nname = 'b'\npaths = ['PORT1']")
	s.loop.Call(func() {
		s.target.Intercept = func(c sim.Command) sim.Fault {
			if c.Op != sim.OpSyncCache {
				return sim.Fault{}
			}
			s.target.Port(1).SetWire(sim.Open)
			return sim.Fault{Backend: 3 * time.Second}
		}
	})
	s.must(s.logout("a", false))
	s.await("b config up up; first up up; second up up")
	if errno := s.client(0).do(nbd.OpWrite, block(1)); errno != nbd.OK {
		t.Fatalf("errno %d", errno)
	}
	s.loop.Call(func() { s.target.Intercept = nil })
}

func TestTwinsKeepTheirNamesWhicheverReturnsFirst(t *testing.T) {
	s := loggedIn(t, "")
	var other *sim.Target
	var twin *sim.LUN
	addTwin := func() {
		s.target.Map(1, nil)
		other = s.fabric.AddTarget(sim.TargetConfig{})
		twin = other.AddLUN(0, s.luns[0].Config())
		s.luns[0].Poke(block(1), 0)
		twin.Poke(block(2), 0)
	}
	s.loop.Call(addTwin)
	first, r := s.login(s.specs[0]).Devices[0], s.login(config.FormatTarget(other.Spec(0)))
	lun := r.Target.Paths[0].Name + ":0"
	if len(r.Devices) > 0 || !mentions(r.Notes, "'srpd accept "+first.ID+" "+lun+"'") || !mentions(r.Notes, "'srpd attach "+lun+"'") {
		t.Fatalf("got %+v", r)
	}
	var second control.Device
	for _, modified := range []bool{true, false} {
		attached, err := s.Attach(t.Context(), control.NameRequest{Name: lun})
		s.must(err)
		if second = attached.Devices[0]; second.Path == first.Path || attached.Modified != modified || !strings.Contains(second.Twin, initiator.TwinCure) {
			t.Fatalf("got %+v", attached)
		}
	}
	s.must(s.logout(first.ID, false))
	s.must(s.logout(second.ID, false))
	s.stop()
	s.before = addTwin
	s.start()
	if a, b := s.login(config.FormatTarget(other.Spec(0))).Devices[0], s.login(s.specs[0]).Devices[0]; a.ID != second.ID || b.ID != first.ID {
		t.Fatalf("%s and %s came back as %s and %s", second.ID, first.ID, a.ID, b.ID)
	}
}

func TestAcceptResumesARenamedDiskForGood(t *testing.T) {
	s := loggedIn(t, "", 0)
	before := s.status().Devices[0]
	r, err := s.Accept(t.Context(), control.AcceptRequest{Device: before.ID})
	if err != nil || r.Modified || !mentions(r.Notes, "no refused path") {
		t.Fatalf("with nothing to accept: %+v, %v", r, err)
	}
	s.stop()
	s.before = func() { s.luns[0].Change(func(c *sim.LUNConfig) { c.Serial = "0a1b" }) }
	s.start()
	s.eventually("the refusal", func() bool { return strings.Contains(s.status().Devices[0].Reason, `serial "0a1b", was "first"`) })
	_, err = s.Accept(t.Context(), control.AcceptRequest{Device: before.ID})
	s.must(err)
	for range 2 {
		if s.await(onePath); s.status().Devices[0].Path != before.Path || s.client(0).do(nbd.OpWrite, block(0)) != nbd.OK {
			t.Fatalf("got %+v", s.status().Devices[0])
		}
		s.kill(func() {})
		s.start()
	}
}

func TestSecondHeadJoinsByANameOrByAccept(t *testing.T) {
	for _, name := range []string{"a", "b"} {
		t.Run(name, func(t *testing.T) {
			s := loggedIn(t, "", 0)
			var head string
			s.before = func() {
				other := s.fabric.AddTarget(sim.TargetConfig{})
				other.Map(3, s.luns[0])
				head = config.FormatTarget(other.Spec(0))
			}
			s.loop.Call(s.before)
			r, err := s.Login(t.Context(), control.LoginRequest{Target: head, Name: name})
			s.must(err)
			if mentions(r.Notes, "unconfirmed") != (name == "b") {
				t.Fatalf("notes: %q", r.Notes)
			}
			accept := control.AcceptRequest{Device: string(s.firstDisk()), LUN: "a/1:1"}
			_, err = s.Accept(t.Context(), accept)
			s.wantError(err, control.CodeInvalid, "not an unconfirmed LUN")
			accept.LUN = r.Target.Paths[len(r.Target.Paths)-1].Name + ":3"
			if r, err := s.Accept(t.Context(), accept); err != nil || r.Modified != (name == "b") {
				t.Fatalf("got %+v, %v", r, err)
			}
			s.kill(func() {})
			s.start()
			s.eventually("both heads", func() bool { return strings.Contains(s.summary(), "first up up up") })
		})
	}
}
