package daemon

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"srpd/internal/control"
	sim "srpd/internal/testing/simtarget"
	"srpd/nbd"
)

func (s *site) detach(name string) error {
	_, err := s.Detach(s.Context(), control.DetachRequest{Device: name})
	return err
}

func (s *site) attach(name string) control.AttachResult {
	s.Helper()
	r, err := s.Attach(s.Context(), control.NameRequest{Name: name})
	s.must(err)
	return r
}

func (s *site) awaitLUNs(want string) {
	s.Helper()
	s.eventually("the LUNs to be "+want, func() bool {
		var states []string
		for _, lun := range s.status().Targets[0].Paths[0].LUNs {
			states = append(states, lun.State)
		}
		return strings.Join(states, " ") == want
	})
}

func TestDetachLeavesNeighboursAndOutlastsARestart(t *testing.T) {
	s := loggedIn(t, "", 0)
	first, user, neighbour := s.status().Devices[0], s.client(0), s.client(1)
	user.do(nbd.OpWrite, block(1))
	s.wantError(s.detach(first.Path), control.CodeBusy, "open in 1 client")
	s.wantError(s.detach("a"), control.CodeInvalid, "not one device")
	s.must(user.Close())
	s.must(s.detach(first.Path))
	got := make([]byte, 512)
	if s.loop.Call(func() { s.luns[0].PeekMedium(got, 0) }); got[0] != 1 || neighbour.do(nbd.OpWrite, block(2)) != nbd.OK {
		t.Fatal("the disk was not flushed, or its neighbour went too")
	}
	s.awaitLUNs("detached up")
	s.kill(func() {})
	s.start()
	if r := s.login("a"); len(r.Devices) != 1 || !mentions(r.Notes, "srpd attach "+first.ID) || s.resets() > 0 {
		t.Fatalf("got %+v after %d resets", r, s.resets())
	}
	for _, name := range []string{first.WWID, first.ID} {
		if r := s.attach(name); len(r.Devices) != 1 || r.Devices[0].Path != first.Path {
			t.Fatalf("got %+v", r)
		}
	}
}

func TestAttachAtOnceAfterDetach(t *testing.T) {
	s := loggedIn(t, "[[lun]]\ntarget = 'a'\nnumber = 0\nalias = 'db'\n", 0)
	for _, name := range []string{"db", "a"} {
		s.must(s.detach("db"))
		if r := s.attach(name); len(r.Devices) != 1 || r.Devices[0].Alias != "db" {
			t.Fatalf("attach %s gave %+v", name, r)
		}
	}
}

func TestRetiredLUNLeavesNoTrace(t *testing.T) {
	for _, detachFirst := range []bool{false, true} {
		t.Run(fmt.Sprint("detached first: ", detachFirst), func(t *testing.T) {
			s := loggedIn(t, "", 0)
			id := s.status().Devices[1].ID
			if detachFirst {
				s.must(s.detach(id))
				s.awaitLUNs("up detached")
			}
			if s.loop.Call(func() { s.target.Map(1, nil) }); !detachFirst {
				s.awaitLUNs("up missing")
				s.must(s.detach(id))
			}
			s.awaitLUNs("up")
			s.loop.Call(func() { s.target.AddLUN(1, sim.LUNConfig{Serial: "new", SizeBytes: sparseBytes}) })
			s.await("a login up up; first up up; new up up")
		})
	}
}

func TestManagementLUNIsExportedOnlyOnRequest(t *testing.T) {
	s := loggedIn(t, "")
	s.before = func() { s.luns[1].Change(func(c *sim.LUNConfig) { c.Model = "Universal Xport" }) }
	s.loop.Call(s.before)
	if r := s.login(s.specs[0]); len(r.Devices) != 1 || len(s.attach(r.Target.Name).Devices) > 0 {
		t.Fatalf("got %+v", r)
	}
	s.attach(strings.TrimPrefix(s.status().Targets[0].Paths[0].LUNs[1].Reason, "srpd attach "))
	s.stop()
	s.start()
	s.awaitLUNs("up up")
}

func TestNarrowingLUNsDetachesWhatIsUnused(t *testing.T) {
	s := loggedIn(t, "", 0)
	c := s.client(0)
	if r := s.reload("luns = [7]"); len(r.Notes) != 2 || !mentions(r.Notes, "open in 1 client") || !mentions(r.Notes, "detached") {
		t.Fatalf("notes: %q", r.Notes)
	}
	if s.await("a login up up; first up up"); c.do(nbd.OpWrite, block(1)) != nbd.OK {
		t.Fatal("the device in use went")
	}
}

func TestOptionsAndAliasOfOneLUN(t *testing.T) {
	s := loggedIn(t, "", 0)
	devices, link := s.status().Devices, filepath.Join(s.dir, "by-alias/db")
	wantAlias := func(device int) {
		t.Helper()
		r, err := s.Show(t.Context(), control.NameRequest{Name: "db"})
		to, linkErr := os.Readlink(link)
		if s.must(errors.Join(err, linkErr)); r.Devices[0].ID != devices[device].ID || filepath.Base(to) != filepath.Base(devices[device].Path) {
			t.Fatalf("db is %s, and its link leads to %s", r.Devices[0].ID, to)
		}
	}
	s.reload("hold = '1h'\n[[lun]]\ntarget = 'a'\nnumber = 1\nalias = 'db'\nread_only = true")
	wantAlias(1)
	if s.client(0).do(nbd.OpWrite, block(1)) != nbd.OK || s.client(1).do(nbd.OpWrite, block(1)) != nbd.EPERM {
		t.Fatal("read_only did not hold for just that LUN")
	}
	r, err := s.Show(t.Context(), control.NameRequest{Name: "db"})
	for _, want := range []string{"{read_only true [[lun]], line 8}", "{hold 1h0m0s [defaults], line 3}", "{fence lun-reset default}", "{luns all default}"} {
		if err != nil || !strings.Contains(fmt.Sprint(r.Settings), want) {
			t.Errorf("%v lacks %s; %v", r.Settings, want, err)
		}
	}

	s.stop()
	s.configure("[[lun]]\nwwid = '" + devices[0].WWID + "'\nalias = 'db'")
	s.start()
	s.await(onePath)
	wantAlias(0)
	s.must(s.detach("db"))
	if _, err := os.Lstat(link); err == nil {
		t.Error("the link outlived its socket")
	}
	s.attach("db")
	wantAlias(0)
	if trace, err := s.Trace(t.Context(), control.NameRequest{Name: "db"}); err != nil || !strings.Contains(fmt.Sprint(trace), "INQUIRY") {
		t.Errorf("got %v, %v", trace, err)
	}
}
