package daemon

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/export/blockdev"
)

// Show implements control.Service.
func (d *Daemon) Show(_ context.Context, req control.NameRequest) (r control.ShowResult, err error) {
	if d.gate.life.Err() != nil {
		return r, errStopping
	}
	r = control.ShowResult{Targets: []control.Target{}, Devices: []control.Device{}, Settings: []control.Setting{}}
	mounts := blockdev.Mounts(blockSysfs)
	d.model.inspect(func(v view) {
		var s selection
		if s, err = v.resolve(req.Name); err != nil {
			return
		}
		for _, t := range v.targets {
			if slices.ContainsFunc(s.paths, func(p *path) bool { return p.target == t }) {
				r.Targets = append(r.Targets, v.describeTarget(t))
			}
		}
		ids := []initiator.DiskID{s.disk}
		if s.disk == "" {
			ids, r.Settings = v.disksOf(s.paths), v.explain(s.paths[0], s.paths[0].options(), nil)
		} else {
			r.Device, r.Settings = string(s.disk), v.explainDisk(s.disk)
		}
		for _, id := range ids {
			if v.remembers(id) || id == s.disk {
				r.Devices = append(r.Devices, v.describeDevice(v.snapshot.Disk(id), mounts))
			}
		}
	})
	return r, err
}

// explainDisk takes each setting from the path whose value is in force.
func (v view) explainDisk(id initiator.DiskID) []control.Setting {
	st := v.snapshot.Disk(id)
	inForce := map[string]string{
		"sharing": sharingWord(st.Policy.Sharing), "unflushed_writes": st.Policy.Cache.String(), "fence": st.Policy.Fence.String(),
		"hold": holdWord(st.Policy.Hold), "command_timeout": st.Policy.CommandTimeout.String(), "path_policy": st.Policy.Paths.String(),
		"read_only": fmt.Sprint(st.Policy.ReadOnly), "export": string(v.devices[id].kind),
	}
	all := []control.Setting{}
	for _, h := range v.lunsOf(id) {
		for i, s := range v.explain(h.path, v.lunOptions(h.path)(h.lun, st.WWID), v.config.LUNsFor(h.target.name, h.lun, st.WWID)) {
			if i == len(all) {
				all = append(all, s)
			} else if all[i].Value != inForce[s.Key] && s.Value == inForce[s.Key] {
				all[i] = s
			}
		}
	}
	for i, s := range all {
		if value := inForce[s.Key]; value != "" && value != s.Value {
			all[i].Value, all[i].Source = value, "an earlier setting, until it is detached or logged out"
		}
	}
	return all
}

func sharingWord(s initiator.Sharing) string { return string(cmp.Or(s, initiator.SharingShared)) }

func lunsWord(luns []initiator.LUN) string {
	return cmp.Or(strings.Trim(fmt.Sprint(luns), "[]"), "all")
}

func keyWord(key initiator.Key) string {
	if key == 0 {
		return "unset"
	}
	return key.String()
}

func holdWord(hold time.Duration) string {
	if hold == initiator.Forever {
		return "forever"
	}
	return hold.String()
}

// optionWords gives each key with its value.
func optionWords(o config.Options) [][2]string {
	return [][2]string{
		{"sharing", sharingWord(o.Sharing)}, {"unflushed_writes", o.CacheRule().String()}, {"fence", o.Fence.String()},
		{"hold", holdWord(o.Hold)}, {"command_timeout", cmp.Or(o.CommandTimeout, initiator.DefaultCommandTimeout).String()},
		{"path_timeout", cmp.Or(o.PathTimeout, initiator.DefaultPathTimeout).String()}, {"path_policy", o.PathPolicy.String()},
		{"read_only", fmt.Sprint(o.ReadOnly)}, {"export", string(o.Export)},
		{"luns", lunsWord(o.LUNs)}, {"reservation_key", keyWord(o.ReservationKey)},
	}
}

func (m *model) explain(p *path, o config.Options, tables []config.LUN) (all []control.Setting) {
	for _, s := range optionWords(o) {
		source := m.sourceOf(s[0], p, tables)
		if s[0] == "unflushed_writes" && o.Unflushed == 0 {
			source = "sharing"
		}
		all = append(all, control.Setting{Key: s[0], Value: s[1], Source: source})
	}
	return all
}

func (m *model) sourceOf(key string, p *path, tables []config.LUN) string {
	t := p.target
	for _, l := range slices.Backward(tables) {
		if at, set := l.Place(key); set && (key != "read_only" || !t.readOnly) {
			return fmt.Sprintf("[[lun]], %v", at)
		}
	}
	configured := t.origin == control.OriginConfig
	own, defaults := m.config.Lines[config.OptionName{Target: t.name, Key: key}], m.config.Lines[config.OptionName{Key: key}]
	switch {
	case key == "read_only" && t.readOnly, key == "export" && t.export != "", key == "sharing" && t.sharing != "":
		return "srpd login"
	case key == "sharing" && !configured && p.ruled != "":
		return "a discovery rule"
	case configured && !slices.ContainsFunc(m.config.Targets, func(c config.Target) bool { return c.Name == t.name }):
		return "an earlier config"
	case configured && own.Line > 0:
		return fmt.Sprintf("[[target]] %s, %v", t.name, own)
	case defaults.Line > 0:
		return fmt.Sprintf("[defaults], %v", defaults)
	}
	return "default"
}

// Trace implements control.Service.
func (d *Daemon) Trace(_ context.Context, req control.NameRequest) (r control.TraceResult, err error) {
	r.Paths = []control.PathTrace{}
	d.model.inspect(func(v view) {
		var s selection
		s, err = v.resolve(req.Name)
		for _, p := range s.paths {
			trace, now := control.PathTrace{Path: p.name, Messages: []control.Message{}}, time.Now()
			for _, m := range d.engine.Trace(p.session) {
				trace.Messages = append(trace.Messages, control.Message{Time: now.Add(-m.Age), Text: m.String()})
			}
			r.Paths = append(r.Paths, trace)
		}
	})
	return r, err
}
