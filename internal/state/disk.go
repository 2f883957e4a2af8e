package state

// The file has its own types, so that no change to the initiator's can change the format.

import (
	"srpd/config"
	"srpd/initiator"
)

// A Disk is what a LUN has to prove after a restart.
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
	Homes       []Home           `json:"homes"`

	Export    config.Export `json:"export,omitempty"`
	Aliases   []Name        `json:"aliases,omitempty"`
	Witnesses []Witness     `json:"witnesses,omitempty"`
}

// A Home is a LUN on a named path.
type Home struct {
	Path     string        `json:"path"`
	LUN      initiator.LUN `json:"lun"`
	Unproven bool          `json:"unproven,omitempty"`
}

// A Name is an initiator.Name.
type Name struct {
	Fingerprint string `json:"fingerprint"`
	WWID        string `json:"wwid"`
	Serial      string `json:"serial"`
}

// A Witness is an initiator.Witness that is never sure, since writes go on after it is saved.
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
func NewDisk(i initiator.Info, e initiator.Evidence, kind config.Export, homes []Home) Disk {
	d := Disk{i.ID, i.Fingerprint, i.BlockBytes, i.SizeBytes, i.ReadOnly, i.WWID, i.Vendor, i.Model, i.Serial, homes, kind, nil, nil}
	for _, n := range e.Aliases {
		d.Aliases = append(d.Aliases, Name(n))
	}
	for _, w := range e.Witnesses {
		d.Witnesses = append(d.Witnesses, Witness{w.Offset, w.Sum, w.Written})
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

// Evidence gives the rest of it back.
func (d Disk) Evidence() (e initiator.Evidence) {
	for _, n := range d.Aliases {
		e.Aliases = append(e.Aliases, initiator.Name(n))
	}
	for _, w := range d.Witnesses {
		e.Witnesses = append(e.Witnesses, initiator.Witness{Offset: w.Offset, Sum: w.Sum, Written: w.Written})
	}
	return e
}
