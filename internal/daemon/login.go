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
	"srpd/transport"
)

// readyTimeout is how long a login waits for its disks to serve, and then for each device.
const readyTimeout = 30 * time.Second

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
	decided   []*path // Those of these that this login has accepted or given up.
	accepted  bool
	// before and after have copies of their targets, from either side of what the login has changed.
	before, after map[*target]target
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
	unavailable := l.checkDriver()
	if err := d.model.afterLogouts(ctx, l.specs, func() error { return l.begin(unavailable) }); err != nil {
		return control.LoginResult{}, err
	}
	exports, err := l.end(ctx, l.awaitPaths(ctx))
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

// checkDriver says why new paths could have no export. Asking the kernel can wait.
func (l *login) checkDriver() error {
	var draft target
	fresh := false
	l.model.read(func() {
		_, draft, _ = l.chooseTarget()
		fresh = slices.ContainsFunc(l.specs, func(spec initiator.Target) bool { return l.model.pathTo(spec) == nil })
	})
	if !fresh || len(l.subnet.LocalPorts()) == 0 { // With no RDMA device either, that is the first thing to say.
		return nil
	}
	return l.model.drivers[draft.effective().Export].Available()
}

// begin finds the paths that exist, and adds the others as tentative. It belongs inside the gate.
func (l *login) begin(unavailable error) (err error) {
	m := l.model
	var fresh []initiator.Target
	for _, spec := range l.specs {
		if p := m.pathTo(spec); p != nil {
			l.paths = append(l.paths, p)
		} else {
			fresh = append(fresh, spec)
		}
	}
	t, draft, notes := l.chooseTarget()
	l.notes = append(l.notes, notes...)
	for _, p := range l.paths {
		err = errors.Join(err, l.conflict(p.target))
	}
	if len(fresh) > 0 {
		err = cmp.Or(err, l.conflict(&draft), m.checkRoom(t, len(fresh)), unavailable)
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
func (l *login) chooseTarget() (existing *target, draft target, notes []string) {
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
		notes = append(notes, fmt.Sprintf("%s is in the config, which does not list this path, so it is remembered on its own", draft.name))
		draft.name = fmt.Sprintf("%.50s-login", draft.name)
		t = m.targetNamed(draft.name)
	}
	if t != nil {
		return t, *t, notes
	}
	return nil, draft, notes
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
	ctx, cancel := context.WithTimeout(ctx, readyTimeout)
	defer cancel()
	for _, id := range l.model.engine.Latest().DisksOf(sessionsOf(l.paths)) {
		l.model.awaitDisk(ctx, id, readyTimeout, func(st engine.DiskStatus) bool { return !recovering(st) })
	}
	return nil
}

// recovering reports whether a disk has a path but does not serve yet, as during a fence.
func recovering(st engine.DiskStatus) bool {
	return st.State != initiator.DiskServing && slices.ContainsFunc(st.Paths, func(lun engine.LUNStatus) bool {
		return lun.State == initiator.PathUp || lun.State == initiator.PathChecking
	})
}
