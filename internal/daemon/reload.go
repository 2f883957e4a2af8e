package daemon

import (
	"context"
	"fmt"
	"slices"

	"go.uber.org/zap"

	"srpd/config"
	"srpd/internal/control"
	"srpd/internal/export"
)

// Reload implements control.Service.
func (d *Daemon) Reload(ctx context.Context) (control.ReloadResult, error) {
	ctx, leave, err := d.gate.enter(ctx)
	if err != nil {
		return control.ReloadResult{}, err
	}
	defer leave()
	next, err := d.opts.LoadConfig()
	var settings export.Settings
	if err == nil {
		settings, err = exportSettings(next)
	}
	if err != nil {
		d.log.Error("the running config stays in force", zap.Error(err))
		return control.ReloadResult{}, err
	}
	r := &reload{parts: d.parts}
	r.run(ctx, next, settings)
	return r.result, nil
}

// A reload puts a checked config in force.
type reload struct {
	*parts
	result control.ReloadResult
}

func (r *reload) note(format string, args ...any) {
	r.result.Notes = append(r.result.Notes, fmt.Sprintf(format, args...))
}

func (r *reload) run(ctx context.Context, next *config.Config, settings export.Settings) {
	previous := r.model.config
	var change configChange
	r.model.update(func(e *edit) {
		e.setConfig(next, settings)
		change = e.applyConfig()
	})
	r.result = control.ReloadResult{
		Added: append([]string{}, change.added...), Changed: append([]string{}, change.changed...),
		Removed: []string{}, Notes: append([]string{}, next.Notes...),
	}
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
	if next.MetricsListen != previous.MetricsListen || next.BufferBytes != previous.BufferBytes {
		r.note("a new metrics address or buffer size takes effect when the daemon restarts")
	}
	if next.IOThreads != previous.IOThreads {
		r.note("a new io_threads takes effect when the daemon restarts")
	}
	setLogLevel(r.opts.LogLevel, next)
	r.watcher.SetInterval(next.Discovery.Interval)
	r.reconciler.poke()
	r.log.Info("reloaded the config", zap.Strings("added", r.result.Added), zap.Strings("changed", r.result.Changed),
		zap.Strings("removed", r.result.Removed), zap.Strings("notes", r.result.Notes))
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
	gone, err := r.dropOutdated(ctx, t)
	if err != nil {
		r.note("%s keeps what the config no longer lists, until the next reload or a logout: %v", name, err)
	} else if len(gone.Targets) == 0 && !slices.Contains(r.result.Changed, name) {
		r.result.Changed = append(r.result.Changed, name)
	}
	r.result.Removed = append(r.result.Removed, gone.Targets...)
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
