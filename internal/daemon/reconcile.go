package daemon

// The reconciler follows what the engine and the subnet do by themselves: it logs in to discovered
// targets, remembers new disks, and exports them, always in that order. A device that exists is
// therefore always in the state file.

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/discovery"
	"srpd/internal/export"
	"srpd/nbd"
	"srpd/transport"
)

const (
	// reconcileGap batches the changes of a target with many LUNs.
	reconcileGap = 50 * time.Millisecond
	retryFailed  = 2 * time.Second
)

func (d *Daemon) poke() {
	select {
	case d.wake <- struct{}{}:
	default:
	}
}

// engineChanged runs on the loop. Exports hear directly, since the reconciler may have to wait for a logout.
func (d *Daemon) engineChanged() {
	for _, dev := range d.devices {
		if dev.export != nil {
			dev.export.Changed()
		}
	}
	d.poke()
}

func (d *Daemon) reconcileAlways() {
	var retry <-chan time.Time
	lastErr := ""
	for {
		select {
		case <-d.wake:
		case <-retry:
		case <-d.life.Done():
			return
		}
		began := time.Now()
		d.change.Lock()
		d.logInToDiscovered()
		d.warnOfClashes()
		err := d.reconcile()
		d.change.Unlock()
		if retry = nil; err == nil {
			lastErr = ""
		} else if retry = time.After(retryFailed); err.Error() != lastErr {
			lastErr = err.Error()
			d.log.Error("will keep trying", zap.Error(err))
		}
		// However much there is, this takes a small share of the loop's time.
		time.Sleep(min(max(reconcileGap, 4*time.Since(began)), time.Second))
	}
}

// A newcomer is a disk that needs an export.
type newcomer struct {
	disk       *initiator.Disk
	info       initiator.Info
	kind       config.Export
	reached    bool
	resumeAnon bool
}

// reconcile saves the state and makes the exports that are due. The caller holds change.
func (d *Daemon) reconcile() error {
	var newcomers []newcomer
	d.loop.Call(func() { newcomers = d.newcomers() })
	saveErr := d.save()
	if len(newcomers) == 0 {
		return saveErr
	}
	errs := []error{saveErr}
	left := d.host.KernelDevices()
	for _, n := range newcomers {
		dev := d.devices[n.disk]
		// A device that is already there must be served, whatever else has gone wrong.
		if inKernel := len(left[n.info.ID]) > 0; !inKernel && !n.reached {
			continue
		} else if inKernel {
			n.kind = config.ExportDevice
		}
		var e export.Export
		err := saveErr
		if err == nil || dev.adopted {
			if e, err = d.makeExport(n, left[n.info.ID]); err != nil {
				errs = append(errs, fmt.Errorf("export %s: %w", n.info.ID, err))
			}
		}
		d.loop.Call(func() { dev.export, dev.kind, dev.err = e, n.kind, err })
	}
	return errors.Join(errs...)
}

// newcomers gives a device to each disk with a path that is past its trial. It runs on the loop.
func (d *Daemon) newcomers() (all []newcomer) {
	for _, disk := range d.engine.Disks() {
		dev := d.devices[disk]
		if dev != nil && dev.export != nil {
			continue
		}
		st, _ := disk.State()
		n := newcomer{disk: disk, info: disk.Info(), reached: st == initiator.DiskServing}
		paths := d.pathsOf(disk)
		if i := slices.IndexFunc(paths, func(p *path) bool { return !p.onTrial }); i >= 0 {
			o := paths[i].target.effective()
			n.kind, n.resumeAnon = o.Export, o.ResumeUnidentified
		} else if dev == nil {
			continue
		}
		if dev == nil {
			d.open(disk, false)
		}
		all = append(all, n)
	}
	return all
}

func (d *Daemon) makeExport(n newcomer, left []nbd.Device) (e export.Export, err error) {
	if dev := d.devices[n.disk]; len(left) > 0 && !dev.adopted {
		// The state file has been lost, or belongs to another daemon.
		if n.info.Fingerprint == "" && !n.resumeAnon {
			return nil, fmt.Errorf("%s is left from an earlier daemon, and the LUN has no serial or WWID to prove that it is "+
				"the same disk; set resume_unidentified, or release the device with 'nbd-client -d'", left[0].Path())
		}
		e, err = d.host.Device(n.disk, left, n.disk.Fence)
	} else if n.kind == config.ExportSocket {
		e, err = d.host.Socket(n.disk, d.socketGroup)
	} else {
		e, err = d.host.Device(n.disk, left, func() {})
	}
	if err == nil {
		d.log.Info("serving "+e.Path(), zap.String("disk", string(n.info.ID)), zap.Bool("takeover", len(left) > 0))
	}
	return e, err
}

func (d *Daemon) logInToDiscovered() {
	if !d.config.Discovery.AutoLogin {
		return
	}
	for _, f := range d.watcher.Found() {
		spec, allowed := f.Allowed(d.config.Discovery.Rules)
		if !allowed || d.shunned[f.Name] || d.pathTo(spec) != nil {
			continue
		}
		t := d.targetNamed(f.Name)
		if t != nil && t.origin == control.OriginConfig {
			continue
		}
		if err := d.checkRoom(t, 1); err != nil {
			d.log.Warn("cannot log in to every discovered target", zap.Error(err))
			continue
		}
		d.loop.Call(func() {
			if t == nil {
				t = d.addTarget(f.Name, control.OriginDiscovery)
			}
			d.connect(t, spec, false)
		})
	}
}

func clash(host string) string {
	return fmt.Sprintf("the kernel's ib_srp (%s) seems to be logged in to this target under the same port IDs. srpd leaves "+
		"that session alone, but a disk must not be used through both: log ib_srp out and stop srp_daemon, "+
		"or give srpd another initiator_ext", host)
}

// clashOf says whether the kernel's initiator shares a path's IDs. The caller holds change.
func (d *Daemon) clashOf(p *path) (warning string) {
	var local transport.Endpoint
	d.loop.Call(func() { local = p.session.Status().Local })
	if host, held := discovery.KernelHolds(d.opts.Sysfs, p.spec, local); held {
		return clash(host)
	}
	return ""
}

func (d *Daemon) warnOfClashes() {
	if len(d.targets) == 0 || len(discovery.KernelSessions(d.opts.Sysfs)) == 0 {
		return
	}
	for _, p := range d.bySession {
		warning := d.clashOf(p)
		if warning != "" && !p.warned {
			d.log.Warn(p.name + ": " + warning)
		}
		p.warned = warning != ""
	}
}
