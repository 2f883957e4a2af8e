package initiator

// A disk's names, and the places where it is known to be. internal/identity has the rules.

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"srpd/initiator/internal/identity"
	"srpd/initiator/internal/scsi"
	"srpd/transport"
)

// maxNames bounds the names of one disk, and maxPlaces its places.
const maxNames, maxPlaces = 16, 64

// A Name is what a disk has been seen to call itself. The first is in its Identity.
type Name = identity.Name

func (p *lunPath) name() Name {
	return Name{Fingerprint: p.fingerprint, WWID: p.info.Designators.WWID, Serial: scsi.Text(p.info.Serial)}
}

func (p *lunPath) vendorNAA() bool {
	return identity.VendorNAA(p.info.Designators.WWID, p.info.Inquiry.Vendor)
}

// A place is a LUN of an I/O controller, by whichever of its ports.
type place struct {
	controller transport.GUID
	lun        LUN
}

func (p *lunPath) place() place { return place{p.s.target.IOCGUID, p.lun} }

type names struct {
	all    []Name
	places []place
}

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
	if index := d.in.byName; !slices.Contains(index[n.Key()], d) {
		index[n.Key()] = append(index[n.Key()], d)
	}
}

func (d *Disk) dropNames() {
	for _, n := range d.names.all {
		if d.in.byName[n.Key()] = without(d.in.byName[n.Key()], d); len(d.in.byName[n.Key()]) == 0 {
			delete(d.in.byName, n.Key())
		}
	}
}

func (d *Disk) addPlace(at place) {
	if n := &d.names; !slices.Contains(n.places, at) {
		n.places = append(n.places[max(len(n.places)+1-maxPlaces, 0):], at)
	}
}

// hasName reports whether p's LUN has a name of the disk. A port on standby may not say its block size.
func (d *Disk) hasName(p *lunPath) bool {
	lun, vendorNAA, block := p.name(), p.vendorNAA(), p.info.Capacity.BlockBytes
	return (block == 0 || block == d.info.BlockBytes) &&
		slices.ContainsFunc(d.names.all, func(n Name) bool { return n.Matches(lun, vendorNAA) })
}

// namesakes lists the disks that have the name of p's LUN, but for its own. LUNs with no name have none.
func (p *lunPath) namesakes() []*Disk {
	if p.fingerprint == "" {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(p.s.in.byName[p.name().Key()]), func(d *Disk) bool { return d == p.disk || !d.hasName(p) })
}

// nameChange says why p's LUN is not taken for the disk.
func (d *Disk) nameChange(p *lunPath) string {
	if others := p.namesakes(); len(others) > 0 {
		return fmt.Sprintf("it now has the name of another disk; put the old one back, or run 'srpd accept %s' if that one has moved here",
			others[0].info.ID)
	}
	var changes []string
	now := p.name()
	for _, n := range [][3]string{
		{"serial", d.info.Serial, now.Serial}, {"WWID", d.info.WWID, now.WWID},
		{"vendor", d.info.Vendor, p.info.Inquiry.Vendor}, {"model", d.info.Model, p.info.Inquiry.Model},
		{"block size", fmt.Sprint(d.info.BlockBytes), fmt.Sprint(cmp.Or(p.info.Capacity.BlockBytes, d.info.BlockBytes))},
	} {
		if n[1] != n[2] {
			changes = append(changes, fmt.Sprintf("%s %q, was %q", n[0], n[2], n[1]))
		}
	}
	return fmt.Sprintf("it is now another disk (%s); put the old one back, or run 'srpd rescan' to use this one as a new device, "+
		"or 'srpd accept' on the device if it is the same disk", cmp.Or(strings.Join(changes, "; "), "its designators have changed"))
}

// disagreement says why a LUN cannot be this disk whatever its name, or "" if it can.
func (d *Disk) disagreement(c scsi.Capacity) string {
	switch {
	case c.BlockBytes != d.info.BlockBytes:
		return fmt.Sprintf("the LUN has blocks of %d bytes, but the disk has blocks of %d", c.BlockBytes, d.info.BlockBytes)
	case c.Bytes < d.info.SizeBytes:
		return fmt.Sprintf("the LUN has %d bytes, but the disk has %d", c.Bytes, d.info.SizeBytes)
	}
	return ""
}

// baseID leads with the WWID, for people, and ends in a digest.
func (p *lunPath) baseID() string {
	return fmt.Sprintf("%s-%.12s", cmp.Or(p.info.Designators.WWID, "serial"), p.fingerprint)
}

// newIdentity names the disk at p.
func (in *Initiator) newIdentity(p *lunPath) Identity {
	f := &p.info
	id := Identity{
		Fingerprint: p.fingerprint, BlockBytes: f.Capacity.BlockBytes,
		WWID: f.Designators.WWID, Vendor: f.Inquiry.Vendor, Model: f.Inquiry.Model, Serial: scsi.Text(f.Serial),
	}
	base := p.baseID()
	switch at := p.twinPlace(); {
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
