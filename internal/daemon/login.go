package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/discovery"
	"srpd/internal/export"
	"srpd/nbd"
)

const (
	// readyTimeout is how long a login waits for its disks to serve, and then for each device.
	readyTimeout = 30 * time.Second
	readyPoll    = 20 * time.Millisecond
)

// A login is one call of Login.
type login struct {
	control.LoginRequest
	export config.Export
	specs  []initiator.Target
	name   string // For a new target.
	notes  []string

	paths []*path
	tried []*path // Those of them that were on trial.
}

// Login implements control.Service.
func (d *Daemon) Login(ctx context.Context, req control.LoginRequest) (control.LoginResult, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(d.life, cancel)()

	l := &login{LoginRequest: req, notes: []string{}}
	if err := d.planLogin(ctx, l); err != nil {
		return control.LoginResult{}, err
	}
	if err := d.beginLogin(ctx, l); err != nil {
		return control.LoginResult{}, err
	}
	// A target that is slow to answer must hold up no other call, so this goes without the lock.
	err := d.awaitPaths(ctx, l)
	exports, err := d.endLogin(ctx, l, err)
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
	return d.loginResult(l), nil
}

// planLogin turns the request into specs.
func (d *Daemon) planLogin(ctx context.Context, l *login) (err error) {
	if l.Export != "" {
		l.export, err = config.ParseExport(l.Export)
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
		l.specs, l.notes, l.name = []initiator.Target{spec}, append(l.notes, notes...), cmp.Or(l.Name, discovery.NameOf(spec))
		return nil
	}
	l.name = cmp.Or(l.Name, l.Target)
	d.lookUp(l)
	if len(l.specs) == 0 && d.watcher.Rescan(ctx) == nil {
		d.lookUp(l)
	}
	if len(l.specs) == 0 {
		return notFound("no configured or discovered target is named %.200q; see 'srpd discover', or give an add_target "+
			"string such as id_ext=GUID,ioc_guid=GUID,dest=ADDRESS:PORT", l.Target)
	}
	return nil
}

func (d *Daemon) lookUp(l *login) {
	found := d.watcher.Found()
	d.loop.Call(func() {
		if i := slices.IndexFunc(d.config.Targets, func(t config.Target) bool { return t.Name == l.Target }); i >= 0 {
			l.specs, l.name = d.config.Targets[i].Paths, l.Target
			return
		}
		if t := d.targetNamed(l.Target); t != nil {
			for _, p := range t.paths {
				l.specs = append(l.specs, p.spec)
			}
		}
		for _, f := range found {
			if f.Name == l.Target && !slices.ContainsFunc(l.specs, func(s initiator.Target) bool { return sameWay(s, f.Target) }) {
				spec, allowed := f.Allowed(d.config.Discovery.Rules)
				if !allowed { // Rules bind automatic login only.
					spec = f.Target
				}
				l.specs = append(l.specs, spec)
			}
		}
	})
}

// beginLogin finds the paths that exist, and puts the others on trial.
func (d *Daemon) beginLogin(ctx context.Context, l *login) error {
	_, unlock, err := d.lock(ctx)
	if err != nil {
		return err
	}
	defer unlock()

	var fresh []initiator.Target
	for _, spec := range l.specs {
		if p := d.pathTo(spec); p != nil {
			l.paths = append(l.paths, p)
		} else {
			fresh = append(fresh, spec)
		}
	}
	t, draft := d.homeFor(l)
	for _, p := range l.paths {
		err = errors.Join(err, l.conflict(p.target))
	}
	if len(fresh) > 0 {
		err = cmp.Or(err, l.conflict(&draft), d.checkRoom(t, len(fresh)))
	}
	if err == nil && len(fresh) > 0 && draft.effective().Export == config.ExportDevice && len(d.opts.Sysfs.List()) > 0 {
		err = nbd.Available() // With no RDMA device either, that is the first thing to say.
	}
	if err != nil {
		return err
	}
	d.loop.Call(func() {
		if t == nil && len(fresh) > 0 {
			t = &draft
			d.targets = append(d.targets, t)
		}
		for _, spec := range fresh {
			l.paths = append(l.paths, d.connect(t, spec, t.origin != control.OriginConfig))
		}
		for _, p := range l.paths {
			if p.onTrial {
				p.logins++
				l.tried = append(l.tried, p)
			}
		}
		delete(d.shunned, l.name)
	})
	return nil
}

// homeFor gives the target that new paths join, or nil and the one to make. A path that is in the
// config goes to its configured target.
func (d *Daemon) homeFor(l *login) (existing *target, draft target) {
	draft = target{name: l.name, origin: control.OriginLogin, options: d.config.Defaults, export: l.export, readOnly: l.ReadOnly}
	for _, c := range d.config.Targets {
		if slices.ContainsFunc(c.Paths, func(s initiator.Target) bool { return sameWay(s, l.specs[0]) }) {
			draft = target{name: c.Name, origin: control.OriginConfig, options: c.Options}
		}
	}
	t := d.targetNamed(draft.name)
	isConfigured := slices.ContainsFunc(d.config.Targets, func(c config.Target) bool { return c.Name == draft.name })
	if draft.origin == control.OriginLogin && (isConfigured || t != nil && t.origin == control.OriginConfig) {
		// The next reload would take away a path that the file does not list.
		l.notes = append(l.notes, fmt.Sprintf("%s is in the config, which does not list this path, so it is remembered on its own", draft.name))
		draft.name = fmt.Sprintf("%.50s-login", draft.name)
		t = d.targetNamed(draft.name)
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
	}
	return nil
}

// awaitPaths succeeds if any path comes up. The others stay, and keep trying.
func (d *Daemon) awaitPaths(ctx context.Context, l *login) error {
	outcomes := make(chan error, len(l.paths))
	d.loop.Call(func() {
		for _, p := range l.paths {
			p.session.AwaitLogin(func(err error) {
				if err != nil {
					err = fmt.Errorf("log in to %s: %w", p.spec.Address, err)
				}
				outcomes <- err
			})
		}
	})
	var errs []error
	for range l.paths {
		select {
		case err := <-outcomes:
			if err != nil {
				errs = append(errs, err)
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
	d.awaitServing(ctx, l.paths)
	return nil
}

// awaitServing gives disks that are being fenced the time to finish.
func (d *Daemon) awaitServing(ctx context.Context, paths []*path) {
	for deadline := time.Now().Add(readyTimeout); ctx.Err() == nil && time.Now().Before(deadline); time.Sleep(readyPoll) {
		recovering := false
		d.loop.Call(func() {
			for _, disk := range disksOf(paths) {
				st := disk.Status()
				recovering = recovering || st.State != initiator.DiskServing && slices.ContainsFunc(st.Paths, func(p initiator.PathStatus) bool {
					return p.State == initiator.PathUp || p.State == initiator.PathChecking
				})
			}
		})
		if !recovering {
			return
		}
	}
}

// endLogin remembers and exports what a login has found, or else leaves nothing of it behind.
func (d *Daemon) endLogin(ctx context.Context, l *login, err error) ([]export.Export, error) {
	_, unlock, lockErr := d.lock(ctx)
	if lockErr != nil {
		return nil, lockErr
	}
	defer unlock()
	var mine []*path
	var disks []*initiator.Disk
	d.loop.Call(func() {
		err = cmp.Or(err, d.wouldProtect(l.tried))
		for _, p := range l.tried {
			if p.logins--; p.onTrial && d.bySession[p.session] == p && (err == nil || p.logins == 0) {
				p.onTrial, mine = err != nil, append(mine, p)
				p.session.Configure(p.settings())
			}
		}
		if err == nil && slices.ContainsFunc(l.paths, func(p *path) bool { return d.bySession[p.session] != p }) {
			err = errors.New("the target was logged out meanwhile")
		}
		for _, p := range l.paths {
			if err == nil && p.target.origin == control.OriginDiscovery {
				p.target.origin = control.OriginLogin
			}
		}
		disks = disksOf(l.paths)
	})
	var exports []export.Export
	if err == nil {
		_ = d.reconcile() // What concerns this login shows below.
		if len(mine) > 0 {
			err = d.save()
		}
		for _, disk := range disks {
			if dev := d.devices[disk]; dev != nil && dev.export != nil {
				exports = append(exports, dev.export)
			} else if dev != nil {
				err = cmp.Or(err, dev.err)
			}
		}
	}
	if err != nil {
		d.undoLogin(ctx, mine)
		return nil, err
	}
	for _, p := range l.paths {
		if warning := d.clashOf(p); warning != "" {
			l.notes = append(l.notes, warning)
		}
	}
	return exports, nil
}

// wouldProtect refuses a read-only path to a device that may be mounted for writing. It runs on the loop.
func (d *Daemon) wouldProtect(paths []*path) error {
	for _, disk := range disksOf(paths) {
		dev := d.devices[disk]
		if dev != nil && dev.export != nil && !disk.Info().ReadOnly &&
			slices.ContainsFunc(paths, func(p *path) bool { return p.onTrial && p.target.effective().ReadOnly }) {
			return invalid("%s is the same disk, and is logged in for writing; log out of it first", dev.export.Path())
		}
	}
	return nil
}

// undoLogin spares a device that is in use, as one can be that the login took over.
func (d *Daemon) undoLogin(ctx context.Context, paths []*path) {
	if len(paths) > 0 {
		_, _ = d.remove(context.WithoutCancel(ctx), selection{paths: paths}, false)
	}
}

func (d *Daemon) loginResult(l *login) (r control.LoginResult) {
	mounts := d.host.Mounts()
	r.Devices = []control.Device{}
	d.loop.Call(func() {
		r.Target = d.describeTarget(l.paths[0].target)
		for _, disk := range disksOf(l.paths) {
			dev := d.describeDevice(disk, mounts)
			if dev.State == control.DeviceHolding || dev.State == control.DeviceFailing {
				l.notes = append(l.notes, fmt.Sprintf("%s is %s: %s", cmp.Or(dev.Path, dev.ID), dev.State, dev.Reason))
			}
			if dev.Path == "" {
				continue
			}
			r.Devices = append(r.Devices, dev)
			if disk.Info().Fingerprint == "" && !l.paths[0].target.options.ResumeUnidentified {
				l.notes = append(l.notes, dev.Path+" has no serial or WWID, so it gets no second path, and will not resume after an outage or "+
					"a restart of srpd; give the LUN a serial (LIO: wwn/vpd_unit_serial), or set resume_unidentified")
			}
			if l.export != "" && dev.Export != string(l.export) {
				l.notes = append(l.notes, fmt.Sprintf("%s was already exported as a %s, by another path", dev.Path, dev.Export))
			}
		}
		for _, p := range l.paths {
			for _, lun := range p.session.Status().Paths {
				if lun.State == initiator.PathRefused || lun.State == initiator.PathNotReady && lun.Disk == nil {
					l.notes = append(l.notes, fmt.Sprintf("LUN %v on %s is not used: %s", lun.LUN, p.name, lun.Reason))
				}
			}
		}
	})
	r.Notes = l.notes
	return r
}
