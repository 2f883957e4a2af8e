package daemon

import (
	"context"
	"fmt"
	"slices"

	"go.uber.org/zap"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
)

const maxLoggedChanges = 100

// Reload implements control.Service.
func (d *Daemon) Reload(ctx context.Context) (control.ReloadResult, error) {
	if err := d.reloading.lockUnless(ctx); err != nil {
		return control.ReloadResult{}, err
	}
	defer d.reloading.Unlock()
	next, err := d.configs.load()
	if err != nil {
		d.configs.refuse("the running config stays in force", err)
		return control.ReloadResult{}, err
	}
	r := &reload{model: d.model, remover: d.remover, reconciler: d.reconciler, configs: d.configs, next: next}
	var specs []initiator.Target
	for _, t := range next.Targets {
		specs = append(specs, t.Paths...)
	}
	if err := d.model.afterLogouts(ctx, specs, r.begin); err != nil {
		return control.ReloadResult{}, err
	}
	d.configs.keepCopy(next)
	setLogLevel(d.opts.LogLevel, next.Config)
	d.subnet.SetInterval(next.Discovery.Interval)
	// A config that is in force is carried through, even if the caller has gone.
	ctx, cancel := d.gate.untilShut(context.WithoutCancel(ctx))
	defer cancel()
	result, err := r.finish(ctx)
	if err != nil {
		return control.ReloadResult{}, err
	}
	d.log.Info("reloaded the config", zap.Stringers("changes", result.Changes[:min(len(result.Changes), maxLoggedChanges)]),
		zap.Strings("notes", result.Notes))
	if len(next.LUNs) > 0 {
		r.awaitLogins(ctx) // Only then is it known what the tables match.
		d.model.inspect(func(v view) { result.Notes = append(result.Notes, v.unmatchedLUNs()...) })
	}
	return result, nil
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

// A reload puts a checked config in force.
type reload struct {
	model      *model
	remover    *remover
	reconciler *reconciler
	configs    *configKeeper
	next       loadedConfig

	before flatConfig
	change configChange
	notes  []string
	// detached has the LUNs that luns has come to leave out.
	detached []control.Change
}

func (r *reload) note(format string, args ...any) {
	r.notes = append(r.notes, fmt.Sprintf(format, args...))
}

// begin belongs inside the gate.
func (r *reload) begin() error {
	r.configs.accept()
	r.before, r.notes = r.model.configInForce(), append([]string{}, r.next.Notes...)
	r.model.update(func(e *edit) {
		e.setConfig(r.next.Config, r.next.exports)
		r.change = e.applyConfig()
	})
	return nil
}

func (r *reload) finish(ctx context.Context) (result control.ReloadResult, _ error) {
	defer r.reconciler.poke()
	if len(r.change.outdated) > 0 {
		r.awaitLogins(ctx)
		r.notes = append(r.notes, r.remover.dropOutdated(ctx, r.change.outdated)...)
	}
	r.dropUnlisted(ctx)
	err := r.model.gate.do(ctx, func() error {
		for _, t := range r.change.outdated {
			if t.moving {
				r.note("%s keeps its old paths, and so its devices, until one that the config lists has logged in", t.name)
			}
		}
		v := r.model.view()
		r.reconciler.followAliases(v)
		r.configureExports(v)
		result = r.before.resultOfChange(r.model.configInForce())
		return nil
	})
	for _, key := range r.configs.awaitRestart(r.next.Config) {
		r.note("a new %s takes effect when the daemon restarts", key)
	}
	result.Changes, result.Notes = append(result.Changes, r.detached...), r.notes
	result.Modified = len(result.Changes) > 0
	return result, err
}

// awaitLogins lets new paths find their disks.
func (r *reload) awaitLogins(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, settleTimeout)
	defer cancel()
	outcomes := r.model.engine.AwaitLogins(sessionsOf(r.change.connected))
	for range r.change.connected {
		select {
		case <-outcomes:
		case <-ctx.Done():
		}
	}
}

// dropUnlisted removes the disks that luns has come to leave out on every path, if they are unused.
func (r *reload) dropUnlisted(ctx context.Context) {
	names := map[initiator.DiskID]config.LUNName{}
	all, err := r.remover.remove(ctx, removalRequest{choose: func(v view) (unlisted []selection, _ error) {
		for _, st := range v.snapshot.Disks {
			luns := v.lunsOf(st.ID)
			if len(luns) > 0 && !slices.ContainsFunc(luns, pathLUN.isListed) {
				unlisted = append(unlisted, selection{disk: st.ID})
				names[st.ID] = config.LUNName{Target: luns[0].target.name, Number: luns[0].lun}
			}
		}
		return unlisted, nil
	}})
	for _, one := range all {
		lun := names[one.selected.disk]
		if one.err != nil {
			r.note("%v stays, though luns leaves it out, until the next reload or 'srpd detach': %v", lun, one.err)
		}
		for _, device := range one.result.Devices {
			r.note("detached %s, which luns leaves out", device)
			r.detached = append(r.detached, control.Change{Of: lun.String(), Key: "device", From: device})
		}
	}
	if err != nil {
		r.note("%v", err)
	}
}

func (l pathLUN) isListed() bool {
	listed := l.target.options.LUNs
	return len(listed) == 0 || slices.Contains(listed, l.lun)
}

func (r *reload) configureExports(v view) {
	for _, st := range v.snapshot.Disks {
		dev := v.devices[st.ID]
		if dev.export == nil || dev.changing {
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
