package initiator

// Under UnflushedReplay a write is answered early, and a copy is kept until a flush covers it. No
// other host writes such a disk, so the copies are written again whenever the cache may have been lost.
//
// The cache is intact for as long as some path has been up throughout, with no power-on attention. A
// dead connection looks alive for a while, so a path that logs in anew carries nothing until an older
// one has answered a flush, or a replay is due.

import (
	"fmt"
	"slices"
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/durable"
)

const (
	// flushAfter is how old a kept write gets before the disk flushes by itself.
	flushAfter = time.Second
	// keepLogFor is how long an empty log keeps its memory.
	keepLogFor = 30 * time.Second
)

type kept struct {
	// suspect says that the writes must be replayed before anything else is sent.
	suspect bool
	// saved says that they are those which a released daemon saved. They get one replay under any rule.
	saved  bool
	usedAt time.Duration
	// memory is the log's, as last added to the initiator's total.
	memory int64
}

// A link is how a path stands to the cache that holds the kept writes.
type link struct {
	intact bool
	// upAt is the last tag that was sent before the path came up.
	upAt descriptors.Tag
}

// keep copies a round that has ended well, and reports whether its request may now be answered.
func (d *Disk) keep(c *command, moved int64, stored bool) bool {
	log := &d.record.Log
	w := durable.Write{Offset: c.offset + c.done, Length: moved, At: d.in.uptime()}
	switch {
	case stored || c.op == OpTrim:
		if w.Kind = durable.Superseded; log.Len() == 0 {
			return true
		}
	case c.op == OpZero:
		w.Kind = durable.Zeroes
	default:
		w.Data = c.buf.Slice(c.done, moved).Bytes()
	}
	d.kept.usedAt = d.in.now()
	fits := log.Append(w)
	d.countLogMemory()
	return fits
}

func (d *Disk) countLogMemory() {
	if now := d.record.Log.MemoryBytes(); now != d.kept.memory {
		if now == 0 || d.kept.memory == 0 {
			d.in.changed.Soon()
		}
		d.in.keptBytes += now - d.kept.memory
		d.kept.memory = now
	}
}

// mayKeepMore gives the logs of all disks together as much memory as the pool has.
func (in *Initiator) mayKeepMore() bool {
	return in.keptBytes < in.opts.PoolBytes && !in.pool.HostIsShort()
}

// keeping reports whether there are writes to replay if the cache is lost, or may be in a moment.
func (d *Disk) keeping() bool {
	return d.record.Log.Bytes() > 0 || d.policy.Cache == UnflushedReplay && d.info.WriteCache && len(d.queues.writing) > 0
}

// suspectCache is for any sign that the cache may have been lost.
func (d *Disk) suspectCache() {
	if d.keeping() {
		d.kept.suspect = true
		d.work.Soon()
	}
}

func (d *Disk) tickKept(now time.Duration) {
	log := &d.record.Log
	if log.Len() > 0 && d.flush.state == flushIdle && d.in.uptime()-log.Oldest() >= flushAfter {
		d.wantFlush()
	}
	if d.kept.memory > 0 && now-d.kept.usedAt >= keepLogFor {
		log.Shrink()
		d.countLogMemory()
	}
}

// dropKept gives the writes up, which is a loss if there are any.
func (d *Disk) dropKept(why string) {
	log := &d.record.Log
	d.cancelReplay()
	if log.Bytes() > 0 {
		d.lose(fmt.Sprintf("%d bytes were unflushed, and %s", log.Bytes(), why))
	}
	log.Forget(log.Len())
	d.flush.covers.entries, d.kept.suspect, d.kept.saved = 0, false, false
}

// unlink is for a path that has not been up throughout.
func (p *lunPath) unlink() {
	p.link = link{}
	p.voidWrites()
	if d := p.disk; d != nil && !slices.ContainsFunc(d.paths, func(o *lunPath) bool { return o.link.intact }) {
		d.suspectCache()
	}
}

// linkPaths lets those in that have come up. flushed is the tag of a flush that has just been believed, or zero.
func (d *Disk) linkPaths(flushed descriptors.Tag) {
	for _, p := range d.paths {
		switch {
		case p.link.intact || p.state != PathUp || !p.vetted():
		case d.kept.suspect || !d.keeping() || flushed > p.link.upAt:
			p.link.intact = true
			d.in.changed.Soon()
		case d.flush.state == flushIdle && !d.flush.wanted:
			d.wantFlush()
		}
	}
}
