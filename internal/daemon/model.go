package daemon

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/export"
	"srpd/internal/text"
	"srpd/transport"
)

// A model is what the daemon has been asked to hold. Methods that alter it run on the loop.
type model struct {
	config      *config.Config
	socketGroup int
	targets     []*target
	bySession   map[*initiator.Session]*path
	devices     map[*initiator.Disk]*device
	// shunned holds discovered names that were logged out, which automatic login leaves alone.
	shunned map[string]bool
	// Debts to disks that are not open, paid when they next are: a fence, and a failed flush.
	unfenced []initiator.DiskID
	lost     map[initiator.DiskID]bool
}

// maxUnfenced bounds a list that disks which never come back would otherwise grow for ever.
const maxUnfenced = initiator.MaxLUNs

func (m *model) oweFence(id initiator.DiskID) {
	if !slices.Contains(m.unfenced, id) {
		m.unfenced = append(m.unfenced[max(len(m.unfenced)+1-maxUnfenced, 0):], id)
	}
}

// open gives a disk its device, and settles what it is owed.
func (m *model) open(disk *initiator.Disk, adopted bool) {
	id := disk.Info().ID
	m.devices[disk] = &device{adopted: adopted}
	if i := slices.Index(m.unfenced, id); i >= 0 {
		m.unfenced = slices.Delete(m.unfenced, i, i+1)
		disk.Fence()
	}
	if m.lost[id] {
		delete(m.lost, id)
		disk.FailNextFlush()
	}
}

func (m *model) close(disk *initiator.Disk) {
	if st := disk.Status(); st.Unfenced {
		m.oweFence(st.ID)
	}
	disk.Close()
	delete(m.devices, disk)
}

func newModel(c *config.Config) model {
	return model{
		config: c, bySession: map[*initiator.Session]*path{},
		devices: map[*initiator.Disk]*device{}, shunned: map[string]bool{}, lost: map[initiator.DiskID]bool{},
	}
}

type target struct {
	name   string
	origin control.Origin
	paths  []*path
	// options are those of the config. A login may ask for an export, and for read-only, on top.
	options  config.Options
	export   config.Export
	readOnly bool
}

func (t *target) effective() config.Options {
	o := t.options
	o.Export, o.ReadOnly = cmp.Or(t.export, o.Export), o.ReadOnly || t.readOnly
	return o
}

type path struct {
	name     string
	target   *target
	spec     initiator.Target
	session  *initiator.Session
	disabled bool
	// A path of a first login is on trial: it is neither remembered nor exported until one of the
	// logins that wait for it succeeds.
	onTrial bool
	logins  int
	warned  bool // Of a clash with the kernel's initiator.
}

// A device is a disk that has been remembered. It has no export until the disk is first reached.
type device struct {
	export export.Export
	kind   config.Export
	// err is why the export could not be made.
	err error
	// adopted says that the disk has been told to fence for an earlier daemon.
	adopted bool
}

// sameWay reports whether two specs would make the same session, limits aside.
func sameWay(a, b initiator.Target) bool {
	x, y := a.Address, b.Address
	if anyPort := (transport.PortName{}); x.Port == anyPort || y.Port == anyPort {
		x.Port = y.Port
	}
	x.RetryCount = y.RetryCount
	if x.Native() { // Partitions that reach one target share a session.
		x.PKey = y.PKey
	}
	return x == y && a.TargetID() == b.TargetID() && a.InitiatorExt == b.InitiatorExt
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
	return m.findPath(func(p *path) bool { return sameWay(p.spec, spec) })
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

func (m *model) addTarget(name string, origin control.Origin) *target {
	t := &target{name: name, origin: origin, options: m.config.Defaults}
	m.targets = append(m.targets, t)
	return t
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

// adopt moves p into t, under the first free name.
func (t *target) adopt(p *path) {
	for n := 1; ; n++ {
		p.name = fmt.Sprintf("%s/%d", t.name, n)
		if !slices.ContainsFunc(t.paths, func(o *path) bool { return o.name == p.name }) {
			break
		}
	}
	p.target, t.paths = t, append(t.paths, p)
}

// disown takes p from its target, and forgets a target that has no path left.
func (m *model) disown(p *path) {
	t := p.target
	if t.paths = slices.DeleteFunc(slices.Clone(t.paths), func(o *path) bool { return o == p }); len(t.paths) == 0 {
		m.targets = slices.DeleteFunc(slices.Clone(m.targets), func(o *target) bool { return o == t })
	}
}

// settings keeps a path on trial from making a disk read-only that others are writing.
func (p *path) settings() initiator.Settings {
	s := p.target.effective().Settings
	s.ReadOnly = s.ReadOnly && !p.onTrial
	return s
}

func (d *Daemon) connect(t *target, spec initiator.Target, onTrial bool) *path {
	p := &path{spec: spec, onTrial: onTrial}
	t.adopt(p)
	p.session = d.engine.Connect(spec, p.settings())
	d.bySession[p.session] = p
	return p
}

// disksOf lists the disks that paths serve, in LUN order. It runs on the loop.
func disksOf(paths []*path) []*initiator.Disk {
	var luns []initiator.PathStatus
	for _, p := range paths {
		luns = append(luns, p.session.Status().Paths...)
	}
	slices.SortStableFunc(luns, func(a, b initiator.PathStatus) int { return cmp.Compare(a.LUN, b.LUN) })
	var disks []*initiator.Disk
	seen := map[*initiator.Disk]bool{nil: true}
	for _, lun := range luns {
		if !seen[lun.Disk] {
			seen[lun.Disk], disks = true, append(disks, lun.Disk)
		}
	}
	return disks
}

// pathsOf lists the paths that serve a disk. It runs on the loop.
func (m *model) pathsOf(disk *initiator.Disk) []*path {
	var paths []*path
	for _, lun := range disk.Status().Paths {
		if p := m.bySession[lun.Session]; p != nil {
			paths = append(paths, p)
		}
	}
	return paths
}

// A selection is what a name stands for.
type selection struct {
	paths []*path
	disk  *initiator.Disk // If a device was named.
}

// resolve takes a target's name, a path's name or add_target string, or a device's path or ID. A
// device stands for every path of every target that serves it. It runs on the loop.
func (m *model) resolve(name string) (selection, error) {
	if strings.Contains(name, "=") && !strings.HasPrefix(name, "nbd+unix:") {
		spec, _, err := config.ParseTarget(name)
		if err != nil {
			return selection{}, invalid("%v", err)
		}
		if p := m.pathTo(spec); p != nil {
			return selection{paths: []*path{p}}, nil
		}
		return selection{}, notFound("srpd is not logged in to %s; see 'srpd list'", config.FormatTarget(spec))
	}
	if t := m.targetNamed(name); t != nil {
		return selection{paths: t.paths}, nil
	}
	if p := m.findPath(func(p *path) bool { return p.name == name }); p != nil {
		return selection{paths: []*path{p}}, nil
	}
	for disk, dev := range m.devices {
		id := string(disk.Info().ID)
		if name == id || name == "/dev/disk/by-id/"+export.BackendPrefix+id ||
			dev.export != nil && (name == dev.export.Path() || "/dev/"+name == dev.export.Path()) {
			s := selection{disk: disk}
			for _, p := range m.pathsOf(disk) {
				if !slices.Contains(s.paths, p) {
					s.paths = append(s.paths, p.target.paths...)
				}
			}
			return s, nil
		}
	}
	return selection{}, notFound("no target, path or device is named %.200q; see 'srpd list'", name)
}

func failure(code control.Code, format string, args ...any) error {
	return &control.Error{Code: code, Message: text.Clean(fmt.Sprintf(format, args...))}
}

func invalid(format string, args ...any) error { return failure(control.CodeInvalid, format, args...) }
func notFound(format string, args ...any) error {
	return failure(control.CodeNotFound, format, args...)
}
