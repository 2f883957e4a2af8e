package identity

import (
	"cmp"
	"fmt"
	"slices"

	"srpd/initiator/internal/env"
	"srpd/initiator/internal/path"
	"srpd/initiator/internal/scsi"
	"srpd/initiator/internal/session"
)

// A Registry is the table of open disks, by ID and by name.
type Registry struct {
	env    *env.Env
	open   OpenDisk
	tables []*path.Table
	byID   map[env.DiskID]*Member
	byName map[string][]*Member
	twins  twinRecords
}

// OpenDisk makes a disk of a LUN: it calls Registry.Add, and binds the path.
type OpenDisk func(path.Info, *path.Path)

// NewRegistry takes what Twins gave in the last run.
func NewRegistry(e *env.Env, twins []Twin, open OpenDisk) *Registry {
	return &Registry{env: e, open: open, byID: map[env.DiskID]*Member{}, byName: map[string][]*Member{}, twins: newTwinRecords(twins)}
}

// NewTable returns the table of a new session.
func (r *Registry) NewTable(s *session.Session) *path.Table {
	t := path.NewTable(r.env, s, r)
	r.tables = append(r.tables, t)
	return t
}

// Closed implements path.Registry.
func (r *Registry) Closed(t *path.Table) {
	for _, p := range t.Paths() {
		r.forgetUnconfirmed(p)
	}
	r.tables = env.Without(r.tables, t)
}

// Add enters a disk. samples is memory that outlives the process.
func (r *Registry) Add(g *path.Group, owner Owner, samples []byte) *Member {
	m := &Member{registry: r, g: g, owner: owner}
	r.byID[g.Info.ID] = m
	m.AddName(Name{Fingerprint: g.Info.Fingerprint, WWID: g.Info.WWID, Serial: g.Info.Serial})
	m.samples.Open(samples, g.Info.SizeBytes, g.Info.BlockBytes)
	return m
}

// namesakes lists the disks that have the name of p's LUN, but for its own. LUNs with no name have none.
func (r *Registry) namesakes(p *path.Path) []*Member {
	if p.Fingerprint() == "" {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(r.byName[nameOf(p).Key()]), func(m *Member) bool { return m.g == p.Group() || !m.HasName(p) })
}

// HasNamesake implements path.Registry.
func (r *Registry) HasNamesake(p *path.Path) bool { return len(r.namesakes(p)) > 0 }

// Namesakes lists the disks that an unconfirmed LUN may be.
func (r *Registry) Namesakes(p *path.Path) (ids []env.DiskID) {
	for _, m := range r.namesakes(p) {
		ids = append(ids, m.g.Info.ID)
	}
	return ids
}

// baseID leads with the WWID, for people, and ends in a digest.
func baseID(p *path.Path) string {
	return fmt.Sprintf("%s-%.12s", cmp.Or(p.Info().Designators.WWID, "serial"), p.Fingerprint())
}

// newIdentity names the disk at p.
func (r *Registry) newIdentity(p *path.Path) path.Identity {
	f := p.Info()
	id := path.Identity{
		Fingerprint: p.Fingerprint(), BlockBytes: f.Capacity.BlockBytes,
		WWID: f.Designators.WWID, Vendor: f.Inquiry.Vendor, Model: f.Inquiry.Model, Serial: scsi.Text(f.Serial),
	}
	base := baseID(p)
	switch at := twinPlaceOf(p); {
	case id.Fingerprint == "":
		base = "anonymous-" + at.place // All that names it is its address.
	case r.twins.at[at] != "":
		base = string(r.twins.at[at])
	case r.hasTwins(id.Fingerprint):
		base += "-" + at.place
	}
	id.ID = env.DiskID(base)
	if r.byID[id.ID] != nil {
		id.ID = env.DiskID(fmt.Sprintf("%s-lun%v", base, p.LUN))
	}
	for n := 2; r.byID[id.ID] != nil; n++ {
		id.ID = env.DiskID(fmt.Sprintf("%s-lun%v-%d", base, p.LUN, n))
	}
	return id
}
