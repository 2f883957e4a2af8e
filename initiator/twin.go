package initiator

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"slices"
)

// maxTwins bounds the places at which twins are remembered.
const maxTwins = MaxLUNs

// A Twin records that a LUN is a disk of its own, though another has the same name. It keeps their
// IDs from changing places. One with no ID is unconfirmed, and stays so when the other LUN goes.
type Twin struct {
	Fingerprint string
	Place       string // A digest of the target's address and the LUN's number.
	ID          DiskID
}

type twinPlace struct{ fingerprint, place string }

func (p *lunPath) address() [sha256.Size]byte {
	t := p.s.target
	return sha256.Sum256(fmt.Appendf(nil, "%v %v %v %v", t.TargetID(), t.InitiatorExt, t.Address, t.Address.Port))
}

func (p *lunPath) twinPlace() twinPlace {
	address := p.address()
	return twinPlace{p.fingerprint, fmt.Sprintf("%x-lun%v", address[:6], p.lun)}
}

// Twins lists what Options.Twins should be in the next run.
func (in *Initiator) Twins() (all []Twin) {
	for at, id := range in.twins.at {
		all = append(all, Twin{at.fingerprint, at.place, id})
	}
	slices.SortFunc(all, func(a, b Twin) int {
		return cmp.Or(cmp.Compare(a.Fingerprint, b.Fingerprint), cmp.Compare(a.Place, b.Place))
	})
	return all
}

// twinRecords says which disk is at each place where twins have been told apart.
type twinRecords struct {
	at     map[twinPlace]DiskID
	places map[DiskID]int
	names  map[string]bool // Fingerprints.
}

func newTwinRecords(all []Twin) twinRecords {
	r := twinRecords{map[twinPlace]DiskID{}, map[DiskID]int{}, map[string]bool{}}
	for _, t := range all {
		r.record(twinPlace{t.Fingerprint, t.Place}, t.ID)
	}
	return r
}

func (r *twinRecords) record(place twinPlace, id DiskID) {
	was, known := r.at[place]
	if known {
		r.places[was]--
	} else if len(r.at) >= maxTwins {
		return
	}
	r.at[place], r.names[place.fingerprint] = id, r.names[place.fingerprint] || id != ""
	r.places[id]++
}

func (in *Initiator) recordTwin(p *lunPath) {
	in.twins.record(p.twinPlace(), p.disk.info.ID)
	in.changed.Soon()
}

func (in *Initiator) recordUnconfirmed(p *lunPath) {
	if _, known := in.twins.at[p.twinPlace()]; !known {
		in.twins.record(p.twinPlace(), "")
		in.changed.Soon()
	}
}

func (in *Initiator) forgetUnconfirmed(p *lunPath) {
	if len(in.twins.at) > 0 && in.twins.at[p.twinPlace()] == "" {
		delete(in.twins.at, p.twinPlace())
	}
}

func (in *Initiator) isTwin(d *Disk) bool { return in.twins.places[d.info.ID] > 0 }

func (in *Initiator) hasTwins(fingerprint string) bool { return in.twins.names[fingerprint] }

func (in *Initiator) forgetTwins(fingerprint string) {
	in.twins = newTwinRecords(slices.DeleteFunc(in.Twins(), func(t Twin) bool { return t.Fingerprint == fingerprint && t.ID != "" }))
	in.changed.Soon()
}

// TwinCure says what to do about two disks of one name.
const TwinCure = "give each its own serial on the target (SCST: usn or setup_id; LIO: wwn/vpd_unit_serial)"
