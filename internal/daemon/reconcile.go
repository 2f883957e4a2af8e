package daemon

import (
	"cmp"
	"context"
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
	"srpd/transport/ports"
)

// The reconciler follows what the engine and the subnet do by themselves: it logs in to discovered
// targets, remembers new disks, and exports them, always in that order. A device that exists is
// therefore always in the state file. It decides inside the gate, and exports outside it (attach.go).
type reconciler struct {
	worker
	model        *model
	saver        *saver
	markWriter   *markWriter
	mover        *mover
	reservations *reservations
	configs      *configKeeper
	aliases      *logAliases
	subnet       Subnet
	sysfs        ports.Sysfs
	log          *zap.Logger

	// clashing holds the paths whose clash with the kernel's initiator has been logged.
	clashing map[engine.SessionID]bool
}

func (r *reconciler) round() error {
	var v view
	var attempts []*attempt
	var claims keyClaims
	err := r.model.gate.do(r.life, func() error {
		v = r.follow()
		attempts, claims = r.model.planAttempts(v.rememberNew()), v.missingKeys()
		return nil
	})
	if err != nil {
		return err
	}
	awaitKeys, keysErr := r.reservations.registerConfigured(claims)
	if len(attempts) == 0 {
		awaitKeys()
		return keysErr
	}
	saveErr := cmp.Or(keysErr, r.saver.await(r.life))
	_ = r.markWriter.await(r.life) // Marks are made while there is room. The markWriter sees to a failure.
	for _, a := range attempts {
		if !a.adopted { // A device that is already there must be served, whatever else has gone wrong.
			a.err = saveErr
		}
	}
	r.attachAll(attempts, awaitKeys)
	r.model.read(func() { r.aliases.update(v) })
	errs := []error{saveErr}
	for _, a := range attempts {
		if a.err != nil && !errors.Is(a.err, saveErr) {
			errs = append(errs, fmt.Errorf("export %s: %w", a.info.ID, a.err))
		}
	}
	return errors.Join(errs...)
}

// awaitSaved returns once what has been found so far is exported and stored. The caller is outside the gate.
func (r *reconciler) awaitSaved(ctx context.Context) error {
	err := r.await(ctx)
	return cmp.Or(r.saver.await(ctx), err)
}

// follow does all that takes no waiting. It and the methods below belong inside the gate.
func (r *reconciler) follow() view {
	r.logInToDiscovered()
	r.warnOfClashes()
	if len(r.model.movingTargets()) > 0 {
		r.mover.poke()
	}
	v := r.model.latest()
	if r.closeRetired(v) {
		v = r.model.latest()
	}
	r.followAliases(v)
	r.configs.warnOfUnmatched(v)
	return v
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
		if u.options, found = v.optionsOf(st.ID); !v.remembers(st.ID) && (!found || v.isDetached(st.Info) || v.goesWith(st.ID, nil)) {
			continue
		}
		all = append(all, u)
	}
	return all
}

// rememberNew gives all the disks that need an export.
func (v view) rememberNew() []unexported {
	due := v.unexported()
	v.update(func(e *edit) {
		for _, u := range due {
			if !e.remembers(u.info.ID) {
				e.remember(u.info.ID, device{attachment: attachment{kind: u.options.Export}})
			}
		}
	})
	return due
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
	held := map[string]bool{} // By exports that cannot be configured yet.
	for _, give := range []bool{false, true} {
		for id, dev := range r.model.devices {
			if dev.changing {
				held[dev.alias] = true
			}
			if dev.export == nil || dev.changing || dev.alias == want[id] {
				continue
			}
			dev.alias = ""
			if give && !held[want[id]] {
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
