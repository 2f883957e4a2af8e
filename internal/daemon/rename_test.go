package daemon

import (
	"testing"

	"srpd/internal/control"
)

func TestARepeatedLoginRenamesOrSaysWhyNot(t *testing.T) {
	s := loggedIn(t, "[[lun]]\ntarget = 'b'\nnumber = 0\nalias = 'db'\nread_only = true\n", 0)
	for _, step := range []struct {
		req        control.LoginRequest
		name, note string
		modified   bool
	}{
		{control.LoginRequest{Name: "a"}, "a", "", false},
		{control.LoginRequest{Sharing: "exclusive"}, "a", "", true},
		{control.LoginRequest{Sharing: "exclusive"}, "a", "", false},
		{control.LoginRequest{Name: "db"}, "a", "not renamed to db: the [[lun]] on line 3 has that alias", false},
		{control.LoginRequest{Name: "b"}, "b", "a is now called b", true},
		{control.LoginRequest{Name: "c"}, "b", "not renamed to c: the [[lun]] on line 3 would cease to apply", false},
	} {
		step.req.Target = s.specs[0]
		r, err := s.Login(t.Context(), step.req)
		if err != nil || r.Target.Name != step.name || r.Modified != step.modified || step.note != "" && !mentions(r.Notes, step.note) {
			t.Fatalf("%+v gave %s, %v, %q, %v", step.req, r.Target.Name, r.Modified, r.Notes, err)
		}
	}
	if d := s.status().Devices[0]; d.Alias != "db" || !d.ReadOnly {
		t.Errorf("the table of its new name does not apply: %+v", d)
	}
	s.kill(func() {})
	s.start()
	if name := s.status().Targets[0].Paths[0].Name; name != "b/1" {
		t.Errorf("after a kill its path is %s", name)
	}
}
