package rootfs

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"

	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/export"
	"srpd/nbd"
)

// rootDevices asks the kernel, so the answer holds while no instance runs.
func rootDevices() ([]nbd.Device, error) {
	all, err := nbd.List("/sys")
	return slices.DeleteFunc(all, func(d nbd.Device) bool { return !strings.HasPrefix(d.Backend, export.RootPrefix) }), err
}

func diskOf(d nbd.Device) initiator.DiskID {
	return initiator.DiskID(strings.TrimPrefix(d.Backend, export.RootPrefix))
}

// Withhold gives the root instance's daemon.Options.Withhold. It tells the console each reason once.
func (s Settings) Withhold() func(initiator.Identity) string {
	var said sync.Map
	return func(disk initiator.Identity) string {
		devices, _ := rootDevices() // With an error no device is made.
		reason := s.refusal(disk, devices)
		if _, again := said.LoadOrStore(reason, true); reason != "" && !again {
			say(urgent, reason)
		}
		return reason
	}
}

func (s Settings) refusal(disk initiator.Identity, devices []nbd.Device) string {
	switch {
	case slices.ContainsFunc(devices, func(d nbd.Device) bool { return diskOf(d) == disk.ID }):
		return "" // A device that is there must be served.
	case s.wwid != "" && disk.WWID != s.wwid:
		return fmt.Sprintf("LUN %d has the WWID %q, and %s asks for %s", s.lun, disk.WWID, parameter, s.wwid)
	case disk.Fingerprint == "":
		return fmt.Sprintf("LUN %d has no serial or WWID, so it cannot be the root", s.lun)
	case len(devices) > 0: // The ordinary daemon may be serving it by now.
		return fmt.Sprintf("%s is not the disk that the root is on", disk.ID)
	}
	return ""
}

// Instance is the root instance's service. Nothing that it offers can take the root away.
type Instance struct{ control.Service }

var errRoot = &control.Error{Code: control.CodeBusy, Message: "the root's device and its paths stay until the host goes down"}

// Login implements control.Service.
func (Instance) Login(context.Context, control.LoginRequest) (r control.LoginResult, _ error) {
	return r, &control.Error{Code: control.CodeInvalid, Message: "the root instance serves only the root; leave --socket out"}
}

// Logout implements control.Service.
func (Instance) Logout(context.Context, control.LogoutRequest) (r control.LogoutResult, _ error) {
	return r, errRoot
}

// Detach implements control.Service.
func (Instance) Detach(context.Context, control.DetachRequest) (r control.DetachResult, _ error) {
	return r, errRoot
}

// SetPath implements control.Service. To enable a path again would take a program from the root.
func (Instance) SetPath(context.Context, control.PathRequest) (r control.StatusResult, _ error) {
	return r, errRoot
}
