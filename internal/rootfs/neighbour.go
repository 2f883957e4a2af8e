package rootfs

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/text"
	"srpd/nbd"
)

const (
	// askTimeout keeps the ordinary daemon's status from waiting for an instance that hangs.
	askTimeout = 2 * time.Second
	// mark begins the names of the instance's targets and paths. No other name can begin with it.
	mark = "@"
)

var errRootsPortID = &control.Error{
	Code: control.CodeInvalid, Message: fmt.Sprintf("initiator_ext=%s is the root's, and a second login with it would evict the root; leave it out", initiatorExt),
}

// A Neighbour is the ordinary daemon's view of the root instance. On other hosts it changes nothing.
type Neighbour struct{ devices []nbd.Device }

// FindNeighbour looks once: the root has its device before anything on it runs.
func FindNeighbour() (Neighbour, error) {
	devices, err := rootDevices()
	if _, notAsked := ReadSettings(); err != nil && notAsked == nil {
		return Neighbour{}, fmt.Errorf("look for the root's device: %w", err)
	}
	return Neighbour{devices}, nil
}

// Check gives a loader that refuses a config with the root's port ID.
func (n Neighbour) Check(load func() (*config.Config, error)) func() (*config.Config, error) {
	if len(n.devices) == 0 {
		return load
	}
	return func() (*config.Config, error) {
		c, err := load()
		if err != nil {
			return nil, err
		}
		for _, target := range c.Targets {
			if slices.ContainsFunc(target.Paths, hasRootsPortID) {
				return nil, errRootsPortID
			}
		}
		return c, nil
	}
}

func hasRootsPortID(t initiator.Target) bool { return t.InitiatorExt == initiatorExt }

// Withhold is the ordinary daemon's daemon.Options.Withhold. Another head may give the root's WWID with another serial.
func (n Neighbour) Withhold(disk initiator.Identity) string {
	for _, d := range n.devices {
		if id := diskOf(d); id == disk.ID || disk.WWID != "" && strings.HasPrefix(string(id), disk.WWID+"-") {
			return "it is the root, which is served as " + d.Path()
		}
	}
	return ""
}

// Beside gives a service that shows the root too.
func (n Neighbour) Beside(s control.Service) control.Service {
	if len(n.devices) == 0 {
		return s
	}
	return beside{s, n.devices, control.NewClient(Socket)}
}

type beside struct {
	control.Service
	devices  []nbd.Device
	instance control.Reader
}

func (b beside) Status(ctx context.Context) (control.Status, error) {
	s, err := b.Service.Status(ctx)
	if err != nil {
		return s, err
	}
	s.Detached = slices.DeleteFunc(s.Detached, func(d control.DetachedDisk) bool { return b.isRoot(d.ID) })
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	root, err := b.instance.Status(ctx)
	if err != nil {
		for _, d := range b.devices {
			s.Devices = append(s.Devices, control.Device{
				Root: true, ID: string(diskOf(d)), Path: d.Path(), State: control.DeviceHolding, Reason: "the root instance does not answer: " + text.Clean(err.Error()),
				Mounts: []string{}, Paths: []control.PathLUN{},
			})
		}
		return s, nil
	}
	markAsRoot(root.Targets, root.Devices)
	s.Targets, s.Devices = append(root.Targets, s.Targets...), append(root.Devices, s.Devices...)
	return s, nil
}

func markAsRoot(targets []control.Target, devices []control.Device) {
	markLUNs := func(luns []control.PathLUN) {
		for i := range luns {
			luns[i].Target, luns[i].Path = mark+luns[i].Target, mark+luns[i].Path
		}
	}
	for i := range targets {
		t := &targets[i]
		t.Name = mark + t.Name
		for j := range t.Paths {
			t.Paths[j].Name = mark + t.Paths[j].Name
			markLUNs(t.Paths[j].LUNs)
		}
	}
	for i := range devices {
		devices[i].Root = true
		markLUNs(devices[i].Paths)
	}
}

func (b beside) isRoot(name string) bool {
	return strings.HasPrefix(name, mark) ||
		slices.ContainsFunc(b.devices, func(d nbd.Device) bool { return name == d.Path() || name == d.Name() || name == string(diskOf(d)) })
}

func (b beside) Show(ctx context.Context, req control.NameRequest) (control.ShowResult, error) {
	if !b.isRoot(req.Name) {
		return b.Service.Show(ctx, req)
	}
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	r, err := b.instance.Show(ctx, control.NameRequest{Name: strings.TrimPrefix(req.Name, mark)})
	if errors.Is(err, control.ErrNoDaemon) {
		err = errors.New("the root instance does not answer")
	}
	markAsRoot(r.Targets, r.Devices)
	return r, err
}

// Login refuses a target string that was copied from the root's paths.
func (b beside) Login(ctx context.Context, req control.LoginRequest) (r control.LoginResult, _ error) {
	if t, _, err := config.ParseTarget(req.Target); err == nil && hasRootsPortID(t) {
		return r, errRootsPortID
	}
	return b.Service.Login(ctx, req)
}

func (b beside) Logout(ctx context.Context, req control.LogoutRequest) (r control.LogoutResult, _ error) {
	if b.isRoot(req.Target) {
		return r, errRoot
	}
	return b.Service.Logout(ctx, req)
}

// Reservation refuses the root under any name, since a reservation of this daemon's would keep the instance from writing.
func (b beside) Reservation(ctx context.Context, req control.ReservationRequest) (r control.ReservationResult, _ error) {
	shown, _ := b.Service.Show(ctx, control.NameRequest{Name: req.Device}) // A wrong name fails again below.
	if b.isRoot(req.Device) || b.isRoot(shown.Device) {
		return r, &control.Error{Code: control.CodeBusy, Message: "that is the root; its reservations take --socket " + Socket}
	}
	return b.Service.Reservation(ctx, req)
}

func (b beside) Detach(ctx context.Context, req control.DetachRequest) (r control.DetachResult, _ error) {
	if b.isRoot(req.Device) {
		return r, errRoot
	}
	return b.Service.Detach(ctx, req)
}
