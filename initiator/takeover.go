package initiator

// What one process leaves to the next. Most is in the disk's record, which is up to date at any
// moment, so a stop and a kill are the same. Leftovers stand in for a record that is gone.

import (
	"fmt"
	"time"

	"srpd/initiator/internal/durable"
	"srpd/initiator/internal/scsi"
)

// A RecordFile is memory that outlives the process, for one disk. It must not be on a disk of the host.
type RecordFile = durable.File

// A HeapRecord is a RecordFile that outlives only its Initiator. The zero value is empty.
type HeapRecord = durable.Heap

// A Home is where a disk was last seen.
type Home struct {
	Session *Session
	LUN     LUN
}

// Leftovers is what is known of an earlier process's disk, if it has left no record. The zero value
// suits one that crashed.
type Leftovers struct {
	// Fenced says that no write of unknown outcome is left, and Tracked that the target's cache holds no
	// answered write but those that were kept.
	Fenced, Tracked bool
	// Kept says that there may have been such. They are lost unless they are in Writes.
	Kept   bool
	Writes []KeptWrite
}

// A KeptWrite was answered, and may not be stored.
type KeptWrite struct {
	Offset, Length int64
	Data           []byte        // Nil means zeroes.
	Age            time.Duration // Since it was answered.
}

// Leftovers describes the disk for the case that its record is lost. It has no Writes.
func (d *Disk) Leftovers() Leftovers {
	return Leftovers{Fenced: !d.unfenced(), Tracked: !d.record.Untracked(), Kept: d.record.Log.Bytes() > 0}
}

// openRecord reports whether an earlier process has left one.
func (d *Disk) openRecord() (found bool) {
	var file RecordFile = &HeapRecord{}
	if open := d.in.opts.Record; open != nil {
		file = open(d.info.ID)
	}
	d.record, found = durable.Open(file, d.in.opts.DiskBytes*2/3)
	d.record.Log.MayGrow = d.in.mayKeepMore
	d.samples.Open(d.record.Samples(), d.info.SizeBytes, d.info.BlockBytes)
	d.countLogMemory()
	return found
}

func (d *Disk) closeRecord(remove bool) {
	d.cancelReplay()
	d.samples.Close()
	d.record.Close(remove)
	d.flush.covers.entries, d.kept.suspect = 0, false
	d.countLogMemory()
}

// resume acts on the record, once the disk has its paths.
func (d *Disk) resume(found bool) {
	if found {
		d.loss.since = d.in.now()
		d.oweFence(d.record.Fence(), d.paths...)
		if d.record.Untracked() {
			d.noteUntracked()
			d.wantFlush()
		}
		d.suspectCache()
	}
	d.recordFence()
	d.record.Seal()
}

// Adopt takes over a disk of an earlier process. Call it in the turn that made the sessions. The disk
// holds I/O until one of its homes has its name.
func (in *Initiator) Adopt(info Info, aliases []Name, homes []Home, left Leftovers) (*Disk, error) {
	if in.byID[info.ID] != nil {
		return nil, fmt.Errorf("adopt disk %s: it is already open", info.ID)
	}
	if !scsi.ValidBlockSize(info.BlockBytes) || info.SizeBytes <= 0 || info.SizeBytes%int64(info.BlockBytes) != 0 {
		return nil, fmt.Errorf("adopt disk %s: %d bytes in blocks of %d is no size", info.ID, info.SizeBytes, info.BlockBytes)
	}
	d, found := in.newDisk(info)
	for _, n := range aliases {
		d.addName(n)
	}
	if len(homes) > 0 {
		d.policy = homes[0].Session.settings.policy() // Its homes may all be taken.
	}
	for _, h := range homes {
		if p := h.Session.pathAt(h.LUN); p.disk == nil && d.pathOn(h.Session) == nil {
			p.bind(d)
		}
	}
	if !found {
		d.restore(left)
	}
	d.resume(found)
	return d, nil
}

func (d *Disk) restore(left Leftovers) {
	if !left.Fenced {
		d.oweFence(durable.FenceBeforeWrite, d.paths...)
	}
	if !left.Tracked && !d.info.ReadOnly {
		d.noteUntracked()
		d.wantFlush()
	}
	if left.Kept && len(left.Writes) == 0 {
		d.lose("writes that the last daemon kept have gone with its files under /run")
	}
	for _, w := range left.Writes {
		if !d.restoreWrite(w) {
			d.lose("a write that the last daemon saved does not fit the disk, or there is no room for it under /run")
		}
	}
	d.countLogMemory()
	d.kept.saved = d.record.Log.Len() > 0
	d.suspectCache()
}

func (d *Disk) restoreWrite(w KeptWrite) bool {
	kept := durable.Write{Offset: w.Offset, Length: w.Length, Data: w.Data, At: d.in.uptime() - min(w.Age, Forever/2)}
	if w.Data == nil {
		kept.Kind = durable.Zeroes
	}
	return d.holdsBlocks(w.Offset, w.Length) && (w.Data == nil || int64(len(w.Data)) == w.Length) && d.record.Log.Restore(kept)
}
