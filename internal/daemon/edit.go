package daemon

// Every write to the model is an edit, and is made from inside the gate.

import (
	"slices"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/engine"
	"srpd/internal/export"
)

// maxFencePending bounds a list that disks which never come back would otherwise grow for ever.
const maxFencePending = initiator.MaxLUNs

// An edit alters the model, and gathers the commands that make the engine match.
type edit struct {
	*model
	commands []engine.Command
}

// tryUpdate makes an edit. The engine runs all its commands in one turn.
func (m *model) tryUpdate(f func(*edit)) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	defer m.edited()
	e := &edit{model: m}
	f(e)
	return m.engine.Do(e.commands...)
}

// update is for an edit that adopts no disk, and so cannot fail.
func (m *model) update(f func(*edit)) { _ = m.tryUpdate(f) }

func (e *edit) send(c engine.Command) { e.commands = append(e.commands, c) }

// Targets and paths.

func (e *edit) addTarget(t target) *target {
	e.targets = append(e.targets, &t)
	return &t
}

func (e *edit) connect(t *target, spec initiator.Target, stage pathStage) *path {
	e.lastSession++
	p := &path{session: e.lastSession, name: t.freePathName(), target: t, spec: spec, stage: stage, ruled: e.ruledSharing(spec)}
	t.paths, e.bySession[p.session] = append(t.paths, p), p
	e.byFarEnd[farEndOf(spec)] = append(e.byFarEnd[farEndOf(spec)], p)
	e.send(engine.Connect(p.session, p.name, spec, e.settingsOf(p)))
	return p
}

// retune gives p another spec of the same path.
func (e *edit) retune(p *path, spec initiator.Target) {
	if p.spec != spec {
		p.spec = spec
		e.send(engine.Retune(p.session, spec))
	}
}

func (e *edit) rename(p *path, name string) {
	p.name = name
	e.send(engine.Rename(p.session, name))
}

// join puts p, which is in no target's list, into that of t.
func (e *edit) join(t *target, p *path) {
	e.rename(p, t.freePathName())
	p.target, t.paths = t, append(t.paths, p)
}

// leave takes p from its target's list, and forgets a target that has no path left. It copies the
// lists, since selections share them.
func (e *edit) leave(p *path) {
	t := p.target
	t.paths = slices.DeleteFunc(slices.Clone(t.paths), func(o *path) bool { return o == p })
	if len(t.paths) == 0 {
		e.targets = slices.DeleteFunc(slices.Clone(e.targets), func(o *target) bool { return o == t })
	}
}

// markDisabled leaves the session alone, so that the choice can be stored before it takes effect.
func (e *edit) markDisabled(p *path, disabled bool) { p.disabled = disabled }

func (e *edit) applyDisabled(p *path) { e.send(engine.SetEnabled(p.session, !p.disabled)) }

// joinLogin makes a login one of those that decide whether p stays.
func (e *edit) joinLogin(p *path) { p.logins++ }

// leaveLogin reports whether this login decides that: as the first to succeed, or the last to fail.
func (e *edit) leaveLogin(p *path, succeeded bool) (decided bool) {
	p.logins--
	if p.stage != tentative || !succeeded && p.logins > 0 {
		return false
	}
	if succeeded {
		p.stage = accepted
	}
	e.send(engine.Configure(p.session, e.settingsOf(p)))
	return true
}

// keepAsLogin makes a discovered target stay whatever the rules come to say.
func (e *edit) keepAsLogin(t *target) {
	if t.origin == control.OriginDiscovery {
		t.origin = control.OriginLogin
	}
}

func (e *edit) setSharing(t *target, s initiator.Sharing) {
	t.sharing = s
	for _, p := range t.paths {
		e.send(engine.Configure(p.session, e.settingsOf(p)))
	}
}

// revertTargets takes back what a login has changed, given copies of the targets from either side of
// that. What another operation has changed since stays.
func (e *edit) revertTargets(before, after map[*target]target) {
	for t, was := range before {
		if !t.sameChoices(after[t]) {
			continue
		}
		t.origin = was.origin
		renamed := t.name != was.name && e.targetNamed(was.name) == nil
		if renamed {
			e.renameTarget(t, was.name)
		}
		if renamed || t.sharing != was.sharing {
			e.setSharing(t, was.sharing) // It gives the sessions all their settings anew.
		}
	}
}

func (e *edit) setMoving(t *target, moving bool) { t.moving = moving }

func (e *edit) blockAutoLogin(name string) { e.autoLoginBlocked[name] = true }
func (e *edit) allowAutoLogin(name string) { delete(e.autoLoginBlocked, name) }

// beginRemoval keeps other operations from counting on paths and exports that are about to go.
func (e *edit) beginRemoval(paths []*path, disks []initiator.DiskID, ended <-chan struct{}) {
	for _, p := range paths {
		p.leaving = ended
	}
	for _, id := range disks {
		a := e.devices[id].attachment
		a.changing = true
		e.setAttachment(id, a)
	}
}

// disconnect ends paths and disks, with no flush. Any other disk that is remembered stays, with its
// export, even if it is left with no path. Like forgetGone it needs the engine's answer, so it acts at
// once and takes an edit of its own.
func (e *edit) disconnect(paths []*path, disks []initiator.DiskID) (wait func()) {
	closed, wait := e.engine.Disconnect(sessionsOf(paths), disks, e.remembers)
	e.forgetDisks(closed)
	for _, p := range paths {
		p.stage = loggedOut
		delete(e.bySession, p.session)
		end := farEndOf(p.spec)
		if e.byFarEnd[end] = slices.DeleteFunc(e.byFarEnd[end], func(o *path) bool { return o == p }); len(e.byFarEnd[end]) == 0 {
			delete(e.byFarEnd, end)
		}
		e.leave(p)
	}
	return wait
}

// The config.

func (e *edit) setConfig(c *config.Config, settings export.Settings) {
	e.config, e.index, e.exportSettings = c, indexOf(c), settings
	clear(e.autoLoginBlocked)
}

// A configChange says what applyConfig has left to do.
type configChange struct {
	// connected has the new paths, and outdated the targets with some that the config no longer lists.
	connected []*path
	outdated  []*target
}

// applyConfig makes the model hold every configured target. A session that the config still names is
// never interrupted.
func (e *edit) applyConfig() (change configChange) {
	before := e.lastSession
	for _, c := range e.config.Targets {
		t := e.targetNamed(c.Name)
		if t != nil && t.origin != control.OriginConfig {
			e.renameTarget(t, e.freeName(c.Name)) // The config wants its name.
			t = nil
		}
		if t == nil {
			t = e.addTarget(target{name: c.Name, origin: control.OriginConfig})
		}
		e.configure(t, c)
	}
	for _, t := range e.targets {
		if t.origin != control.OriginConfig {
			t.options = e.config.Defaults
		}
		for _, p := range t.paths {
			p.ruled = e.ruledSharing(p.spec)
			e.send(engine.Configure(p.session, e.settingsOf(p)))
			if p.session > before {
				change.connected = append(change.connected, p)
			}
		}
		dropped, staying := e.splitPaths(t)
		if t.moving = len(dropped) > 0 && len(staying) > 0; len(dropped) > 0 {
			change.outdated = append(change.outdated, t)
		}
	}
	return change
}

func (e *edit) renameTarget(t *target, name string) {
	paths := t.paths
	t.name, t.paths = name, nil
	for _, p := range paths {
		e.join(t, p)
	}
}

func (e *edit) configure(t *target, c config.Target) {
	t.options = c.Options
	for _, spec := range c.Paths {
		p := e.pathTo(spec)
		if p == nil {
			e.connect(t, spec, accepted)
			continue
		}
		if p.target != t {
			e.leave(p)
			e.join(t, p)
		}
		p.stage = accepted
		// Of two spellings of one path, the first gives the partition.
		spec.Address.PKey = c.Paths[slices.IndexFunc(c.Paths, func(o initiator.Target) bool { return config.SamePath(o, spec) })].Address.PKey
		// What the file cannot say stays as it is.
		spec.ZeroIDOnIWARP = p.spec.ZeroIDOnIWARP
		if spec.Address.PortGUID == 0 && spec.Address.Port == p.spec.Address.Port {
			spec.Address.PortGUID = p.spec.Address.PortGUID
		}
		e.retune(p, spec)
	}
}

// Disks.

// remember gives an open disk its device, and applies what was pending for it.
func (e *edit) remember(id initiator.DiskID, dev device) {
	e.devices[id] = dev
	if i := slices.Index(e.fencePending, id); i >= 0 {
		e.fencePending = slices.Delete(e.fencePending, i, i+1)
		e.send(engine.Fence(id))
	}
	if reason, lost := e.lossPending[id]; lost {
		delete(e.lossPending, id)
		e.send(engine.RecordLoss(id, reason))
	}
}

// adopt opens a disk of an earlier daemon.
func (e *edit) adopt(info initiator.Info, aliases []initiator.Name, locations []engine.Location, left engine.Remains, dev device) {
	e.send(engine.Adopt(info, aliases, locations, left))
	dev.adopted, dev.wasReadOnly = true, info.ReadOnly
	e.remember(info.ID, dev)
}

func (e *edit) setAttachment(id initiator.DiskID, a attachment) {
	if dev, ok := e.devices[id]; ok {
		dev.attachment = a
		e.devices[id] = dev
		e.changed.Raise(engine.Subject{Disk: id})
	}
}

func (e *edit) setRefusal(id initiator.DiskID, r keyRefusal) {
	if dev, ok := e.devices[id]; ok {
		dev.refusal = r
		e.devices[id] = dev
	}
}

func (e *edit) choose(id initiator.DiskID, attached bool) { e.attached[id] = attached }

func (e *edit) forgetChoice(id initiator.DiskID) { delete(e.attached, id) }

// forgetGone forgets those of the disks that are known to be gone.
func (e *edit) forgetGone(ids []initiator.DiskID) { e.forgetDisks(e.engine.CloseGone(ids)) }

func (e *edit) forgetDisks(closed []engine.ClosedDisk) {
	for _, disk := range closed {
		if disk.Unfenced {
			e.fenceWhenOpened(disk.ID)
		}
		delete(e.devices, disk.ID)
	}
}

func (e *edit) fenceWhenOpened(id initiator.DiskID) {
	if !slices.Contains(e.fencePending, id) {
		e.fencePending = append(e.fencePending[max(len(e.fencePending)+1-maxFencePending, 0):], id)
	}
}

func (e *edit) forgetPendingLoss(id initiator.DiskID) { delete(e.lossPending, id) }

func (e *edit) loseWhenOpened(id initiator.DiskID, reason string) { e.lossPending[id] = reason }
