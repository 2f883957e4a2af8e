package initiator

// What the target's cache holds for us, and whether it can still be believed.
//
// A disk keeps acknowledged writes until a flush covers them. The cache is intact for as long as
// some proven path has been up throughout, with no power-on attention: a restart would have broken
// that connection. A path that logs in anew carries nothing until such a path has answered once
// more, since a dead connection looks alive for a while.

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/scsi"
	"srpd/initiator/internal/writelog"
)

const (
	// Writes wait while this many are kept, or two thirds of the disk's memory. It flushes at half.
	maxKeptWrites = 8192
	rewriteWaits  = 10 * time.Second
)

// A rewrite says why kept writes must be written again even if they read back right: Linux marks a
// page clean when it fails to store it, and reports that to one flush only.
type rewrite uint8

const (
	rewriteNone  rewrite = iota
	rewriteMaybe         // A flush went unanswered, or the target says that it did not run.
	rewriteFailed
)

type cache struct {
	kept     writelog.Log
	keptAt   time.Duration
	awaiters writelog.Awaiter // The last that was given out.
	// missing holds the writes that read back different, until they are replayed or given up.
	missing writelog.Set
	// unstored says that some of them read back right, but a flush has failed to store them.
	unstored bool
	// returned says that such writes are back in kept, and their replay has not ended.
	returned bool
	// untracked says that the cache may hold writes which are not kept.
	untracked bool
	// suspect says that kept writes must be read back or replayed before anything else is sent.
	suspect bool
	rewrite rewrite
	// rewriteBy, unless it is zero, is how long a passive host's rewrite waits for it to write or flush.
	rewriteBy time.Duration
	// interrupted says that another host may have taken over since the last write was acknowledged:
	// every path has been lost, or the LUN has reported a change.
	interrupted bool
	// joining says that some path is waiting to be linked.
	joining bool
}

// A link is how a path stands to the cache that holds the kept writes.
type link struct {
	intact bool
	// While it is not: when the other paths were last asked, and which of them has answered, when.
	askedAt  time.Duration
	by       *lunPath
	answered descriptors.Tag
	serial   int // Voids answers to earlier questions.
}

func (d *Disk) keptLimit() int64 { return d.in.opts.DiskBytes * 2 / 3 }

func (d *Disk) keptFull() bool {
	return d.cache.kept.Len()+len(d.queues.writing) >= maxKeptWrites || d.cache.kept.Bytes() >= d.keptLimit()
}

// keeping reports whether there are writes to make good if the cache is lost.
func (d *Disk) keeping() bool {
	return d.cache.kept.Bytes() > 0 || slices.ContainsFunc(d.queues.writing, func(w extent) bool { return w.command.fate >= kept })
}

// allStored reports whether all that this host has written is on the medium, so that a read shows what is.
func (d *Disk) allStored() bool {
	return !d.unfenced() && !d.keeping() && !d.cache.untracked && d.cache.missing.Empty() && !d.loss.stands() &&
		d.flush.state == flushIdle && !d.flush.wanted
}

// atRisk reports whether writes are known not to be safe at the target, so that only this process has them.
func (d *Disk) atRisk() bool {
	return d.cache.rewrite == rewriteFailed || !d.cache.missing.Empty() || d.cache.returned
}

// record notes a round that has changed the medium.
func (d *Disk) record(c *command, moved int64) {
	k := &d.cache
	if k.interrupted = false; c.fate == untracked {
		k.untracked, c.request.cached = true, true
	}
	if d.closed || c.fate < kept && k.kept.Len() == 0 {
		return
	}
	w := writelog.Write{Offset: c.offset + c.done, Length: moved, Zero: c.op == OpZero, At: d.in.now()}
	if r := c.request; c.fate == keptAwaited {
		if r.awaiter == 0 {
			k.awaiters++
			r.awaiter = k.awaiters
		}
		w.Awaiter = r.awaiter
	}
	if c.fate >= kept {
		if r := c.request; !r.cached {
			r.cached, r.losses = true, d.loss.dropped
		}
		if w.Buf = c.buf; !w.Zero {
			w.Buf = c.buf.Slice(c.done, moved)
		}
	}
	k.kept.Append(w)
	k.keptAt = w.At
}

// stopAwaiting is for a request that has failed, whose writes are no longer resent as a matter of course.
func (d *Disk) stopAwaiting(r *Request) {
	stay := d.policy.Cache.keeps()
	if d.cache.kept.Disown(r.awaiter, stay); !stay {
		d.proof.witnesses.CacheLost()
		d.wantFlush()
	}
}

// suspectCache is for any sign that the cache may have been lost.
func (d *Disk) suspectCache() {
	if d.keeping() {
		d.cache.suspect = true
		d.work.Soon()
	}
}

// takeSuspicion hands the kept writes over to recovery.
func (d *Disk) takeSuspicion() { d.cache.suspect = false }

// cacheRestored follows recovery's last replay.
func (d *Disk) cacheRestored() {
	d.cache.rewrite, d.cache.rewriteBy, d.cache.returned = rewriteNone, 0, false
}

// putOffRewrite is in its place when a passive host has rewritten nothing. The flush that went
// unanswered may be about to come again, from a kernel that is being handed to a new process.
func (d *Disk) putOffRewrite() {
	d.cache.rewriteBy, d.cache.returned = cmp.Or(d.cache.rewriteBy, d.in.now()+rewriteWaits), false
}

func (d *Disk) rewriteDue() bool { return d.cache.rewriteBy != 0 && d.hostActive() }

func (d *Disk) tickCache(now time.Duration) {
	if k := &d.cache; k.rewriteBy != 0 && d.recovery.phase == serving && !k.suspect && (now >= k.rewriteBy || !d.keeping()) {
		d.cacheRestored()
	}
}

func (d *Disk) interrupt() { d.cache.interrupted = true }

func (d *Disk) needRewrite(why rewrite) {
	if d.suspectCache(); d.cache.suspect && why > d.cache.rewrite {
		d.cache.rewrite = why
		d.in.changed.Soon()
	}
}

func (d *Disk) flushUnanswered() { d.needRewrite(rewriteMaybe) }

// flushFailed makes sure that no later flush is believed about the writes that this one covered.
func (d *Disk) flushFailed(r scsi.Result) {
	if d.info.WriteCache && (d.cache.untracked || d.flush.coversUntracked ||
		slices.ContainsFunc(d.queues.writing, func(w extent) bool { return w.command.fate == untracked })) {
		d.lose(fmt.Sprintf("the target failed a flush: %v", r))
	}
	d.needRewrite(rewriteFailed)
}

// coverUntracked hands the untracked writes to a flush, and uncoverUntracked takes them back.
func (d *Disk) coverUntracked() (some bool) {
	some, d.cache.untracked = d.cache.untracked, false
	return some
}

func (d *Disk) uncoverUntracked() { d.cache.untracked = true }

// forgetKept lets go of the oldest n entries.
func (d *Disk) forgetKept(n int) { d.cache.kept.Forget(n) }

// setMissing takes writes out of the log, since no flush can cover them.
func (d *Disk) setMissing(writes []writelog.Write) {
	if len(writes) == 0 {
		return
	}
	d.cache.missing.Add(writes)
	d.cache.unstored = d.cache.unstored || d.cache.rewrite == rewriteFailed
	for _, w := range writes {
		d.cache.kept.Append(writelog.Write{Offset: w.Offset, Length: w.Length})
	}
	d.proof.witnesses.CacheLost()
	d.in.changed.Soon()
}

// keepMissingAgain puts them back, for a replay that is about to begin.
func (d *Disk) keepMissingAgain() {
	k := &d.cache
	for _, w := range k.missing.Writes() {
		k.kept.Append(w)
	}
	if !k.missing.Empty() {
		k.returned = true
		if k.unstored {
			k.rewrite = rewriteFailed
		}
	}
	k.missing.Clear()
	k.unstored = false
}

func (d *Disk) dropMissing(why string) {
	if m := &d.cache.missing; !m.Empty() {
		d.lose(fmt.Sprintf("%d unflushed bytes are not on the LUN as this host wrote them, and %s", m.Bytes(), why))
		m.Clear()
		d.cache.unstored = false
	}
}

// restoreKept takes in a write of an earlier process.
func (d *Disk) restoreKept(w writelog.Write) {
	d.cache.kept.Append(w)
	d.cache.interrupted = true
}

func (d *Disk) dropKept(why string) {
	k := &d.cache
	d.cancelReplay()
	d.dropMissing(why)
	if k.kept.Bytes() > 0 {
		d.lose(fmt.Sprintf("%s with %d bytes unflushed", why, k.kept.Bytes()))
	}
	d.forgetKept(k.kept.Len())
	d.keptForgotten()
	if !d.keeping() {
		d.cacheRestored()
	}
}

func (p *lunPath) vouches() bool { return p.link.intact && p.proof.state == proven }

// unlink is for a path that has not been up throughout.
func (p *lunPath) unlink() {
	p.link = link{serial: p.link.serial + 1}
	if d := p.disk; d != nil {
		d.checkVouchers()
	}
}

func (d *Disk) checkVouchers() {
	if !slices.ContainsFunc(d.paths, (*lunPath).vouches) {
		d.cache.interrupted = true
		d.suspectCache()
	}
}

// relink is for a path that has come up.
func (p *lunPath) relink() {
	if !p.link.intact {
		p.disk.cache.joining = true
		p.disk.linkPaths()
	}
}

func (d *Disk) linkPaths() {
	if !d.cache.joining {
		return
	}
	d.cache.joining = false
	for _, p := range d.paths {
		l := &p.link
		if l.intact || p.state != PathUp {
			continue
		}
		d.checkVouchers()
		// An older command may have taken the power-on attention, and be on its way with it.
		vouched := l.by != nil && l.by.vouches() && l.by.s.ch.AnsweredBefore(l.by.unit, l.answered)
		if l.intact = vouched || d.cache.suspect || !d.keeping(); l.intact {
			d.in.changed.Soon()
		} else {
			d.cache.joining = true
			d.askVouchers(p)
		}
	}
}

func (d *Disk) askVouchers(p *lunPath) {
	l, now := &p.link, d.in.now()
	if l.by != nil && l.by.vouches() || l.askedAt != 0 && now-l.askedAt < retryLate {
		return
	}
	l.askedAt, l.by = now, nil
	serial := l.serial
	for _, o := range d.paths {
		if o.vouches() && !o.unit.Stalled() {
			o.query(scsi.TestUnitReady(), 0, func(_ []byte, r scsi.Result) {
				if action := r.Action(); l.serial == serial && l.by == nil && (action == scsi.Done || action == scsi.Fail) {
					l.by, l.answered = o, d.in.lastTag
				}
			})
		}
	}
}
