package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
)

const (
	// defaultWait is what systemd gives a device.
	defaultWait   = "90s"
	waitPollEvery = 200 * time.Millisecond
)

// A waitResult has the devices that were waited for.
type waitResult struct {
	Devices []control.Device `json:"devices"`
}

func newWaitCommand(g *globals) *cobra.Command {
	var limit string
	cmd := &cobra.Command{
		Use:   "wait [TARGET|DEVICE|ALIAS]...",
		Short: "Wait until devices can be used",
		Long: `Wait until each device serves I/O, and each target has all its devices, by any one path.
With no name, wait for every target that the daemon knows. It also waits for the daemon
to start, and for udev's links. At the timeout it says what is missing and exits 9, or 5
for a name that never came to exist, or 3 if the daemon never answered.`,
		Example: `  srpd wait array1 && zpool import tank
  srpd wait --timeout 10m db logs`,
		Args:              takesArgs(0, initiator.MaxLUNs, "targets and devices"),
		ValidArgsFunction: completeFromStatus(g, targetNames, deviceNames),
		RunE: func(cmd *cobra.Command, names []string) error {
			timeout, err := config.ParseDuration(limit)
			if err != nil || timeout < 0 {
				return invalidInput(fmt.Errorf("--timeout: want a duration with its unit, such as 90s or 10min, not %.40q", limit))
			}
			w := waiter{client: g.client(), names: names, timeout: timeout, deadline: time.Now().Add(timeout)}
			stop := showWaiting(cmd, "Waiting")
			devices, err := w.run(cmd.Context())
			stop()
			if err != nil {
				return err
			}
			return showResult(cmd, g, waitResult{devices}, func(*page) {})
		},
	}
	cmd.Flags().StringVarP(&limit, "timeout", "t", defaultWait, "give up after `DURATION`; 0 looks once")
	return cmd
}

type waiter struct {
	client   *control.Client
	names    []string
	timeout  time.Duration
	deadline time.Time
}

func (w waiter) run(ctx context.Context) ([]control.Device, error) {
	// The last look has a moment in which to be answered.
	ctx, cancel := context.WithDeadline(ctx, w.deadline.Add(2*time.Second))
	defer cancel()
	for {
		began := time.Now()
		devices, err := w.look(ctx)
		switch {
		case err == nil:
			settleUdev(ctx, devices)
			return devices, nil
		case control.HasCode(err, control.CodeInvalid), errors.Is(err, control.ErrNoPrivilege):
			return nil, err
		case !time.Now().Before(w.deadline):
			return nil, fmt.Errorf("waited %v: %w", w.timeout, err)
		}
		// With many LUNs a status is dear, and the daemon is busy making their devices.
		time.Sleep(min(max(waitPollEvery, 4*time.Since(began)), time.Until(w.deadline)))
	}
}

// look fails with what is still missing.
func (w waiter) look(ctx context.Context) ([]control.Device, error) {
	if len(w.names) == 0 {
		status, err := w.client.Status(ctx)
		if err != nil {
			return nil, err
		}
		targets := slices.DeleteFunc(status.Targets, isTakenDown)
		return status.Devices, missing(targets, status.Devices)
	}
	devices := []control.Device{}
	var errs []error
	for _, name := range w.names {
		shown, err := w.client.Show(ctx, control.NameRequest{Name: followDeviceLink(name)})
		if _, answered := errors.AsType[*control.Error](err); err != nil && !answered {
			return nil, err
		}
		if shown.Device != "" {
			shown.Targets = nil // Its neighbours do not matter.
		}
		errs = append(errs, cmp.Or(err, missing(shown.Targets, shown.Devices)))
		devices = append(devices, shown.Devices...)
	}
	return devices, errors.Join(errs...)
}

func isTakenDown(t control.Target) bool {
	return !slices.ContainsFunc(t.Paths, func(p control.Path) bool { return p.State != string(initiator.SessionDisabled) })
}

// missing gives nil if all is there.
func missing(targets []control.Target, devices []control.Device) error {
	var lacks []string
	serving := map[string]bool{}
	for _, d := range devices {
		switch {
		case d.State != control.DeviceUp && d.State != control.DeviceDegraded && d.State != control.DevicePreempted:
			lacks = append(lacks, fmt.Sprintf("%s is %s: %s", d.Label(), d.State, d.Reason))
		case d.Path == "":
			lacks = append(lacks, d.Label()+" has no device yet")
		default:
			serving[d.ID] = true
		}
	}
	for _, t := range targets {
		if lack := lackOfTarget(t, serving); lack != "" {
			lacks = append(lacks, t.Name+" "+lack)
		}
	}
	if len(lacks) == 0 {
		return nil
	}
	return fmt.Errorf("%w: %s", errNotReady, strings.Join(lacks, "; "))
}

func lackOfTarget(t control.Target, serving map[string]bool) string {
	lack := "is not logged in"
	for _, p := range t.Paths {
		if p.State != string(initiator.SessionUp) || !p.Scanned {
			continue
		}
		lack = lackOfPath(p, serving)
		if lack == "" {
			break
		}
	}
	return lack
}

// lackOfPath passes over a LUN that gets no device by itself, such as a snapshot that is unconfirmed.
func lackOfPath(p control.Path, serving map[string]bool) string {
	lack := "offers no LUN that can be used"
	for _, l := range p.LUNs {
		starting := l.State == string(initiator.PathChecking) || l.State == string(initiator.PathNotReady)
		switch {
		case serving[l.Device] || l.State == control.LUNDetached:
			lack = ""
		case l.Device != "" || starting:
			return "has no working device for " + describeLUN(l)
		}
	}
	return lack
}

// settleUdev lets udev make the links of new devices, where it runs.
func settleUdev(ctx context.Context, devices []control.Device) {
	_, err := os.Stat("/run/udev/control")
	if err == nil && slices.ContainsFunc(devices, func(d control.Device) bool { return strings.HasPrefix(d.Path, "/dev/") }) {
		_ = exec.CommandContext(ctx, "udevadm", "settle").Run() // Its queue may be held up by other devices.
	}
}

var errNotReady = errors.New("not ready")
