package daemon

import (
	"context"
	"fmt"
	"slices"

	"go.uber.org/zap"

	"srpd/config"
	"srpd/internal/control"
)

const maxLoggedChanges = 100

// Reload implements control.Service.
func (d *Daemon) Reload(ctx context.Context) (control.ReloadResult, error) {
	r := &reload{parts: d.parts}
	if err := r.run(ctx); err != nil {
		return control.ReloadResult{}, err
	}
	if r.hasLUNTables {
		r.awaitLogins(ctx, r.connected) // Only then is it known what the tables match.
		d.model.inspect(func(v view) { r.result.Notes = append(r.result.Notes, v.unmatchedLUNs()...) })
	}
	return r.result, nil
}

// PreviewReload implements control.Service.
func (d *Daemon) PreviewReload(context.Context) (r control.ReloadResult, _ error) {
	next, err := d.configs.load()
	if err != nil {
		return r, err
	}
	var before flatConfig
	d.model.read(func() { before = d.model.configInForce() })
	r = before.resultOfChange(flatten(next.Config, next.Targets))
	r.Notes = append([]string{}, next.Notes...)
	return r, nil
}

// A reload is one call of Reload.
type reload struct {
	*parts
	notes []string
	// detached has the LUNs that luns has come to leave out.
	detached     []control.Change
	connected    []*path
	hasLUNTables bool
	result       control.ReloadResult
}

func (r *reload) note(format string, args ...any) {
	r.notes = append(r.notes, fmt.Sprintf(format, args...))
}

func (r *reload) run(ctx context.Context) error {
	ctx, leave, err := r.gate.enter(ctx)
	if err != nil {
		return err
	}
	defer leave()
	next, err := r.configs.load()
	if err != nil {
		r.configs.refuse("the running config stays in force", err)
		return err
	}
	r.configs.accept(next)
	before := r.model.configInForce()
	r.notes, r.hasLUNTables = append([]string{}, next.Notes...), len(next.LUNs) > 0
	r.apply(ctx, next)
	r.result = before.resultOfChange(r.model.configInForce())
	r.result.Changes, r.result.Notes = append(r.result.Changes, r.detached...), r.notes
	r.result.Modified = len(r.result.Changes) > 0
	r.log.Info("reloaded the config", zap.Stringers("changes", r.result.Changes[:min(len(r.result.Changes), maxLoggedChanges)]),
		zap.Strings("notes", r.notes))
	return nil
}

func (r *reload) apply(ctx context.Context, next loadedConfig) {
	var change configChange
	r.model.update(func(e *edit) {
		e.setConfig(next.Config, next.exports)
		change = e.applyConfig()
	})
	r.connected = change.connected
	if len(change.outdated) > 0 {
		r.awaitLogins(ctx, change.connected)
	}
	for _, t := range change.outdated {
		r.drop(ctx, t)
	}
	r.dropUnlisted(ctx)
	v := r.model.view()
	r.reconciler.followAliases(v)
	r.configureExports(v)
	for _, key := range r.configs.awaitRestart(next.Config) {
		r.note("a new %s takes effect when the daemon restarts", key)
	}
	setLogLevel(r.opts.LogLevel, next.Config)
	r.watcher.SetInterval(next.Discovery.Interval)
	r.reconciler.poke()
}

// awaitLogins lets new paths find the disks of those that they replace.
func (r *reload) awaitLogins(ctx context.Context, paths []*path) {
	ctx, cancel := context.WithTimeout(ctx, settleTimeout)
	defer cancel()
	outcomes := r.engine.AwaitLogins(sessionsOf(paths))
	for range paths {
		select {
		case <-outcomes:
		case <-ctx.Done():
		}
	}
}

func (r *reload) drop(ctx context.Context, t *target) {
	name := t.name
	if r.model.view().stillMoving(t) {
		r.note("%s keeps its old paths, and so its devices, until one that the config lists has logged in", name)
		return
	}
	if _, err := r.dropOutdated(ctx, t); err != nil {
		r.note("%s keeps what the config no longer lists, until the next reload or a logout: %v", name, err)
	}
}

// dropUnlisted removes the disks that luns has come to leave out on every path, if they are unused.
func (r *reload) dropUnlisted(ctx context.Context) {
	v := r.model.view()
	for _, st := range v.snapshot.Disks {
		homes := v.homesOf(st.ID)
		if len(homes) == 0 || slices.ContainsFunc(homes, func(h home) bool {
			return len(h.target.options.LUNs) == 0 || slices.Contains(h.target.options.LUNs, h.lun)
		}) {
			continue
		}
		if gone, err := r.remove(ctx, selection{disk: st.ID}, careful); err != nil {
			r.note("LUN %v of %s stays, though luns leaves it out, until the next reload or 'srpd detach': %v", homes[0].lun, homes[0].target.name, err)
		} else if len(gone.Devices) > 0 {
			r.note("detached %s, which luns leaves out", gone.Devices[0])
			lun := config.LUNName{Target: homes[0].target.name, Number: homes[0].lun}
			r.detached = append(r.detached, control.Change{Of: lun.String(), Key: "device", From: gone.Devices[0]})
		}
	}
}

func (r *reload) configureExports(v view) {
	for _, st := range v.snapshot.Disks {
		dev := v.devices[st.ID]
		if dev.export == nil {
			continue
		}
		if o, found := v.optionsOf(st.ID); found && o.Export != dev.kind {
			r.note("%s stays a %s until it is logged out, or detached and attached", dev.export.Path(), dev.kind)
		}
		if err := dev.export.Configure(v.exportSettingsWith(dev.alias)); err != nil {
			r.note("%v", err)
		}
	}
}
