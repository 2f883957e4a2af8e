// Package fence is a fence agent for Pacemaker, on top of the control API.
//
// Debian's fence_scsi and fence_mpath ignore how their preempt ended, and report success once the key is
// gone. That is before a write which is stuck in the target has ended, so no stand-in could make them safe.
package fence

import (
	"bufio"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"time"

	"srpd/initiator"
	"srpd/internal/control"
)

// Metadata describes the agent to a cluster manager.
//
//go:embed metadata.xml
var Metadata string

// ErrOff is the outcome of "status" for a node whose key is on none of the devices.
var ErrOff = errors.New("the node is off")

// bootWait is how long "on" waits for a device, which may come after the cluster has started.
const bootWait = 15 * time.Second

// Options are the agent's parameters.
type Options struct {
	Action, Devices, Plug string
}

// Read takes NAME=VALUE lines. Cluster managers add names of their own, which mean nothing here.
func (o *Options) Read(r io.Reader) error {
	lines := bufio.NewScanner(r)
	for lines.Scan() {
		name, value, _ := strings.Cut(lines.Text(), "=")
		switch value = strings.Trim(strings.TrimSpace(value), `"`); strings.TrimSpace(name) {
		case "action":
			o.Action = value
		case "devices":
			o.Devices = value
		case "plug", "port":
			o.Plug = value
		}
	}
	return lines.Err()
}

// An Agent acts through the daemon of the node that it runs on.
type Agent struct {
	Call    func(context.Context, control.ReservationRequest) (control.ReservationResult, error)
	Watched WatchList
}

// Run does any action but "metadata".
func (a Agent) Run(ctx context.Context, o Options) error {
	action := strings.ToLower(o.Action)
	devices := strings.FieldsFunc(o.Devices, func(r rune) bool { return r == ',' || r == ' ' })
	key, keyErr := initiator.ParseKey(o.Plug)
	switch {
	case !slices.Contains([]string{"on", "off", "status", "monitor", "validate-all"}, action):
		return fmt.Errorf("%.40q is not an action: write on, off, status, monitor, metadata or validate-all", o.Action)
	case len(devices) == 0:
		return errors.New("devices is missing: list the shared devices, separated by commas")
	case action == "validate-all":
		return nil
	case action == "monitor":
		return each(devices, func(device string) error { return a.do(ctx, device, control.ActionShow, 0) })
	case keyErr != nil:
		return fmt.Errorf("plug: %w; give each node its key in pcmk_host_map", keyErr)
	case action == "on":
		return each(devices, func(device string) error { return a.on(ctx, device, key) })
	case action == "off":
		return a.off(ctx, devices, key)
	}
	return a.status(ctx, devices, key)
}

// off preempts even if the key is gone, since an earlier attempt may have left a write running. The
// first device decides between two nodes that fence each other, or each could win some.
func (a Agent) off(ctx context.Context, devices []string, victim initiator.Key) error {
	preempt := func(device string) error {
		_, err := a.Call(ctx, control.ReservationRequest{Device: device, Action: control.ActionPreempt, Victim: victim.String()})
		return err
	}
	err := preempt(devices[0])
	if control.HasCode(err, control.CodeConflict) {
		return err
	}
	return errors.Join(err, each(devices[1:], preempt))
}

// each works on all devices at once, so that one which is stuck does not leave the others open.
func each(devices []string, f func(string) error) error {
	errs := make([]error, len(devices))
	var all sync.WaitGroup
	for i, device := range devices {
		all.Go(func() { errs[i] = f(device) })
	}
	all.Wait()
	return errors.Join(errs...)
}

func (a Agent) do(ctx context.Context, device string, action control.ReservationAction, key initiator.Key) error {
	req := control.ReservationRequest{Device: device, Action: action}
	if key != 0 {
		req.Key = key.String()
	}
	_, err := a.Call(ctx, req)
	return err
}

func (a Agent) on(ctx context.Context, device string, key initiator.Key) error {
	req := control.ReservationRequest{Device: device, Action: control.ActionRegister, Key: key.String()}
	registered, err := a.Call(ctx, req)
	for end := time.Now().Add(bootWait); time.Now().Before(end) && (errors.Is(err, control.ErrNoDaemon) || control.HasCode(err, control.CodeNotFound)); {
		time.Sleep(bootWait / 100)
		registered, err = a.Call(ctx, req)
	}
	if err != nil {
		return err
	}
	if err := a.Watched.add(registered.Device.ID); err != nil {
		return fmt.Errorf("note %s for the watchdog: %w", device, err)
	}
	if err = a.do(ctx, device, control.ActionReserve, key); control.HasCode(err, control.CodeConflict) {
		// Another node's reservation does as well, if it admits this one.
		now, showErr := a.Call(ctx, control.ReservationRequest{Device: device, Action: control.ActionShow})
		if r := now.Reservation; showErr == nil && r.Type != "" && !r.KeptOut {
			return nil
		}
	}
	return err
}

// status says "on" if the node can write any of the devices.
func (a Agent) status(ctx context.Context, devices []string, key initiator.Key) error {
	for _, device := range devices {
		now, err := a.Call(ctx, control.ReservationRequest{Device: device, Action: control.ActionShow})
		if r := now.Reservation; err != nil || r.Type == "" || slices.Contains(r.Keys, key.String()) {
			return err
		}
	}
	return ErrOff
}
