package daemon

import (
	"context"
	"fmt"
	"os/user"
	"reflect"
	"slices"
	"strconv"

	"go.uber.org/zap"

	"srpd/config"
	"srpd/internal/control"
	"srpd/internal/export"
)

// Reload implements control.Service.
func (d *Daemon) Reload(ctx context.Context) (control.ReloadResult, error) {
	ctx, unlock, err := d.lock(ctx)
	if err != nil {
		return control.ReloadResult{}, err
	}
	defer unlock()
	next, err := d.opts.LoadConfig()
	group := -1
	if err == nil {
		group, err = lookUpGroup(next.SocketGroup)
	}
	if err != nil {
		d.log.Error("the running config stays in force", zap.Error(err))
		return control.ReloadResult{}, err
	}

	var result control.ReloadResult
	var dropped [][]*path
	previous := d.config
	d.loop.Call(func() {
		d.config, d.socketGroup = next, group
		clear(d.shunned)
		result, dropped = d.applyConfig()
	})
	note := func(format string, args ...any) { result.Notes = append(result.Notes, fmt.Sprintf(format, args...)) }
	result.Notes = append(result.Notes, next.Notes...)
	for _, paths := range dropped {
		name := paths[0].target.name
		gone, err := d.remove(ctx, selection{paths: paths}, false)
		if err != nil {
			note("%s keeps what the config no longer lists, until the next reload or a logout: %v", name, err)
		} else if len(gone.Targets) == 0 && !slices.Contains(result.Changed, name) {
			result.Changed = append(result.Changed, name)
		}
		result.Removed = append(result.Removed, gone.Targets...)
	}
	d.reloadExports(note)
	if next.MetricsListen != previous.MetricsListen || next.BufferBytes != previous.BufferBytes {
		note("a new metrics address or buffer size takes effect when the daemon restarts")
	}
	d.setLogLevel()
	d.watcher.SetInterval(next.Discovery.Interval)
	d.poke()
	d.log.Info("reloaded the config", zap.Strings("added", result.Added), zap.Strings("changed", result.Changed),
		zap.Strings("removed", result.Removed), zap.Strings("notes", result.Notes))
	return result, nil
}

// applyConfig makes the model hold every configured target, and returns, by target, the paths that
// the config has dropped. A session that the config still names is never touched. It runs on the loop.
func (d *Daemon) applyConfig() (result control.ReloadResult, dropped [][]*path) {
	result = control.ReloadResult{Added: []string{}, Changed: []string{}, Removed: []string{}, Notes: []string{}}
	for _, c := range d.config.Targets {
		t := d.targetNamed(c.Name)
		if t != nil && t.origin != control.OriginConfig {
			d.makeWay(t, c)
			t = nil
		}
		added := t == nil
		if added {
			t = d.addTarget(c.Name, control.OriginConfig)
			result.Added = append(result.Added, c.Name)
		}
		if d.configure(t, c) && !added {
			result.Changed = append(result.Changed, c.Name)
		}
	}
	for _, t := range d.targets {
		if t.origin != control.OriginConfig {
			t.options = d.config.Defaults
		}
		var gone []*path
		for _, p := range t.paths {
			p.session.Configure(p.settings())
			if t.origin == control.OriginConfig && !d.configured(p.spec) {
				gone = append(gone, p)
			}
		}
		if len(gone) > 0 {
			dropped = append(dropped, gone)
		}
	}
	return result, dropped
}

// makeWay renames a logged-in target whose name the config now wants.
func (d *Daemon) makeWay(t *target, c config.Target) {
	paths := t.paths
	t.name, t.paths = d.freeName(c.Name), nil
	for _, p := range paths {
		t.adopt(p)
	}
}

func (d *Daemon) configure(t *target, c config.Target) (changed bool) {
	changed = !reflect.DeepEqual(t.options, c.Options)
	t.options = c.Options
	for _, spec := range c.Paths {
		p := d.pathTo(spec)
		if p == nil {
			d.connect(t, spec, false)
			changed = true
			continue
		}
		if p.target != t {
			d.disown(p)
			t.adopt(p)
			p.onTrial, changed = false, true
		}
		if p.spec != spec {
			p.session.Retune(spec)
			p.spec, changed = spec, true
		}
	}
	return changed
}

func (d *Daemon) reloadExports(note func(format string, args ...any)) {
	d.loop.Call(func() {
		for _, disk := range d.engine.Disks() {
			dev, paths := d.devices[disk], d.pathsOf(disk)
			if dev != nil && dev.export != nil && len(paths) > 0 && paths[0].target.effective().Export != dev.kind {
				note("%s stays a %s until it is logged out", dev.export.Path(), dev.kind)
			}
		}
	})
	for _, dev := range d.devices {
		if socket, ok := dev.export.(*export.Socket); ok {
			if err := socket.SetGroup(d.socketGroup); err != nil {
				note("%v", err)
			}
		}
	}
}

// lookUpGroup takes a name or a number. It gives -1 for none.
func lookUpGroup(name string) (int, error) {
	if name == "" {
		return -1, nil
	}
	if group, err := user.LookupGroup(name); err == nil {
		name = group.Gid
	}
	id, err := strconv.ParseUint(name, 10, 31)
	if err != nil {
		return 0, invalid("socket_group: this host has no group named %q", name)
	}
	return int(id), nil
}
