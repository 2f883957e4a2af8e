package path

import (
	"cmp"
	"errors"
	"slices"

	"srpd/descriptors"
	"srpd/initiator/internal/channel"
	"srpd/initiator/internal/env"
	"srpd/initiator/internal/scsi"
	"srpd/initiator/internal/session"
)

// A Registry decides which disk each LUN is.
type Registry interface {
	// Admit is for a candidate. It reports whether that has to wait for a fact which is on its way.
	// acceptSwaps lets a LUN that has replaced another become a new disk.
	Admit(p *Path, acceptSwaps bool) (undecided bool)
	// HasNamesake reports whether some disk has the name of a LUN that is no path of it.
	HasNamesake(*Path) bool
	// Closed says that the table's session has been.
	Closed(*Table)
}

// A Table is the LUNs of one session.
type Table struct {
	env      *env.Env
	session  *session.Session
	registry Registry
	paths    []*Path // In LUN order. The slice is replaced, never edited.
	lun0     *channel.Unit
	scanState
}

// NewTable returns an empty one.
func NewTable(e *env.Env, s *session.Session, registry Registry) *Table {
	t := &Table{env: e, session: s, registry: registry}
	t.lun0 = channel.NewUnit(0, lun0Events{t})
	return t
}

// Session is the table's.
func (t *Table) Session() *session.Session { return t.session }

// Paths has one for each LUN that is, or should be, there, in LUN order.
func (t *Table) Paths() []*Path { return t.paths }

// Len counts them.
func (t *Table) Len() int { return len(t.paths) }

// Inventory implements session.LUNs.
func (t *Table) Inventory() session.Inventory {
	return session.Inventory{LUNs: len(t.paths), Vendor: t.latest.Inquiry.Vendor, Caching: t.caching}
}

// Lookup returns nil if there is no path to the LUN.
func (t *Table) Lookup(lun env.LUN) *Path {
	if i, known := t.find(lun); known {
		return t.paths[i]
	}
	return nil
}

// SettingsChanged keeps a LUN that is in use, whatever the new filter says.
func (t *Table) SettingsChanged() {
	for _, p := range t.paths {
		if p.group != nil {
			p.group.Refresh()
		}
		if p.state == Refused {
			p.InspectSoon()
		}
	}
	t.listSoon()
}

// LoggedIn implements session.LUNs.
func (t *Table) LoggedIn() {
	t.resetScan()
	for _, p := range t.paths {
		p.SetState(Checking, "")
	}
	t.startScan()
}

// ChannelLost implements session.LUNs.
func (t *Table) ChannelLost() {
	for _, p := range t.paths {
		p.channelLost()
	}
	t.lun0.ChannelLost()
	t.resetScan()
}

// Wake implements session.LUNs.
func (t *Table) Wake() {
	for _, p := range t.paths {
		p.Changed()
		p.Wake()
	}
}

// Closed implements session.LUNs.
func (t *Table) Closed() {
	t.registry.Closed(t)
	for _, p := range t.paths {
		p.Unbind()
	}
	t.paths = nil
}

// ProbeLUN implements session.LUNs.
func (t *Table) ProbeLUN() descriptors.LUN { return t.idleUnit().LUN() }

// Scanned implements session.LUNs.
func (t *Table) Scanned() bool { return t.stage == scanDone }

// Starting implements session.LUNs.
func (t *Table) Starting() bool {
	return slices.ContainsFunc(t.paths, func(p *Path) bool {
		return p.group == nil && p.state == NotReady && (!p.info.Access.Passive() || p.activatable() && !t.registry.HasNamesake(p))
	})
}

// Busy implements session.LUNs.
func (t *Table) Busy() bool {
	return slices.ContainsFunc(t.paths, func(p *Path) bool { return p.Unit.InFlight() > 0 && !p.Unit.Stalled() })
}

// HoldsWrites implements session.LUNs.
func (t *Table) HoldsWrites() bool {
	return slices.ContainsFunc(t.paths, func(p *Path) bool { return p.Unit.HoldsWrites() })
}

func (t *Table) find(lun env.LUN) (int, bool) {
	return slices.BinarySearchFunc(t.paths, lun, func(p *Path, lun env.LUN) int { return cmp.Compare(p.LUN, lun) })
}

// At returns the path to a LUN, and makes it if need be.
func (t *Table) At(lun env.LUN) *Path {
	i, ok := t.find(lun)
	if !ok {
		t.paths = slices.Insert(slices.Clip(t.paths), i, newPath(t, lun)) // A copy, since a caller may be ranging over them.
		t.session.Changed.Soon()
	}
	return t.paths[i]
}

// serves reports whether the session has a working LUN besides one.
func (t *Table) serves(except *Path) bool {
	return slices.ContainsFunc(t.paths, func(p *Path) bool {
		return p != except && p.group != nil && p.Live() && !p.Unit.Stalled() && p.group.Phase != Fencing
	})
}

// lun0Events owns the unit that questions go to while no LUN is known to work.
type lun0Events struct{ t *Table }

func (lun0Events) Wake()                  {}
func (lun0Events) HandleSense(scsi.Sense) {}
func (lun0Events) Aborting()              {}
func (lun0Events) ResponseLost()          {}

func (e lun0Events) Stalled() {
	if (!e.t.serves(nil) || e.t.session.Channels().For(e.t.lun0).Choked()) && !e.t.HoldsWrites() {
		e.t.session.Channels().Fail(errors.New("the target did not answer REPORT LUNS"))
	}
}
