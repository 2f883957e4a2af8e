package initiator

import (
	"fmt"

	"srpd/initiator/internal/durable"
	"srpd/initiator/internal/path"
	"srpd/initiator/internal/scsi"
)

// What one process leaves to the next.
type (
	// A RecordFile is memory that outlives the process, for one disk. It must not be on a disk of the host.
	RecordFile = durable.File
	// A HeapRecord is a RecordFile that outlives only its Initiator. The zero value is empty.
	HeapRecord = durable.Heap
	// Leftovers is what is known of an earlier process's disk, if it has left no record. The zero value
	// suits one that crashed.
	Leftovers = durable.Leftovers
	// A KeptWrite was answered, and may not be stored.
	KeptWrite = durable.KeptWrite
)

// A Location is where a disk was last seen.
type Location struct {
	Session *Session
	LUN     LUN
}

// Leftovers describes the disk for the case that its record is lost. It has no Writes.
func (d *Disk) Leftovers() Leftovers { return d.store.Leftovers() }

// Fence says that another process may have left writes in flight, or unflushed. The LUN is flushed,
// and fenced before this host's next write.
func (d *Disk) Fence() { d.store.Restore(Leftovers{}) }

// Adopt takes over a disk of an earlier process. Call it in the turn that made the sessions. The disk
// holds I/O until one of its locations has its name.
func (in *Initiator) Adopt(info Info, aliases []Name, locations []Location, left Leftovers) (*Disk, error) {
	if in.byID[info.ID] != nil {
		return nil, fmt.Errorf("adopt disk %s: it is already open", info.ID)
	}
	if !scsi.ValidBlockSize(info.BlockBytes) || info.SizeBytes <= 0 || info.SizeBytes%int64(info.BlockBytes) != 0 {
		return nil, fmt.Errorf("adopt disk %s: %d bytes in blocks of %d is no size", info.ID, info.SizeBytes, info.BlockBytes)
	}
	var settings Settings
	if len(locations) > 0 {
		settings = *locations[0].Session.conn.Settings() // They may all be taken.
	}
	d := in.newDisk(info, settings)
	for _, n := range aliases {
		d.member.AddName(n)
	}
	for _, at := range locations {
		p := at.Session.table.At(at.LUN)
		if p.Group() == nil && !d.g.Any(func(o *path.Path) bool { return o.Session == p.Session }) {
			d.member.Bind(p)
		}
	}
	d.store.Resume(left)
	return d, nil
}
