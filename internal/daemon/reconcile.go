package daemon

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"go.uber.org/zap"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/discovery"
	"srpd/internal/engine"
	"srpd/internal/export"
	"srpd/internal/wake"
	"srpd/transport/ports"
)

// The reconciler follows what the engine and the subnet do by themselves: it logs in to discovered
// targets, remembers new disks, and exports them, always in that order. A device that exists is
// therefore always in the state file. All its methods but poke and round belong inside the gate.
type reconciler struct {
	model        *model
	saver        *saver
	markWriter   *markWriter
	remover      *remover
	reservations *reservations
	configs      *configKeeper
	aliases      *logAliases
	subnet       Subnet
	sysfs        ports.Sysfs
	log          *zap.Logger

	wake wake.Signal
	// clashing holds the paths whose clash with the kernel's initiator has been logged.
	clashing map[engine.SessionID]bool
}

// poke asks for a round, and never blocks.
func (r *reconciler) poke() { r.wake.Raise() }

func (r *reconciler) round() error {
	life := r.model.gate.life
	var moving []*target
	err := r.model.gate.do(life, func() error {
		r.logInToDiscovered()
		r.warnOfClashes()
		moving = r.model.movingTargets()
		return r.reconcile()
	})
	if life.Err() != nil {
		return nil
	}
	if len(moving) > 0 {
		for _, note := range r.remover.dropOutdated(life, moving) {
			r.log.Warn(note)
		}
	}
	return err
}

// An unexported is a disk that needs an export.
type unexported struct {
	info    initiator.Info
	serving bool
	alias   string
	options config.Options // Zero if it has only tentative paths.
}

// unexported lists the disks with no export that are remembered, or have a path that is accepted.
func (v view) unexported() (all []unexported) {
	aliases := v.aliases()
	for _, st := range v.snapshot.Disks {
		if v.devices[st.ID].export != nil {
			continue
		}
		u := unexported{info: st.Info, serving: st.State == initiator.DiskServing, alias: aliases[st.ID]}
		var found bool
		if u.options, found = v.optionsOf(st.ID); !v.remembers(st.ID) && (!found || v.isDetached(st.Info)) {
			continue
		}
		all = append(all, u)
	}
	return all
}

// reconcile saves the state and makes the exports that are due.
func (r *reconciler) reconcile() error {
	v := r.model.view()
	if r.closeRetired(v) {
		v = r.model.view()
	}
	r.followAliases(v)
	r.configs.warnOfUnmatched(v)
	due := v.unexported()
	r.model.update(func(e *edit) {
		for _, u := range due {
			if !e.remembers(u.info.ID) {
				e.remember(u.info.ID, device{attachment: attachment{kind: u.options.Export}})
			}
		}
	})
	awaitKeys := r.reservations.registerConfigured(v)
	saveErr := r.saver.save()
	if len(due) == 0 {
		awaitKeys()
		return saveErr
	}
	_ = r.markWriter.record() // Marks are made while there is room. The markWriter sees to a failure.
	r.markWriter.poke()
	errs := []error{saveErr}
	inKernel := r.model.orphans()
	var attempts []*attempt
	for _, u := range due {
		id := u.info.ID
		a := &attempt{u, inKernel[id], attachment{kind: cmp.Or(u.options.Export, r.model.devices[id].kind), err: saveErr, alias: u.alias}}
		// A device that is already there must be served, whatever else has gone wrong.
		if a.left.exist() {
			a.kind = a.left.kind
		} else if !u.serving && !r.awaited(u) {
			continue
		}
		if saveErr == nil || r.model.devices[id].adopted {
			attempts = append(attempts, a)
		} else {
			r.model.update(func(e *edit) { e.setAttachment(id, a.attachment) })
		}
	}
	r.attachAll(attempts, awaitKeys)
	for _, a := range attempts {
		if a.err != nil {
			errs = append(errs, fmt.Errorf("export %s: %w", a.info.ID, a.err))
		}
		r.model.update(func(e *edit) { e.setAttachment(a.info.ID, a.attachment) })
	}
	r.aliases.update(v)
	return errors.Join(errs...)
}

func (r *reconciler) attach(u unexported, kind config.Export, left orphans) (export.Export, error) {
	id := u.info.ID
	if reason := r.model.withheld(u.info); reason != "" { // It was remembered before.
		return nil, errors.New(reason)
	}
	// If so, the state file has been lost, or belongs to another daemon.
	unexpected := left.exist() && !r.model.devices[id].adopted
	disk, err := r.model.engine.Disk(id)
	if err != nil {
		return nil, err
	}
	request := export.Request{
		Settings: r.model.exportSettingsWith(u.alias), Orphans: left.devices, FenceOnTakeover: unexpected,
		WasReadOnly: r.model.devices[id].wasReadOnly,
	}
	e, err := r.model.drivers[cmp.Or(kind, config.ExportDevice)].Attach(disk, request)
	if err != nil {
		return nil, err
	}
	r.log.Info("serving "+e.Path(), zap.String("disk", string(id)), zap.Bool("takeover", left.exist()))
	return e, nil
}

func (m *model) exportSettingsWith(alias string) export.Settings {
	s := m.exportSettings
	s.Alias = alias
	return s
}

// followAliases takes aliases away before it gives any, so that no name means two disks.
func (r *reconciler) followAliases(v view) {
	want := v.aliases()
	r.aliases.update(v)
	for _, give := range []bool{false, true} {
		for id, dev := range r.model.devices {
			if dev.export == nil || dev.alias == want[id] {
				continue
			}
			if dev.alias = ""; give {
				dev.alias = want[id]
			}
			if err := dev.export.Configure(r.model.exportSettingsWith(dev.alias)); err != nil {
				r.log.Warn("cannot change an alias", zap.String("disk", string(id)), zap.Error(err))
			}
			r.model.update(func(e *edit) { e.setAttachment(id, dev.attachment) })
		}
	}
}

func (r *reconciler) logInToDiscovered() {
	m := r.model
	r.followSubnet() // Or a path that has moved would look like a new one.
	if !m.config.Discovery.AutoLogin {
		return
	}
	for _, f := range r.subnet.Found() {
		spec, allowed := f.Allowed(m.index.rules)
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
	host, held := discovery.KernelHolds(r.sysfs, p.spec, r.model.engine.SessionStatus(p.session).Local)
	if !held {
		return ""
	}
	return fmt.Sprintf("the kernel's ib_srp (%s) seems to be logged in to this target under the same port IDs. srpd leaves "+
		"that session alone, but a disk must not be used through both: log ib_srp out and stop srp_daemon, "+
		"or give srpd another initiator_ext", host)
}

func (r *reconciler) warnOfClashes() {
	if len(r.model.targets) == 0 {
		return
	}
	sessions := discovery.KernelSessions(r.sysfs)
	if len(sessions) == 0 {
		return
	}
	clashing := map[engine.SessionID]bool{}
	for id, p := range r.model.bySession {
		if !slices.ContainsFunc(sessions, func(s discovery.KernelSession) bool { return s.Reaches(p.spec) }) {
			continue
		}
		warning := r.clashOf(p)
		if warning != "" && !r.clashing[id] {
			r.log.Warn(p.name + ": " + warning)
		}
		clashing[id] = warning != ""
	}
	r.clashing = clashing
}
