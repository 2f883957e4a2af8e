// Package holes asks a thin LUN which of its blocks are unmapped. A client skips those, so a wrong hole is
// lost data, and wrong data is only a slower copy. Whatever is in doubt is therefore called data.
package holes

import (
	"time"

	"srpd/initiator/internal/channel"
	"srpd/initiator/internal/deque"
	"srpd/initiator/internal/path"
	"srpd/initiator/internal/scsi"
	"srpd/initiator/internal/session"
)

// answerWithin is how long a question may wait, before all of its range is called data.
const answerWithin = 2 * time.Second

// An Extent is a run of blocks that are alike.
type Extent struct {
	Length int64
	// Hole says that the blocks are unmapped, and Zero that they read as zeroes.
	Hole, Zero bool
}

type question struct {
	offset, length int64
	deadline       time.Duration
	done           func([]Extent)
	sent           bool
}

// A Disk says what this host has written.
type Disk interface {
	// Quiet reports whether the LUN has all of it, and no more is on its way.
	Quiet() bool
	WritesSent() uint64
}

// A Finder asks one question at a time, since they share the channel's scratch memory with recovery.
type Finder struct {
	g         *path.Group
	disk      Disk
	questions deque.Deque[*question]
	// askedOn is the connection that has one, perhaps one that has been given up.
	askedOn session.Login
}

// New returns one with no questions.
func New(g *path.Group, disk Disk) *Finder { return &Finder{g: g, disk: disk} }

// Ask queues a question about whole blocks.
func (f *Finder) Ask(offset, length int64, done func([]Extent)) {
	f.questions.PushBack(&question{offset: offset, length: length, deadline: f.g.Now() + answerWithin, done: done})
	f.g.Wake()
}

// Waiting reports whether some are unanswered.
func (f *Finder) Waiting() bool { return f.questions.Len() > 0 }

func reportsHoles(p *path.Path) bool {
	return p.Usable() && p.Info().Capacity.Thin && !p.Quirks.NoBlockStatus
}

// Step sends the next question, or answers those that cannot be sent.
func (f *Finder) Step() {
	for f.Waiting() {
		q, p := f.questions.Front(), f.g.Best(reportsHoles)
		if p != nil && f.disk.Quiet() && f.g.Now() < q.deadline && q.sent == f.askedOn.Up() {
			if !q.sent && p.Freshen() {
				f.send(q, p)
			}
			return
		}
		f.answer(nil)
	}
}

func (f *Finder) send(q *question, p *path.Path) {
	block, writes := int64(f.g.Info.BlockBytes), f.disk.WritesSent()
	q.sent, f.askedOn = true, p.Session.Login()
	p.Query(scsi.GetLBAStatus(scsi.LBA(q.offset/block), channel.QueryBytes), channel.QueryBytes, func(data []byte, r scsi.Result) {
		f.askedOn = session.Login{}
		if r.Action() == scsi.Unsupported {
			p.Quirks.NoBlockStatus = true
		}
		if !f.Waiting() || f.questions.Front() != q {
			return
		}
		var extents []Extent
		if r.Action() == scsi.Done && p.Group() == f.g && reportsHoles(p) && f.disk.Quiet() && writes == f.disk.WritesSent() {
			for _, run := range scsi.ParseLBAStatus(data, scsi.LBA(q.offset/block), uint64(q.length/block)) {
				extents = append(extents, Extent{int64(run.Blocks) * block, run.Unmapped, run.Unmapped && p.Info().Capacity.UnmappedIsZero})
			}
		}
		f.answer(extents)
		f.g.Wake()
	})
}

func (f *Finder) answer(extents []Extent) {
	q := f.questions.Pop()
	if len(extents) == 0 {
		extents = []Extent{{Length: q.length}}
	}
	q.done(extents)
}
