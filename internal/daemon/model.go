package daemon

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"sync"
	"time"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/engine"
	"srpd/internal/export"
	"srpd/internal/wake"
)

// A model is what the daemon has been asked to hold.
type model struct {
	gate    *gate
	engine  *engine.Engine
	drivers drivers
	locks   diskLocks
	removed removedNames
	// withhold is Options.Withhold.
	withhold func(initiator.Identity) string
	// changed follows each change of state in the engine, and each edit of a device.
	changed wake.Table[engine.Subject]
	// edited must not block.
	edited func()

	// mu guards the rest, with its targets and paths. It is held over the engine's commands and
	// snapshots, so that the two always agree, but over nothing slow. Only the operation inside the gate
	// writes, so that one may read without it.
	mu             sync.Mutex
	config         *config.Config
	index          configIndex // Of config.
	exportSettings export.Settings
	targets        []*target
	bySession      map[engine.SessionID]*path
	byFarEnd       map[farEnd][]*path
	lastSession    engine.SessionID
	devices        map[initiator.DiskID]device
	// attached holds the operator's choices, for disks that are not simply exported.
	attached map[initiator.DiskID]bool
	// autoLoginBlocked holds the names of targets that were logged out.
	autoLoginBlocked map[string]bool
	// For disks that are not open, until they next are.
	fencePending []initiator.DiskID
	lossPending  map[initiator.DiskID]string // With its reason.
}

func newModel(g *gate, all drivers, c loadedConfig) *model {
	return &model{
		gate: g, drivers: all, config: c.Config, index: indexOf(c.Config), exportSettings: c.exports,
		bySession: map[engine.SessionID]*path{}, byFarEnd: map[farEnd][]*path{}, devices: map[initiator.DiskID]device{},
		autoLoginBlocked: map[string]bool{}, attached: map[initiator.DiskID]bool{}, lossPending: map[initiator.DiskID]string{},
	}
}

// read is for a caller outside the gate.
func (m *model) read(f func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	f()
}

// await returns when done says so, or else at the timeout or the end of ctx. It asks again after each
// change of the subject.
func (m *model) await(ctx context.Context, subject engine.Subject, timeout time.Duration, done func() bool) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	changed, stop := m.changed.Watch(subject)
	defer stop()
	for !done() {
		select {
		case <-changed:
		case <-ctx.Done():
			return
		}
	}
}

// awaitDisk is await for the state of a disk in the engine.
func (m *model) awaitDisk(ctx context.Context, id initiator.DiskID, timeout time.Duration, done func(engine.DiskStatus) bool) {
	m.await(ctx, engine.Subject{Disk: id}, timeout, func() bool { return done(m.engine.DiskStatus(id)) })
}

// awaitDevice is await for a device. It gives the device as it was last seen.
func (m *model) awaitDevice(ctx context.Context, id initiator.DiskID, timeout time.Duration, done func(device) bool) (dev device) {
	m.await(ctx, engine.Subject{Disk: id}, timeout, func() bool {
		m.read(func() { dev = m.devices[id] })
		return done(dev)
	})
	return dev
}

// onDevice runs f inside the gate, for the one device that a name stands for.
func (m *model) onDevice(ctx context.Context, name string, f func(initiator.DiskID) error) (id initiator.DiskID, _ error) {
	err := m.gate.do(ctx, func() (err error) {
		if id, err = m.view().resolveDevice(name); err != nil {
			return err
		}
		return f(id)
	})
	return id, err
}

// afterLogouts runs f inside the gate, once no path to one of the specs is leaving.
func (m *model) afterLogouts(ctx context.Context, specs []initiator.Target, f func() error) error {
	for {
		var leaving <-chan struct{}
		err := m.gate.do(ctx, func() error {
			for _, spec := range specs {
				if p := m.pathTo(spec); p != nil && p.isLeaving() {
					leaving = p.leaving
					return nil
				}
			}
			return f()
		})
		if leaving == nil {
			return err
		}
		select {
		case <-leaving:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// findDevice is for a caller outside the gate.
func (m *model) findDevice(name string) (id initiator.DiskID, err error) {
	if m.gate.life.Err() != nil {
		return "", errStopping
	}
	m.inspect(func(v view) { id, err = v.resolveDevice(name) })
	return id, err
}

type target struct {
	name   string
	origin control.Origin
	paths  []*path
	// options are those of the config. A login may ask for the next three on top.
	options  config.Options
	export   config.Export
	readOnly bool
	sharing  initiator.Sharing
	// moving says that it has paths which the config has replaced, until the new ones serve its disks.
	moving bool
}

func (t *target) effective() config.Options {
	o := t.options
	o.Export, o.ReadOnly = cmp.Or(t.export, o.Export), o.ReadOnly || t.readOnly
	return o
}

func (t *target) freePathName() string {
	for n := 1; ; n++ {
		name := fmt.Sprintf("%s/%d", t.name, n)
		if !slices.ContainsFunc(t.paths, func(p *path) bool { return p.name == name }) {
			return name
		}
	}
}

// A pathStage only moves forward.
type pathStage uint8

const (
	// A path of a first login is tentative: it is neither remembered nor exported until one of the
	// logins that wait for it succeeds.
	tentative pathStage = iota
	accepted
	loggedOut
)

// A path is one session with a target.
type path struct {
	session engine.SessionID // Never changes.
	name    string
	target  *target
	spec    initiator.Target
	stage   pathStage
	// leaving is not nil once a logout of it is certain, and closes when that has ended.
	leaving  <-chan struct{}
	logins   int // That wait for it while it is tentative.
	disabled bool
	ruled    initiator.Sharing // What the discovery rules say of it.
}

func (p *path) isLeaving() bool { return p.leaving != nil }

// A pathSet makes a question about thousands of paths cheap.
type pathSet map[*path]bool

func setOf(paths []*path) pathSet {
	set := pathSet{}
	set.add(paths)
	return set
}

func (s pathSet) add(paths []*path) {
	for _, p := range paths {
		s[p] = true
	}
}

func sessionsOf(paths []*path) (ids []engine.SessionID) {
	for _, p := range paths {
		ids = append(ids, p.session)
	}
	return ids
}

// A device is a disk that has been remembered. It has no export until the disk is first reached.
// The zero value stands for a disk that has not been remembered.
type device struct {
	// adopted says that the disk comes from an earlier daemon, and fences for it if need be.
	adopted bool
	// wasReadOnly is how that daemon had it.
	wasReadOnly bool
	// wasInKernel says that it left a kernel device, whose users still have it open.
	wasInKernel bool
	// clientsDueBy is how long the clients of its socket may take to come back.
	clientsDueBy time.Time
	refusal      keyRefusal
	attachment
}

// An attachment is the outcome of the latest attempt to export a disk.
type attachment struct {
	kind   config.Export
	export export.Export
	err    error // Why export is nil.
	alias  string
	// changing says that the export is being made or removed, outside the gate.
	changing bool
}

func (m *model) remembers(id initiator.DiskID) bool {
	_, ok := m.devices[id]
	return ok
}

func (m *model) targetNamed(name string) *target {
	if i := slices.IndexFunc(m.targets, func(t *target) bool { return t.name == name }); i >= 0 {
		return m.targets[i]
	}
	return nil
}

func (m *model) findPath(match func(*path) bool) *path {
	for _, t := range m.targets {
		if i := slices.IndexFunc(t.paths, match); i >= 0 {
			return t.paths[i]
		}
	}
	return nil
}

func (m *model) pathTo(spec initiator.Target) *path {
	for _, p := range m.byFarEnd[farEndOf(spec)] {
		if config.SamePath(p.spec, spec) {
			return p
		}
	}
	return nil
}

func hasPath(specs []initiator.Target, spec initiator.Target) bool {
	return slices.ContainsFunc(specs, func(s initiator.Target) bool { return config.SamePath(s, spec) })
}

// ruledSharing applies the rules to what discovery could have found.
func (m *model) ruledSharing(spec initiator.Target) initiator.Sharing {
	if !spec.Address.Native() {
		return ""
	}
	return m.index.rules.Sharing(spec)
}

func (m *model) configured(spec initiator.Target) bool {
	return hasPath(m.index.paths[farEndOf(spec)], spec)
}

// freeName returns name, or a variant of it if a target has it.
func (m *model) freeName(name string) string {
	if m.targetNamed(name) == nil {
		return name
	}
	for n := 2; ; n++ {
		sum := sha256.Sum256(fmt.Append(nil, name, n))
		if variant := fmt.Sprintf("%.40s-%x", name, sum[:2]); m.targetNamed(variant) == nil {
			return variant
		}
	}
}

// checkRoom refuses more paths for t, which is nil for a new target, past the stated limits.
func (m *model) checkRoom(t *target, more int) error {
	if t == nil && len(m.targets) >= config.MaxTargets {
		return invalid("the daemon has its limit of %d targets", config.MaxTargets)
	}
	if t != nil {
		more += len(t.paths)
	}
	if more > config.MaxPaths {
		return invalid("a target may have %d paths at most", config.MaxPaths)
	}
	return nil
}
