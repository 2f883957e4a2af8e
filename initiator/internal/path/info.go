package path

import (
	"srpd/initiator/internal/env"
	"srpd/initiator/internal/inspect"
)

// Info describes a disk.
type Info struct {
	Identity
	SizeBytes  int64
	ReadOnly   bool
	WriteCache bool
	Rotational bool
	CanTrim    bool
	Geometry   Geometry
}

// Identity is what makes a disk the same disk. Its texts come from the target, with anything
// unprintable replaced.
type Identity struct {
	ID env.DiskID
	// Fingerprint digests the LUN's designators and serial. It is empty if the LUN has neither.
	Fingerprint string
	BlockBytes  int

	WWID, Vendor, Model, Serial string
}

// Geometry is what a LUN says about the I/O that suits it. Zero means that it does not say.
type Geometry struct {
	PhysicalBlockBytes int64
	// AlignmentBytes is where the first whole physical block begins.
	AlignmentBytes int64
	// On RAID, these are a chunk and a stripe.
	MinimumIOBytes, OptimalIOBytes int64
	TrimGranuleBytes               int64
	// TrimAlignmentBytes is where the first whole granule begins.
	TrimAlignmentBytes int64
}

// geometryOf leaves out an optimal size that makes no sense, as Linux does.
func geometryOf(f *inspect.Info) Geometry {
	block := int64(f.Capacity.BlockBytes)
	g := Geometry{PhysicalBlockBytes: block << f.Capacity.PhysicalShift, TrimGranuleBytes: int64(f.Limits.UnmapGranule) * block}
	g.TrimAlignmentBytes = int64(f.Limits.UnmapAlignment) * block
	g.AlignmentBytes = int64(f.Capacity.FirstAligned) * block % g.PhysicalBlockBytes
	g.MinimumIOBytes = max(int64(f.Limits.TransferGranule)*block, g.PhysicalBlockBytes)
	optimal := int64(f.Limits.OptimalTransfer) * block
	if optimal >= 4096 && optimal%g.MinimumIOBytes == 0 && (f.Limits.Transfer == 0 || f.Limits.OptimalTransfer <= f.Limits.Transfer) {
		g.OptimalIOBytes = optimal
	}
	return g
}
