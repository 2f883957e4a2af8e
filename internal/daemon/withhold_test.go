package daemon

import (
	"testing"

	"srpd/initiator"
	"srpd/internal/control"
)

func TestWithheldDiskGetsNoDevice(t *testing.T) {
	s := newSite(t, "")
	s.stop()
	s.withhold = func(disk initiator.Identity) string {
		if disk.Serial == "first" {
			return "it is the root"
		}
		return ""
	}
	s.start()
	if r := s.login(s.specs[0]); !mentions(r.Notes, "gets no device: it is the root") || mentions(r.Notes, "srpd attach") {
		t.Errorf("the login says %q", r.Notes)
	}
	s.awaitLUNs("detached up")
	status := s.status()
	if reason := status.Targets[0].Paths[0].LUNs[0].Reason; len(status.Devices) != 1 || reason != "it is the root" {
		t.Fatalf("the reason is %q, with the devices %+v", reason, status.Devices)
	}
	_, err := s.Attach(s.Context(), control.NameRequest{Name: status.Detached[0].ID})
	s.wantError(err, control.CodeBusy, "it is the root")
}
