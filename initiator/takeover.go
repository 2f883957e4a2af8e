package initiator

import (
	"fmt"
	"slices"
	"time"

	"srpd/initiator/internal/buffers"
	"srpd/initiator/internal/scsi"
	"srpd/initiator/internal/witness"
	"srpd/initiator/internal/writelog"
)

// A Home is where a disk was last seen.
type Home struct {
	Session *Session
	LUN     LUN
	// Unproven says that data has yet to show that this LUN is the disk.
	Unproven bool
}

// Leftovers is what a process that stops leaves to the next. The zero value suits one that crashed.
type Leftovers struct {
	Writes []KeptWrite
	Lost   bool // Flushes must fail.
	// Fenced says that no write of unknown outcome is left, and Tracked that no unflushed write is
	// left but those in Writes.
	Fenced, Tracked bool
	// Answered says that no flush of Writes has gone unanswered, and so perhaps failed unheard.
	Answered bool
}

// A KeptWrite was acknowledged, and may not be durable.
type KeptWrite struct {
	Offset, Length int64
	Data           []byte        // Nil means zeroes.
	Age            time.Duration // Since it was acknowledged.
}

// Leftovers copies out the unflushed writes. Close the disk in the same turn, so that none can be
// overwritten afterwards, and give them to Adopt at most once.
func (d *Disk) Leftovers() Leftovers {
	left := Leftovers{Fenced: !d.unfenced(), Tracked: !d.cache.untracked && !d.flush.coversUntracked}
	unflushed := d.flush.wanted
	for _, w := range append(d.cache.kept.Newest(), d.cache.missing.Writes()...) {
		if w.Awaited() && !d.policy.Cache.keeps() {
			unflushed = true
			continue // Nothing has been promised for those blocks.
		}
		kept := KeptWrite{Offset: w.Offset, Length: w.Length, Age: d.in.now() - w.At}
		if !w.Zero {
			kept.Data = slices.Clone(w.Buf.Bytes())
		}
		left.Writes = append(left.Writes, kept)
	}
	left.Answered = d.cache.rewrite == rewriteNone && d.flush.state == flushIdle && (!unflushed || len(left.Writes) > 0) &&
		!slices.ContainsFunc(d.queues.writing, func(w extent) bool { return w.command.flushes() })
	// The next process would take what reads back right for stored.
	left.Lost = d.loss.stands() || len(left.Writes) > 0 && (d.cache.rewrite == rewriteFailed || d.cache.unstored)
	return left
}

// Adopt takes over a disk of an earlier process. Call it in the turn that made the sessions. The
// disk holds I/O until a path proves its identity; then it fences and makes good, as far as left
// shows a need to.
func (in *Initiator) Adopt(info Info, homes []Home, left Leftovers) (*Disk, error) {
	if in.byID[info.ID] != nil {
		return nil, fmt.Errorf("adopt disk %s: it is already open", info.ID)
	}
	if !scsi.ValidBlockSize(info.BlockBytes) || info.SizeBytes <= 0 || info.SizeBytes%int64(info.BlockBytes) != 0 {
		return nil, fmt.Errorf("adopt disk %s: %d bytes in blocks of %d is no size", info.ID, info.SizeBytes, info.BlockBytes)
	}
	d := in.newDisk(info)
	if len(homes) > 0 {
		d.policy = homes[0].Session.settings.policy() // Its homes may all be taken.
	}
	d.proof.outOfDate = !left.Tracked && !left.Fenced
	for _, h := range homes {
		d.proof.homes = append(d.proof.homes, h.Session)
		state := proven
		if h.Unproven {
			state = nominated
		}
		if p := h.Session.pathAt(h.LUN); p.disk == nil && d.pathOn(h.Session) == nil {
			p.bind(d, state)
		}
	}
	if left.Lost {
		d.RecordLoss("an earlier daemon knew of a loss")
	}
	for _, w := range left.Writes {
		if !d.restore(w) {
			d.lose("an earlier daemon left a write that does not fit the disk")
		}
	}
	if d.suspectCache(); !left.Answered {
		d.flushUnanswered()
	}
	switch {
	case left.Fenced:
	case info.ReadOnly:
		d.needFenceIfWritable()
	default:
		d.needFence()
	}
	switch {
	case info.ReadOnly:
	case !left.Tracked:
		d.flushUntracked()
	case !left.Fenced, !left.Answered:
		d.wantFlush() // For writes that were never acknowledged, which must not be taken for witnesses.
	}
	return d, nil
}

func (d *Disk) flushUntracked() {
	if d.policy.Cache != CacheFUA {
		d.uncoverUntracked()
	}
	d.wantFlush()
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
		d.restoreKept(writelog.Write{Offset: w.Offset, Length: w.Length, Buf: buf, Zero: zero, At: d.in.now() - min(w.Age, Forever/2)})
		buf.Release()
	}
	return ok
}

// Fence says that another process may have left writes in flight, or unflushed. I/O is held until
// the LUN has been fenced, and a flush follows.
func (d *Disk) Fence() {
	d.needFence()
	d.flushUntracked()
}

// Evidence is what a disk knows of itself beyond its Identity.
type Evidence struct {
	// Aliases are the other names under which it has been proven.
	Aliases   []Name
	Witnesses []Witness
}

// A Witness is the CRC-32C of the 512 bytes at an offset.
type Witness struct {
	Offset int64
	Sum    uint32
	// Sure says that they were durable, and that this host has not written there since.
	Sure bool
	// Written says that this host put them there, which counts for more than having read them.
	Written bool
}

// Evidence returns what RestoreEvidence should be given in the next run.
func (d *Disk) Evidence() Evidence {
	e := Evidence{Aliases: slices.Clone(d.names.all[1:])}
	for _, b := range d.proof.witnesses.Blocks() {
		e.Witnesses = append(e.Witnesses, Witness{b.Offset, b.Sum, b.Sure, !b.Found})
	}
	return e
}

// RestoreEvidence follows Adopt, in the same turn.
func (d *Disk) RestoreEvidence(e Evidence) {
	for _, n := range e.Aliases {
		d.addName(n)
	}
	for _, w := range e.Witnesses {
		if w.Offset >= 0 && w.Offset < d.info.SizeBytes && w.Offset%int64(d.info.BlockBytes) == 0 {
			d.proof.witnesses.Restore(witness.Block{Offset: w.Offset, Sum: w.Sum, Sure: w.Sure, Found: !w.Written})
		}
	}
}
