package state

// The file has its own types, so that no change to the initiator's can change the format.

import (
	"srpd/config"
	"srpd/initiator"
)

// A Disk is what a LUN has to match after a restart.
type Disk struct {
	ID          initiator.DiskID `json:"id"`
	Fingerprint string           `json:"fingerprint"`
	BlockBytes  int              `json:"block_bytes"`
	SizeBytes   int64            `json:"size_bytes"`
	ReadOnly    bool             `json:"read_only,omitempty"`
	WWID        string           `json:"wwid"`
	Vendor      string           `json:"vendor"`
	Model       string           `json:"model"`
	Serial      string           `json:"serial"`
	Locations   []Location       `json:"homes"`

	Export  config.Export `json:"export,omitempty"`
	Aliases []Name        `json:"aliases,omitempty"`

	// Witnesses are only read, from version 2. They may be a minute old, which is too old for a veto.
	Witnesses []Witness `json:"witnesses,omitempty"`
}

// A Location is a LUN on a named path.
type Location struct {
	Path string        `json:"path"`
	LUN  initiator.LUN `json:"lun"`
	// Unproven is only read, from version 2. Something has to vouch for such a LUN anew.
	Unproven bool `json:"unproven,omitempty"`
}

// A Name is an initiator.Name.
type Name struct {
	Fingerprint string `json:"fingerprint"`
	WWID        string `json:"wwid"`
	Serial      string `json:"serial"`
}

// A Witness is the checksum of a block.
type Witness struct {
	Offset  int64  `json:"offset"`
	Sum     uint32 `json:"crc32c"`
	Written bool   `json:"written,omitempty"`
}

// A Twin is an initiator.Twin.
type Twin struct {
	Fingerprint string           `json:"fingerprint"`
	Place       string           `json:"place"`
	ID          initiator.DiskID `json:"id"`
}

// NewDisk records a disk.
func NewDisk(i initiator.Info, aliases []initiator.Name, kind config.Export, locations []Location) Disk {
	d := Disk{i.ID, i.Fingerprint, i.BlockBytes, i.SizeBytes, i.ReadOnly, i.WWID, i.Vendor, i.Model, i.Serial, locations, kind, nil, nil}
	for _, n := range aliases {
		d.Aliases = append(d.Aliases, Name{n.Fingerprint, n.WWID, n.Serial})
	}
	return d
}

// Info gives the record back. Until a path says otherwise, the disk may have a cache.
func (d Disk) Info() initiator.Info {
	return initiator.Info{
		Identity: initiator.Identity{
			ID: d.ID, Fingerprint: d.Fingerprint, BlockBytes: d.BlockBytes,
			WWID: d.WWID, Vendor: d.Vendor, Model: d.Model, Serial: d.Serial,
		},
		SizeBytes: d.SizeBytes, ReadOnly: d.ReadOnly, WriteCache: true,
	}
}

// Names gives the aliases back.
func (d Disk) Names() (all []initiator.Name) {
	for _, n := range d.Aliases {
		all = append(all, initiator.Name{Fingerprint: n.Fingerprint, WWID: n.WWID, Serial: n.Serial})
	}
	return all
}
