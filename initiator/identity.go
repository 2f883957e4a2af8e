package initiator

import (
	"cmp"
	"crypto/sha256"
	"fmt"

	"srpd/initiator/internal/scsi"
)

// newIdentity names the disk at p. Its ID leads with the WWID, for people, and ends in a digest.
func (in *Initiator) newIdentity(p *lunPath) Identity {
	f := &p.info
	id := Identity{
		Fingerprint: p.fingerprint, BlockBytes: f.Capacity.BlockBytes,
		WWID: f.Designators.WWID, Vendor: f.Inquiry.Vendor, Model: f.Inquiry.Model, Serial: scsi.Text(f.Serial),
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
