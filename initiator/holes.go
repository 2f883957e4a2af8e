package initiator

// A thin LUN can say which of its blocks are unmapped. A client skips those, so a wrong hole is lost
// data, and wrong data is only a slower copy. Whatever is in doubt is therefore called data.

import (
	"time"

	"srpd/initiator/internal/channel"
	"srpd/initiator/internal/deque"
	"srpd/initiator/internal/scsi"
)

// holesWithin is how long a question may wait, before all of its range is called data.
const holesWithin = 2 * time.Second

// An Extent is a run of blocks that are alike.
type Extent struct {
	Length int64
	// Hole says that the blocks are unmapped, and Zero that they read as zeroes.
	Hole, Zero bool
}

type holeQuestion struct {
	offset, length int64
	deadline       time.Duration
	done           func([]Extent)
	sent           bool
}

// holes asks one question at a time, since they share the channel's scratch memory with recovery.
type holes struct {
	questions deque.Deque[*holeQuestion]
	// The target has one on this login of this session, perhaps one that has been given up.
	askedOn    *Session
	askedLogin uint64
}

func (h *holes) awaited() bool {
	return h.askedOn != nil && h.askedOn.Up() && h.askedOn.logins == h.askedLogin
}

// Extents describes a range of whole blocks, from its start. It may stop short of the end. done is
// never called from inside it, nor at all after an error.
func (d *Disk) Extents(offset, length int64, done func([]Extent)) error {
	if !d.holdsBlocks(offset, length) {
		return ErrInvalid
	}
	d.holes.questions.PushBack(&holeQuestion{offset: offset, length: length, deadline: d.in.now() + holesWithin, done: done})
	d.work.Soon()
	return nil
}

// quiet reports whether the LUN has all that this host has written, and no more is on its way.
func (d *Disk) quiet() bool {
	return !d.closed && d.recovery.phase == serving && !d.recoveryPending() && d.allStored() &&
		len(d.queues.writing) == 0 && !d.queues.hasWrites()
}

func (p *lunPath) reportsHoles() bool {
	return p.usable() && p.info.Capacity.Thin && !p.quirks.noBlockStatus
}

func (d *Disk) askAboutHoles() {
	for d.holes.questions.Len() > 0 {
		q := d.holes.questions.Front()
		var best *lunPath
		for _, p := range d.paths {
			if p.reportsHoles() && (best == nil || p.rank() < best.rank()) {
				best = p
			}
		}
		if best != nil && d.quiet() && d.in.now() < q.deadline && q.sent == d.holes.awaited() {
			if !q.sent && best.freshen() {
				d.sendHoleQuestion(q, best)
			}
			return
		}
		d.answerHoleQuestion(nil)
	}
}

func (d *Disk) sendHoleQuestion(q *holeQuestion, p *lunPath) {
	block, writes := int64(d.info.BlockBytes), d.queues.writesSent
	q.sent, d.holes.askedOn, d.holes.askedLogin = true, p.s, p.s.logins
	p.query(scsi.GetLBAStatus(scsi.LBA(q.offset/block), channel.QueryBytes), channel.QueryBytes, func(data []byte, r scsi.Result) {
		if d.holes.askedOn = nil; r.Action() == scsi.Unsupported {
			p.quirks.noBlockStatus = true
		}
		if d.holes.questions.Len() == 0 || d.holes.questions.Front() != q {
			return
		}
		var extents []Extent
		if r.Action() == scsi.Done && p.disk == d && p.reportsHoles() && d.quiet() && writes == d.queues.writesSent {
			for _, run := range scsi.ParseLBAStatus(data, scsi.LBA(q.offset/block), uint64(q.length/block)) {
				extents = append(extents, Extent{int64(run.Blocks) * block, run.Unmapped, run.Unmapped && p.info.Capacity.UnmappedIsZero})
			}
		}
		d.answerHoleQuestion(extents)
		d.work.Soon()
	})
}

func (d *Disk) answerHoleQuestion(extents []Extent) {
	q := d.holes.questions.Pop()
	if len(extents) == 0 {
		extents = []Extent{{Length: q.length}}
	}
	q.done(extents)
}
