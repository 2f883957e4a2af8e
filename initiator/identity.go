package initiator

// Names nominate a path for a disk; proof.go decides by data whether it is one.

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"srpd/initiator/internal/scsi"
)

// maxNames bounds the names of one disk.
const maxNames = 16

// A Name is what a disk has been seen to call itself. The first is in its Identity.
type Name struct{ Fingerprint, WWID, Serial string }

// key groups the names that may belong to one disk.
func (n Name) key() string { return cmp.Or(n.WWID, n.Fingerprint) }

func (p *lunPath) name() Name {
	return Name{p.fingerprint, p.info.Designators.WWID, scsi.Text(p.info.Serial)}
}

type names struct{ all []Name }

func (d *Disk) addName(n Name) {
	if slices.Contains(d.names.all, n) {
		return
	}
	if len(d.names.all) == maxNames {
		d.dropNames()
		kept := slices.Delete(d.names.all, 1, 2)
		d.names.all = nil
		for _, n := range kept {
			d.addName(n)
		}
	}
	d.names.all = append(d.names.all, n)
	if index := d.in.byName; !slices.Contains(index[n.key()], d) {
		index[n.key()] = append(index[n.key()], d)
	}
}

func (d *Disk) dropNames() {
	for _, n := range d.names.all {
		if d.in.byName[n.key()] = without(d.in.byName[n.key()], d); len(d.in.byName[n.key()]) == 0 {
			delete(d.in.byName, n.key())
		}
	}
}

type match uint8

const (
	noMatch match = iota
	// renamed: the WWID is the same, and so is either the serial or the whole list of designators.
	// Some arrays give each controller's serial, and LIO's list holds the product string.
	renamed
	exact
)

func (d *Disk) match(p *lunPath) (m match) {
	if slices.ContainsFunc(d.names.all, func(n Name) bool { return n.Fingerprint == p.fingerprint }) {
		return exact
	}
	now := p.name()
	for _, n := range d.names.all {
		if n.WWID != "" && n.WWID == now.WWID &&
			(n.Serial != "" && n.Serial == now.Serial || p.info.FingerprintWith([]byte(n.Serial)) == n.Fingerprint) {
			return renamed
		}
	}
	return noMatch
}

// recognises reports whether p's LUN still has a name of the disk. A new one has to be proven anew.
func (d *Disk) recognises(p *lunPath) bool {
	m := d.match(p)
	if m == renamed {
		if owner := p.exactOwner(); owner != nil && !slices.Contains(p.proof.notDisks, owner) {
			return false
		}
		p.renamed()
	}
	return m != noMatch
}

func (p *lunPath) exactOwner() *Disk {
	for _, d := range p.s.in.byName[p.name().key()] {
		if d.match(p) == exact {
			return d
		}
	}
	return nil
}

// nameChange says why p's LUN is not taken for the disk.
func (d *Disk) nameChange(p *lunPath) string {
	var changes []string
	now := p.name()
	for _, n := range [][3]string{
		{"serial", d.info.Serial, now.Serial}, {"WWID", d.info.WWID, now.WWID},
		{"vendor", d.info.Vendor, p.info.Inquiry.Vendor}, {"model", d.info.Model, p.info.Inquiry.Model},
	} {
		if n[1] != n[2] {
			changes = append(changes, fmt.Sprintf("%s %q, was %q", n[0], n[2], n[1]))
		}
	}
	return fmt.Sprintf("it is now another disk (%s); put the old one back, or run 'srpd rescan' to use this one as a new device, "+
		"or 'srpd accept' on the device if it is the same disk", cmp.Or(strings.Join(changes, "; "), "its designators have changed"))
}

// disagreement says why a LUN with the right name is still not this disk, or "" if it is.
func (d *Disk) disagreement(c scsi.Capacity) string {
	switch {
	case c.BlockBytes != d.info.BlockBytes:
		return fmt.Sprintf("the LUN has blocks of %d bytes, but the disk has blocks of %d", c.BlockBytes, d.info.BlockBytes)
	case c.Bytes < d.info.SizeBytes:
		return fmt.Sprintf("the LUN has %d bytes, but the disk has %d", c.Bytes, d.info.SizeBytes)
	}
	return ""
}

// ErrNothingToAccept is Accept of a disk that has refused no path.
var ErrNothingToAccept = errors.New("it has no refused path")

// Accept takes the operator's word that the LUNs which the disk has refused, for their names or their
// data, are the disk. Each is still compared with a proven path, if there is one. Accept also forgets
// that the disk was told apart from twins, so that the next login compares them anew.
func (d *Disk) Accept() error {
	err := ErrNothingToAccept
	if d.in.isTwin(d) {
		err = nil
		d.in.forgetTwins(d.info.Fingerprint)
	}
	accepted := false
	for _, p := range d.paths {
		if p.status().State != PathRefused && !p.lacksKey() {
			continue
		}
		if objection := d.objectionToAccepting(p); objection != "" {
			err = fmt.Errorf("LUN %v cannot be accepted: %s", p.lun, objection)
			continue
		}
		d.in.logf(LevelWarn, p.s, d, "taking LUN %v for the same disk, as the operator says", p.lun)
		d.addName(p.name())
		p.gainSight()
		if p.setProof(nominated); !slices.ContainsFunc(d.paths, func(o *lunPath) bool { return o.proof.state == proven && o.aboutToServe() }) {
			d.standIn(p)
		}
		p.setState(PathChecking, "")
		p.inspectForScan()
		accepted = true
	}
	if accepted {
		return nil
	}
	return err
}

func (d *Disk) objectionToAccepting(p *lunPath) string {
	switch owner := p.exactOwner(); {
	case p.standing == unknown:
		return p.reason
	case p.standing == candidate && p.fingerprint == "":
		return "it has no serial or WWID"
	case p.standing == candidate && owner != nil:
		return fmt.Sprintf("it is the disk %s", owner.info.ID)
	case p.info.Capacity.Bytes == 0:
		return ""
	}
	return d.disagreement(p.info.Capacity)
}

// newIdentity names the disk at p. Its ID leads with the WWID, for people, and ends in a digest.
func (in *Initiator) newIdentity(p *lunPath) Identity {
	f := &p.info
	id := Identity{
		Fingerprint: p.fingerprint, BlockBytes: f.Capacity.BlockBytes,
		WWID: f.Designators.WWID, Vendor: f.Inquiry.Vendor, Model: f.Inquiry.Model, Serial: scsi.Text(f.Serial),
	}
	base := fmt.Sprintf("%s-%.12s", cmp.Or(id.WWID, "serial"), id.Fingerprint)
	switch at := p.place(); {
	case id.Fingerprint == "":
		base = "anonymous-" + at.place // All that names it is its address.
	case in.twins.at[at] != "":
		base = string(in.twins.at[at])
	case in.hasTwins(id.Fingerprint):
		base += "-" + at.place
	}
	id.ID = DiskID(base)
	if in.byID[id.ID] != nil {
		id.ID = DiskID(fmt.Sprintf("%s-lun%v", base, p.lun))
	}
	for n := 2; in.byID[id.ID] != nil; n++ {
		id.ID = DiskID(fmt.Sprintf("%s-lun%v-%d", base, p.lun, n))
	}
	return id
}
