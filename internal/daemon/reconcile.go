package daemon

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/discovery"
	"srpd/internal/engine"
	"srpd/internal/export"
)

const (
	// reconcileGap batches the changes of a target with many LUNs.
	reconcileGap = 50 * time.Millisecond
	retryFailed  = 2 * time.Second
)

// The reconciler follows what the engine and the subnet do by themselves: it logs in to discovered
// targets, remembers new disks, and exports them, always in that order. A device that exists is
// therefore always in the state file. All its methods but poke and run belong inside the gate.
type reconciler struct {
	*parts
	wake chan struct{}
	// clashing holds the paths whose clash with the kernel's initiator has been logged.
	clashing map[engine.SessionID]bool
}

func newReconciler(p *parts) *reconciler { return &reconciler{parts: p, wake: make(chan struct{}, 1)} }

// poke asks for a round, and never blocks.
func (r *reconciler) poke() {
	select {
	case r.wake <- struct{}{}:
	default:
	}
}

func (r *reconciler) run() {
	var retry <-chan time.Time
	lastErr := ""
	for {
		select {
		case <-r.wake:
		case <-retry:
		case <-r.gate.life.Done():
			return
		}
		began := time.Now()
		r.gate.Lock()
		r.logInToDiscovered()
		r.warnOfClashes()
		err := r.reconcile()
		r.gate.Unlock()
		if err == nil {
			retry, lastErr = nil, ""
		} else {
			retry = time.After(retryFailed)
			if err.Error() != lastErr {
				lastErr = err.Error()
				r.log.Error("will keep trying", zap.Error(err))
			}
		}
		// However much there is, this takes a small share of the loop's time.
		time.Sleep(min(max(reconcileGap, 4*time.Since(began)), time.Second))
	}
}

// An unexported is a disk that needs an export.
type unexported struct {
	info    initiator.Info
	serving bool
	options config.Options // Zero if it has no path that is past its trial.
}

// unexported lists the disks with no export that are remembered, or have a path past its trial.
func (v view) unexported() (all []unexported) {
	for _, st := range v.snapshot.Disks {
		if v.devices[st.ID].export != nil {
			continue
		}
		u := unexported{info: st.Info, serving: st.State == initiator.DiskServing}
		paths := v.pathsOf(st.ID)
		if i := slices.IndexFunc(paths, func(p *path) bool { return p.stage == accepted }); i >= 0 {
			u.options = paths[i].target.effective()
		} else if !v.remembers(st.ID) {
			continue
		}
		all = append(all, u)
	}
	return all
}

// reconcile saves the state and makes the exports that are due.
func (r *reconciler) reconcile() error {
	due := r.model.view().unexported()
	r.model.update(func(e *edit) {
		for _, u := range due {
			if !e.remembers(u.info.ID) {
				e.remember(u.info.ID, device{})
			}
		}
	})
	saveErr := r.save()
	if len(due) == 0 {
		return saveErr
	}
	errs := []error{saveErr}
	inKernel := r.drivers.orphans()
	for _, u := range due {
		id := u.info.ID
		a := attachment{kind: u.options.Export, err: saveErr}
		// A device that is already there must be served, whatever else has gone wrong.
		if inKernel[id].exist() {
			a.kind = inKernel[id].kind
		} else if !u.serving {
			continue
		}
		if saveErr == nil || r.model.devices[id].adopted {
			if a.export, a.err = r.attach(u, a.kind, inKernel[id]); a.err != nil {
				errs = append(errs, fmt.Errorf("export %s: %w", id, a.err))
			}
		}
		r.model.update(func(e *edit) { e.setAttachment(id, a) })
	}
	return errors.Join(errs...)
}

func (r *reconciler) attach(u unexported, kind config.Export, left orphans) (export.Export, error) {
	id := u.info.ID
	// If so, the state file has been lost, or belongs to another daemon.
	unexpected := left.exist() && !r.model.devices[id].adopted
	if unexpected && u.info.Fingerprint == "" && !u.options.ResumeUnidentified {
		return nil, fmt.Errorf("%s is left from an earlier daemon, and the LUN has no serial or WWID to prove that it is "+
			"the same disk; set resume_unidentified, or release the device with 'nbd-client -d'", left.path())
	}
	disk, err := r.engine.Disk(id)
	if err != nil {
		return nil, err
	}
	request := export.Request{Settings: r.model.exportSettings, Orphans: left.devices, FenceOnTakeover: unexpected}
	e, err := r.drivers[cmp.Or(kind, config.ExportDevice)].Attach(disk, request)
	if err != nil {
		return nil, err
	}
	r.log.Info("serving "+e.Path(), zap.String("disk", string(id)), zap.Bool("takeover", left.exist()))
	return e, nil
}

func (r *reconciler) logInToDiscovered() {
	m := r.model
	if !m.config.Discovery.AutoLogin {
		return
	}
	for _, f := range r.watcher.Found() {
		spec, allowed := f.Allowed(m.config.Discovery.Rules)
		if !allowed || m.autoLoginBlocked[f.Name] || m.pathTo(spec) != nil {
			continue
		}
		t := m.targetNamed(f.Name)
		if t != nil && t.origin == control.OriginConfig {
			continue
		}
		if err := m.checkRoom(t, 1); err != nil {
			r.log.Warn("cannot log in to every discovered target", zap.Error(err))
			continue
		}
		m.update(func(e *edit) {
			if t == nil {
				t = e.addTarget(target{name: f.Name, origin: control.OriginDiscovery, options: e.config.Defaults})
			}
			e.connect(t, spec, accepted)
		})
	}
}

// clashOf gives a warning if the kernel's initiator shares a path's IDs.
func (r *reconciler) clashOf(p *path) (warning string) {
	host, held := discovery.KernelHolds(r.opts.Sysfs, p.spec, r.engine.SessionStatus(p.session).Local)
	if !held {
		return ""
	}
	return fmt.Sprintf("the kernel's ib_srp (%s) seems to be logged in to this target under the same port IDs. srpd leaves "+
		"that session alone, but a disk must not be used through both: log ib_srp out and stop srp_daemon, "+
		"or give srpd another initiator_ext", host)
}

func (r *reconciler) warnOfClashes() {
	if len(r.model.targets) == 0 || len(discovery.KernelSessions(r.opts.Sysfs)) == 0 {
		return
	}
	clashing := map[engine.SessionID]bool{}
	for id, p := range r.model.bySession {
		warning := r.clashOf(p)
		if warning != "" && !r.clashing[id] {
			r.log.Warn(p.name + ": " + warning)
		}
		clashing[id] = warning != ""
	}
	r.clashing = clashing
}
