package initiator

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"fmt"

	"srpd/initiator/internal/scsi"
)

// fingerprint digests every name that a LUN has. The NAA alone would not do: LIO makes it from the
// hex digits of the serial, so "lun-1" and "lun-10" share one.
//
// Fingerprints and IDs are stored, and name devices. They must never change for the same LUN.
func (f *facts) fingerprint() string {
	if !f.designators.Unique && len(f.serial) == 0 {
		return ""
	}
	text := fmt.Appendf(nil, "%x", f.serial)
	for _, name := range f.designators.Unit {
		text = fmt.Appendf(text, " %x", name)
	}
	sum := sha256.Sum256(text)
	return hex.EncodeToString(sum[:])
}

// newIdentity names the disk at p. Its ID leads with the WWID, for people, and ends in a digest.
func (in *Initiator) newIdentity(p *path) Identity {
	f := &p.facts
	id := Identity{
		Fingerprint: p.fingerprint, BlockBytes: f.capacity.BlockBytes,
		WWID: f.designators.WWID, Vendor: f.inquiry.Vendor, Model: f.inquiry.Model, Serial: scsi.Text(f.serial),
	}
	base := fmt.Sprintf("%s-%.12s", cmp.Or(id.WWID, "serial"), id.Fingerprint)
	if id.Fingerprint == "" {
		// All that names it is its address.
		t := p.s.target
		sum := sha256.Sum256(fmt.Appendf(nil, "%v %v %v %v", t.TargetID(), t.InitiatorExt, t.Address, t.Address.Port))
		base = fmt.Sprintf("anonymous-%x-lun%v", sum[:6], p.lun)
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
