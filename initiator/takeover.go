package initiator

import (
	"fmt"
	"slices"

	"srpd/initiator/internal/buffers"
	"srpd/initiator/internal/scsi"
	"srpd/initiator/internal/writelog"
)

// A Home is where a disk was last seen.
type Home struct {
	Session *Session
	LUN     LUN
}

// Leftovers is what a process that stops during an outage owes to the next.
type Leftovers struct {
	Writes []KeptWrite
	Lost   bool // The next flush must fail.
}

// A KeptWrite was acknowledged, and may not be durable.
type KeptWrite struct {
	Offset, Length int64
	Data           []byte // Nil means zeroes.
}

// Leftovers copies out the unflushed writes. Close the disk in the same turn, so that none can be
// overwritten afterwards, and give them to Adopt at most once.
func (d *Disk) Leftovers() Leftovers {
	left := Leftovers{Lost: d.lost}
	for _, w := range d.kept.Newest() {
		kept := KeptWrite{Offset: w.Offset, Length: w.Length}
		if !w.Zero {
			kept.Data = slices.Clone(w.Buf.Bytes())
		}
		left.Writes = append(left.Writes, kept)
	}
	return left
}

// Adopt takes over a disk of an earlier process. Call it in the turn that made the sessions. The
// disk holds I/O until a path proves its identity; then it fences, replays and flushes.
func (in *Initiator) Adopt(info Info, homes []Home, left Leftovers) (*Disk, error) {
	if in.byID[info.ID] != nil {
		return nil, fmt.Errorf("adopt disk %s: it is already open", info.ID)
	}
	if !scsi.ValidBlockSize(info.BlockBytes) || info.SizeBytes <= 0 || info.SizeBytes%int64(info.BlockBytes) != 0 {
		return nil, fmt.Errorf("adopt disk %s: %d bytes in blocks of %d is no size", info.ID, info.SizeBytes, info.BlockBytes)
	}
	d := in.newDisk(info)
	if len(homes) > 0 {
		d.settings = homes[0].Session.settings // Its homes may all be taken.
	}
	for _, h := range homes {
		if p := h.Session.pathAt(h.LUN); p.disk == nil && d.pathOn(h.Session) == nil {
			p.bind(d)
		}
	}
	d.lost = left.Lost
	for _, w := range left.Writes {
		if !d.restore(w) {
			d.lose()
		}
	}
	if !info.ReadOnly {
		d.needFence()
		d.wantFlush = true
	}
	d.needReplay()
	return d, nil
}

func (d *Disk) restore(w KeptWrite) bool {
	zero, size := w.Data == nil, int64(len(w.Data))
	if zero {
		size = min(w.Length, zeroBytes)
	}
	if d.check(OpRead, w.Offset, int64(d.info.BlockBytes)) != nil || w.Length <= 0 || w.Length > d.info.SizeBytes-w.Offset ||
		w.Length%int64(d.info.BlockBytes) != 0 || !zero && size != w.Length || size > buffers.ChunkBytes {
		return false
	}
	buf, ok := d.memory.Overdraw(size)
	if ok {
		clear(buf.Bytes()[copy(buf.Bytes(), w.Data):])
		d.kept.Append(writelog.Write{Offset: w.Offset, Length: w.Length, Buf: buf, Zero: zero})
		buf.Release()
	}
	return ok
}

// Fence says that another process may have left writes in flight, or unflushed. I/O is held until
// the LUN has been fenced, and a flush follows.
func (d *Disk) Fence() {
	d.needFence()
	d.wantFlush = true
}

// FailNextFlush is for a flush whose failure never reached the one who asked for it.
func (d *Disk) FailNextFlush() { d.lost = true }
