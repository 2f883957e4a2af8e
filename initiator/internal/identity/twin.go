package identity

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"slices"

	"srpd/initiator/internal/env"
	"srpd/initiator/internal/path"
)

// maxTwins bounds the places at which twins are remembered.
const maxTwins = path.MaxLUNs

// A Twin records that a LUN is a disk of its own, though another has the same name. It keeps their
// IDs from changing places. One with no ID is unconfirmed, and stays so when the other LUN goes.
type Twin struct {
	Fingerprint string
	Place       string // A digest of the target's address and the LUN's number.
	ID          env.DiskID
}

type twinPlace struct{ fingerprint, place string }

func address(p *path.Path) [sha256.Size]byte {
	t := p.Session.Target()
	return sha256.Sum256(fmt.Appendf(nil, "%v %v %v %v", t.TargetID(), t.InitiatorExt, t.Address, t.Address.Port))
}

func twinPlaceOf(p *path.Path) twinPlace {
	digest := address(p)
	return twinPlace{p.Fingerprint(), fmt.Sprintf("%x-lun%v", digest[:6], p.LUN)}
}

// Twins lists what NewRegistry should get in the next run.
func (r *Registry) Twins() (all []Twin) {
	for at, id := range r.twins.at {
		all = append(all, Twin{at.fingerprint, at.place, id})
	}
	slices.SortFunc(all, func(a, b Twin) int {
		return cmp.Or(cmp.Compare(a.Fingerprint, b.Fingerprint), cmp.Compare(a.Place, b.Place))
	})
	return all
}

// twinRecords says which disk is at each place where twins have been told apart.
type twinRecords struct {
	at     map[twinPlace]env.DiskID
	places map[env.DiskID]int
	names  map[string]bool // Fingerprints.
}

func newTwinRecords(all []Twin) twinRecords {
	r := twinRecords{map[twinPlace]env.DiskID{}, map[env.DiskID]int{}, map[string]bool{}}
	for _, t := range all {
		r.record(twinPlace{t.Fingerprint, t.Place}, t.ID)
	}
	return r
}

func (t *twinRecords) record(place twinPlace, id env.DiskID) {
	was, known := t.at[place]
	if known {
		t.places[was]--
	} else if len(t.at) >= maxTwins {
		return
	}
	t.at[place], t.names[place.fingerprint] = id, t.names[place.fingerprint] || id != ""
	t.places[id]++
}

func (r *Registry) recordTwin(p *path.Path) {
	r.twins.record(twinPlaceOf(p), p.Group().Info.ID)
	p.Changed()
}

func (r *Registry) recordUnconfirmed(p *path.Path) {
	if _, known := r.twins.at[twinPlaceOf(p)]; !known {
		r.twins.record(twinPlaceOf(p), "")
		p.Changed()
	}
}

func (r *Registry) forgetUnconfirmed(p *path.Path) {
	if len(r.twins.at) > 0 && r.twins.at[twinPlaceOf(p)] == "" {
		delete(r.twins.at, twinPlaceOf(p))
	}
}

// IsTwin reports whether another disk has been seen with the same name.
func (m *Member) IsTwin() bool { return m.registry.twins.places[m.g.Info.ID] > 0 }

func (r *Registry) hasTwins(fingerprint string) bool { return r.twins.names[fingerprint] }

func (r *Registry) forgetTwins(fingerprint string) {
	r.twins = newTwinRecords(slices.DeleteFunc(r.Twins(), func(t Twin) bool { return t.Fingerprint == fingerprint && t.ID != "" }))
}

// TwinCure says what to do about two disks of one name.
const TwinCure = "give each its own serial on the target (SCST: usn or setup_id; LIO: wwn/vpd_unit_serial)"
