package daemon

// The options of a LUN on a path. Each layer overrides the one before: [defaults], the [[target]] or
// else the rules and the login, a [[lun]] by number, and a [[lun]] by WWID.

import (
	"cmp"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/discovery"
)

// options are those of every LUN on the path.
func (p *path) options() config.Options {
	o := p.target.effective()
	if p.target.origin != control.OriginConfig {
		o = o.WithSharing(p.ruled).WithSharing(p.target.sharing)
	}
	return o
}

// lunOptions gives a function that is safe on any goroutine. A login for reading only still holds.
func (m *model) lunOptions(p *path) func(initiator.LUN, string) config.Options {
	cfg, base, t := m.config, p.options(), *p.target
	return func(lun initiator.LUN, wwid string) config.Options {
		o := base
		for _, l := range cfg.LUNsFor(t.name, lun, wwid) {
			o = l.Apply(o)
		}
		o.ReadOnly = o.ReadOnly || t.readOnly
		return o
	}
}

// settingsOf keeps a tentative path from making a disk read-only that others are writing.
func (m *model) settingsOf(p *path) initiator.Settings {
	mayProtect := p.stage != tentative
	s := p.options().Settings
	if t := p.target; t.origin == control.OriginConfig || t.name != discovery.NameOf(p.spec) {
		s.TargetName = t.name
	}
	if s.ReadOnly = s.ReadOnly && mayProtect; len(m.config.LUNs) > 0 {
		options := m.lunOptions(p)
		s.ForLUN = func(lun initiator.LUN, wwid string) initiator.Settings {
			own := options(lun, wwid).Settings
			own.ReadOnly = own.ReadOnly && mayProtect
			return own
		}
	}
	return s
}

// A pathLUN is one LUN on one path.
type pathLUN struct {
	*path
	lun initiator.LUN
}

// lunsOf leaves out the paths that are tentative.
func (v view) lunsOf(id initiator.DiskID) (luns []pathLUN) {
	for _, lun := range v.snapshot.Disk(id).Paths {
		if p := v.bySession[lun.Session]; p != nil && p.stage == accepted {
			luns = append(luns, pathLUN{p, lun.LUN})
		}
	}
	return luns
}

// optionsOf gives a disk's, for what the initiator does not merge. If its targets disagree about the
// export, it stays the kind that it was, whichever logs in first.
func (v view) optionsOf(id initiator.DiskID) (o config.Options, found bool) {
	for _, h := range v.lunsOf(id) {
		own := v.lunOptions(h.path)(h.lun, v.snapshot.Disk(id).WWID)
		if own.Export == v.devices[id].kind {
			return own, true
		} else if !found {
			o, found = own, true
		}
	}
	return o, found
}

// aliases gives each to one disk: the oldest, if several match its table.
func (v view) aliases() map[initiator.DiskID]string {
	if len(v.config.LUNs) == 0 {
		return nil
	}
	all, taken := map[initiator.DiskID]string{}, map[string]bool{"": true}
	for _, st := range v.snapshot.Disks {
		alias := v.config.LUNs[config.LUNName{WWID: st.WWID}].Alias
		for _, h := range v.lunsOf(st.ID) {
			alias = cmp.Or(alias, v.config.LUNs[config.LUNName{Target: h.target.name, Number: h.lun}].Alias)
		}
		if !taken[alias] {
			all[st.ID], taken[alias] = alias, true
		}
	}
	return all
}
