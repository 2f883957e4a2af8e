package identity

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"srpd/initiator/internal/env"
	"srpd/initiator/internal/path"
	"srpd/initiator/internal/scsi"
	"srpd/transport"
)

// maxNames bounds the names of one disk, and maxPlaces its places.
const maxNames, maxPlaces = 16, 64

func nameOf(p *path.Path) Name {
	return Name{Fingerprint: p.Fingerprint(), WWID: p.Info().Designators.WWID, Serial: scsi.Text(p.Info().Serial)}
}

func vendorNAA(p *path.Path) bool {
	return VendorNAA(p.Info().Designators.WWID, p.Info().Inquiry.Vendor)
}

// A place is a LUN of an I/O controller, by whichever of its ports.
type place struct {
	controller transport.GUID
	lun        env.LUN
}

func placeOf(p *path.Path) place { return place{p.Session.Target().IOCGUID, p.LUN} }

// An Owner is the disk of a member.
type Owner interface {
	// Unstored reports whether a read of a range may show bytes that are not on the medium, or are about to change.
	Unstored(start, end int64) bool
	// CacheSuspect reports whether that may be so for any range.
	CacheSuspect() bool
	// Keeping reports whether answered writes wait for a flush, and WantsUse whether their replay depends on the Use.
	Keeping() bool
	WantsUse() bool
	// Held reports whether the disk cannot serve, and Holding whether that has been so since the last tick.
	Held() bool
	Holding() bool
	// AskInUse finds out whether anything has the disk open.
	AskInUse(answer func(inUse bool))
	// Gone says that nothing has it open, and that its LUN has been unmapped.
	Gone()
	// Vetted says that there is a new finding about some path's data.
	Vetted()
}

// A Member is one disk in the registry: its names, the places where it is known to be, and its samples.
type Member struct {
	registry *Registry
	g        *path.Group
	owner    Owner

	names   []Name // The first is that of its Identity.
	places  []place
	samples sampler
	vetoes  path.Records[veto]
	users   users
}

// Aliases are the names that it has besides that of its Identity.
func (m *Member) Aliases() []Name { return slices.Clone(m.names[1:]) }

// Bind gives the disk a path that has none, and that is known to be its own.
func (m *Member) Bind(p *path.Path) {
	if at := placeOf(p); !slices.Contains(m.places, at) {
		m.places = append(m.places[max(len(m.places)+1-maxPlaces, 0):], at)
	}
	m.g.Bind(p)
}

// Tick does what is due.
func (m *Member) Tick(now time.Duration) {
	m.tickUsers(now)
	m.tickSamples(now)
}

// Close takes the disk out of the registry.
func (m *Member) Close() {
	delete(m.registry.byID, m.g.Info.ID)
	m.dropNames()
}

// AddName makes a name one of the disk's.
func (m *Member) AddName(n Name) {
	if slices.Contains(m.names, n) {
		return
	}
	if len(m.names) == maxNames {
		m.dropNames()
		kept := slices.Delete(m.names, 1, 2)
		m.names = nil
		for _, n := range kept {
			m.AddName(n)
		}
	}
	m.names = append(m.names, n)
	m.g.Changed.Soon()
	if index := m.registry.byName; !slices.Contains(index[n.Key()], m) {
		index[n.Key()] = append(index[n.Key()], m)
	}
}

func (m *Member) dropNames() {
	for _, n := range m.names {
		index, key := m.registry.byName, n.Key()
		index[key] = env.Without(index[key], m)
		if len(index[key]) == 0 {
			delete(index, key)
		}
	}
}

// HasName reports whether p's LUN has a name of the disk. A port on standby may not say its block size.
func (m *Member) HasName(p *path.Path) bool {
	lun, byVendor, block := nameOf(p), vendorNAA(p), p.Info().Capacity.BlockBytes
	return (block == 0 || block == m.g.Info.BlockBytes) &&
		slices.ContainsFunc(m.names, func(n Name) bool { return n.Matches(lun, byVendor) })
}

// NameChange says why p's LUN is not taken for the disk.
func (m *Member) NameChange(p *path.Path) string {
	if others := m.registry.namesakes(p); len(others) > 0 {
		return fmt.Sprintf("it now has the name of another disk; put the old one back, or run 'srpd accept %s' if that one has moved here",
			others[0].g.Info.ID)
	}
	var changes []string
	now := nameOf(p)
	for _, n := range [][3]string{
		{"serial", m.g.Info.Serial, now.Serial}, {"WWID", m.g.Info.WWID, now.WWID},
		{"vendor", m.g.Info.Vendor, p.Info().Inquiry.Vendor}, {"model", m.g.Info.Model, p.Info().Inquiry.Model},
		{"block size", fmt.Sprint(m.g.Info.BlockBytes), fmt.Sprint(cmp.Or(p.Info().Capacity.BlockBytes, m.g.Info.BlockBytes))},
	} {
		if n[1] != n[2] {
			changes = append(changes, fmt.Sprintf("%s %q, was %q", n[0], n[2], n[1]))
		}
	}
	return fmt.Sprintf("it is now another disk (%s); put the old one back, or run 'srpd rescan' to use this one as a new device, "+
		"or 'srpd accept' on the device if it is the same disk", cmp.Or(strings.Join(changes, "; "), "its designators have changed"))
}
