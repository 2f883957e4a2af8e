package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/discovery"
	"srpd/internal/engine"
	"srpd/internal/export"
	"srpd/transport"
)

// readyTimeout is how long a login waits for its disks to serve, and then for each device.
const readyTimeout = 30 * time.Second

const loggedMessages = 16

// A login is one call of Login.
type login struct {
	model      *model
	saver      *saver
	remover    *remover
	reconciler *reconciler
	subnet     Subnet
	log        *zap.Logger

	control.LoginRequest
	export   config.Export
	sharing  initiator.Sharing
	specs    []initiator.Target
	name     string // For a new target.
	notes    []string
	modified bool

	paths     []*path
	undecided []*path // Those of them that were tentative.
}

// Login implements control.Service.
func (d *Daemon) Login(ctx context.Context, req control.LoginRequest) (control.LoginResult, error) {
	ctx, cancel := d.gate.untilShut(ctx)
	defer cancel()
	l := &login{
		model: d.model, saver: d.saver, remover: d.remover, reconciler: d.reconciler, subnet: d.subnet, log: d.log,
		LoginRequest: req, notes: []string{},
	}
	if err := l.plan(ctx); err != nil {
		return control.LoginResult{}, err
	}
	if err := l.begin(ctx); err != nil {
		return control.LoginResult{}, err
	}
	// A target that is slow to answer must hold up no other call, so this is outside the gate.
	err := l.awaitPaths(ctx)
	exports, err := l.end(ctx, err)
	if err != nil {
		return control.LoginResult{}, err
	}
	for _, e := range exports {
		ctx, cancel := context.WithTimeout(ctx, readyTimeout)
		if err := e.Ready(ctx); err != nil {
			l.notes = append(l.notes, err.Error())
		}
		cancel()
	}
	return l.result(), nil
}

// plan turns the request into specs.
func (l *login) plan(ctx context.Context) (err error) {
	if l.Export != "" {
		l.export, err = config.ParseExport(l.Export)
	}
	if l.Sharing != "" && err == nil {
		l.sharing, err = config.ParseSharing(l.Sharing)
	}
	if l.Name != "" {
		err = errors.Join(err, config.CheckName(l.Name))
	}
	if err != nil {
		return invalid("%v", err)
	}
	if strings.Contains(l.Target, "=") {
		spec, notes, err := config.ParseTarget(l.Target)
		if err != nil {
			return invalid("%v", err)
		}
		spec = withPortGUID(spec, l.reconciler.sysfs.List())
		l.specs, l.notes, l.name = []initiator.Target{spec}, append(l.notes, notes...), cmp.Or(l.Name, discovery.NameOf(spec))
		return nil
	}
	l.name = cmp.Or(l.Name, l.Target)
	// A port's first scan may have found only some of the ways to the target so far.
	scanning := slices.ContainsFunc(l.subnet.Ports(), func(p control.DiscoveryPort) bool { return p.Scans == 0 && p.LastError == "" })
	l.lookUp()
	if (scanning || len(l.specs) == 0) && l.subnet.Rescan(ctx) == nil {
		l.specs = nil
		l.lookUp()
	}
	if len(l.specs) == 0 {
		return notFound("no configured or discovered target is named %.200q; see 'srpd discover', or give an add_target "+
			"string such as id_ext=GUID,ioc_guid=GUID,dest=ADDRESS:PORT", l.Target)
	}
	return nil
}

func (l *login) lookUp() {
	found, m := l.subnet.Found(), l.model
	m.read(func() {
		if i := slices.IndexFunc(m.config.Targets, func(t config.Target) bool { return t.Name == l.Target }); i >= 0 {
			l.specs, l.name = m.config.Targets[i].Paths, l.Target
			return
		}
		if t := m.targetNamed(l.Target); t != nil {
			for _, p := range t.paths {
				l.specs = append(l.specs, p.spec)
			}
		}
		for _, f := range found {
			if f.Name == l.Target && !hasPath(l.specs, f.Target) {
				spec, allowed := f.Allowed(m.config.Discovery.Rules)
				if !allowed { // Rules bind automatic login only.
					spec = f.Target
				}
				l.specs = append(l.specs, spec)
			}
		}
	})
}

// begin finds the paths that exist, and adds the others as tentative.
func (l *login) begin(ctx context.Context) error {
	leave, err := l.model.gate.enter(ctx)
	if err != nil {
		return err
	}
	defer leave()

	m := l.model
	var fresh []initiator.Target
	for _, spec := range l.specs {
		if p := m.pathTo(spec); p != nil {
			l.paths = append(l.paths, p)
		} else {
			fresh = append(fresh, spec)
		}
	}
	t, draft := l.chooseTarget()
	for _, p := range l.paths {
		err = errors.Join(err, l.conflict(p.target))
	}
	if len(fresh) > 0 {
		err = cmp.Or(err, l.conflict(&draft), m.checkRoom(t, len(fresh)))
	}
	// With no RDMA device either, that is the first thing to say.
	if err == nil && len(fresh) > 0 && len(l.subnet.LocalPorts()) > 0 {
		err = l.model.drivers[draft.effective().Export].Available()
	}
	if err != nil {
		return err
	}
	m.update(func(e *edit) {
		if t == nil && len(fresh) > 0 {
			t = e.addTarget(draft)
		}
		for _, spec := range fresh {
			l.paths = append(l.paths, e.connect(t, spec, tentative))
		}
		for _, p := range l.paths {
			if p.stage == tentative {
				e.joinLogin(p)
				l.undecided = append(l.undecided, p)
			}
		}
	})
	return nil
}

// chooseTarget gives the target that new paths join, or nil and the one to make. A path that is in
// the config goes to its configured target.
func (l *login) chooseTarget() (existing *target, draft target) {
	m := l.model
	draft = target{
		name: l.name, origin: control.OriginLogin, options: m.config.Defaults, export: l.export, readOnly: l.ReadOnly, sharing: l.sharing,
	}
	for _, c := range m.config.Targets {
		if hasPath(c.Paths, l.specs[0]) {
			draft = target{name: c.Name, origin: control.OriginConfig, options: c.Options}
		}
	}
	t := m.targetNamed(draft.name)
	isConfigured := slices.ContainsFunc(m.config.Targets, func(c config.Target) bool { return c.Name == draft.name })
	if draft.origin == control.OriginLogin && (isConfigured || t != nil && t.origin == control.OriginConfig) {
		// The next reload would take away a path that the file does not list.
		l.notes = append(l.notes, fmt.Sprintf("%s is in the config, which does not list this path, so it is remembered on its own", draft.name))
		draft.name = fmt.Sprintf("%.50s-login", draft.name)
		t = m.targetNamed(draft.name)
	}
	if t != nil {
		return t, *t
	}
	return nil, draft
}

// conflict refuses to give the caller anything but what it asked for.
func (l *login) conflict(t *target) error {
	switch o := t.effective(); {
	case l.export != "" && l.export != o.Export:
		return invalid("%s is exported as a %s; log out of it, or change its config, first", t.name, o.Export)
	case l.ReadOnly && !o.ReadOnly:
		return invalid("%s is logged in for writing; log out of it, or change its config, first", t.name)
	case l.sharing != "" && l.sharing != o.Sharing && t.origin == control.OriginConfig:
		return invalid("%s is in the config; set sharing = %q there, and run 'srpd reload'", t.name, l.sharing)
	}
	return nil
}

// awaitPaths succeeds if any path comes up. The others stay, and keep trying.
func (l *login) awaitPaths(ctx context.Context) error {
	addresses := map[engine.SessionID]transport.Address{}
	l.model.read(func() {
		for _, p := range l.paths {
			addresses[p.session] = p.spec.Address
		}
	})
	outcomes := l.model.engine.AwaitLogins(sessionsOf(l.paths))
	var errs []error
	for range l.paths {
		select {
		case o := <-outcomes:
			if o.Err != nil {
				errs = append(errs, fmt.Errorf("log in to %s: %w", addresses[o.Session], o.Err))
			}
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	if len(errs) == len(l.paths) {
		return errors.Join(errs...)
	}
	for _, err := range errs {
		l.notes = append(l.notes, err.Error()+"; srpd keeps trying")
	}
	l.model.await(ctx, readyTimeout, func() bool { return !l.recovering() })
	return nil
}

// recovering reports whether one of the disks has a path but does not serve yet, as during a fence.
func (l *login) recovering() bool {
	snapshot := l.model.engine.Snapshot()
	return slices.ContainsFunc(snapshot.DisksOf(sessionsOf(l.paths)), func(id initiator.DiskID) bool {
		st := snapshot.Disk(id)
		return st.State != initiator.DiskServing && slices.ContainsFunc(st.Paths, func(lun engine.LUNStatus) bool {
			return lun.State == initiator.PathUp || lun.State == initiator.PathChecking
		})
	})
}

// end remembers and exports what the login has found, or else leaves nothing of it behind.
func (l *login) end(ctx context.Context, err error) ([]export.Export, error) {
	ctx = context.WithoutCancel(ctx) // A tentative path has to be decided, even if the caller has gone.
	leave, gateErr := l.model.gate.enter(ctx)
	if gateErr != nil {
		return nil, gateErr
	}
	defer leave()
	v := l.model.view()
	before := map[*target]target{}
	for _, p := range l.paths {
		before[p.target] = *p.target
	}
	decided, err := l.decideTentative(cmp.Or(err, l.checkReadOnly(v)))
	var exports []export.Export
	if err == nil {
		l.rename()
		l.modified = len(decided) > 0 || slices.ContainsFunc(l.paths, func(p *path) bool {
			was, is := before[p.target], p.target
			return was.name != is.name || was.origin != is.origin || was.sharing != is.sharing
		})
		_ = l.reconciler.reconcile() // What concerns this login shows below.
		if l.modified || l.sharing != "" {
			err = l.saver.save()
		}
		for _, id := range v.disksOf(l.paths) {
			if dev := l.model.devices[id]; dev.export != nil {
				exports = append(exports, dev.export)
			} else {
				err = cmp.Or(err, dev.err)
			}
		}
	}
	if err != nil {
		l.logFailure(decided, err)
		l.model.update(func(e *edit) { e.revertTargets(before) })
		l.undo(ctx, decided)
		return nil, err
	}
	l.model.update(func(e *edit) { e.allowAutoLogin(l.name) })
	l.reconciler.poke()
	for _, p := range l.paths {
		if warning := l.reconciler.clashOf(p); warning != "" {
			l.notes = append(l.notes, warning)
		}
	}
	return exports, nil
}

// logFailure keeps what undo is about to discard.
func (l *login) logFailure(paths []*path, err error) {
	l.log.Warn(l.name+": login failed", zap.Error(err))
	for _, p := range paths {
		var lines []string
		trace := l.model.engine.Trace(p.session)
		for _, m := range trace[max(len(trace)-loggedMessages, 0):] {
			lines = append(lines, m.String())
		}
		if len(lines) > 0 {
			l.log.Info(p.name + ": its last messages: " + strings.Join(lines, " | "))
		}
	}
}

// undo logs out of the paths of a login that has failed.
func (l *login) undo(ctx context.Context, paths []*path) {
	switch {
	case len(paths) == 0:
	case paths[0].stage == tentative: // No export was made for them.
		var wait func()
		l.model.update(func(e *edit) { wait = e.disconnect(paths, nil) })
		wait()
	default:
		l.remover.undo(ctx, paths)
	}
}

// decideTentative takes the login's outcome so far. It returns the paths that this decides, and the outcome now.
func (l *login) decideTentative(err error) (decided []*path, _ error) {
	l.model.update(func(e *edit) {
		for _, p := range l.undecided {
			if e.leaveLogin(p, err == nil) {
				decided = append(decided, p)
			}
		}
		if err == nil && slices.ContainsFunc(l.paths, func(p *path) bool { return p.stage == loggedOut }) {
			err = errors.New("the target was logged out meanwhile")
		}
		if err == nil {
			for _, p := range l.paths {
				if e.keepAsLogin(p.target); l.sharing != "" && p.target.origin != control.OriginConfig {
					e.setSharing(p.target, l.sharing)
				}
			}
		}
	})
	return decided, err
}

// checkReadOnly refuses a read-only path to a device that may be mounted for writing.
func (l *login) checkReadOnly(v view) error {
	if !slices.ContainsFunc(l.undecided, func(p *path) bool { return p.stage == tentative && p.target.effective().ReadOnly }) {
		return nil
	}
	for _, id := range v.disksOf(l.undecided) {
		if e := v.devices[id].export; e != nil && !v.snapshot.Disk(id).ReadOnly {
			return invalid("%s is the same disk, and is logged in for writing; log out of it first", e.Path())
		}
	}
	return nil
}
