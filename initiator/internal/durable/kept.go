package durable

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
	"srpd/initiator/internal/env"
	"srpd/initiator/internal/path"
	"srpd/initiator/internal/policy"
	"srpd/initiator/internal/queue"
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
	// memory is the log's, as last added to the budget.
	memory int64
	// linked holds the paths that are known to lead to the cache which has the writes.
	linked []*path.Path
}

// Suspect implements queue.Store.
func (s *Store) Suspect() bool { return s.kept.suspect }

// Keeping reports whether answered writes wait for a flush.
func (s *Store) Keeping() bool { return s.record.Log.Bytes() > 0 }

// Saved reports whether they are those which a released daemon saved.
func (s *Store) Saved() bool { return s.kept.saved }

// keep copies a round that has ended well, and reports whether its request may now be answered.
func (s *Store) keep(c *queue.Command, moved int64, stored bool) bool {
	log := &s.record.Log
	offset, data := c.Round(moved)
	w := Write{Offset: offset, Length: moved, At: s.g.Uptime()}
	switch {
	case stored || c.Op == env.Trim:
		w.Kind = Superseded
		if log.Len() == 0 {
			return true
		}
	case c.Op == env.Zero:
		w.Kind = Zeroes
	default:
		w.Data = data
	}
	s.kept.usedAt = s.g.Now()
	fits := log.Append(w)
	s.countLogMemory()
	return fits
}

func (s *Store) countLogMemory() {
	if now := s.record.Log.MemoryBytes(); now != s.kept.memory {
		if now == 0 || s.kept.memory == 0 {
			s.g.Changed.Soon()
		}
		s.budget.usedBytes += now - s.kept.memory
		s.kept.memory = now
	}
}

// mayReplay reports whether there are writes to replay if the cache is lost, or may be in a moment.
func (s *Store) mayReplay() bool {
	return s.record.Log.Bytes() > 0 || s.g.Policy.Cache == policy.UnflushedReplay && s.g.Info.WriteCache && s.q.Writing()
}

// suspectCache is for any sign that the cache may have been lost.
func (s *Store) suspectCache() {
	if s.mayReplay() {
		s.kept.suspect = true
		s.g.Wake()
	}
}

func (s *Store) tickKept(now time.Duration) {
	log := &s.record.Log
	if log.Len() > 0 && s.flush.state == flushIdle && s.g.Uptime()-log.Oldest() >= flushAfter {
		s.wantFlush()
	}
	if s.kept.memory > 0 && now-s.kept.usedAt >= keepLogFor {
		log.Shrink()
		s.countLogMemory()
	}
}

// DropKept gives the writes up, which is a loss if there are any.
func (s *Store) DropKept(why string) {
	log := &s.record.Log
	s.Replay.cancel()
	if log.Bytes() > 0 {
		s.Lose(fmt.Sprintf("%d bytes were unflushed, and %s", log.Bytes(), why))
	}
	log.Forget(log.Len())
	s.flush.covers.entries, s.kept.suspect, s.kept.saved = 0, false, false
}

// Linked reports whether a path is known to lead to the cache that has the kept writes.
func (s *Store) Linked(p *path.Path) bool { return slices.Contains(s.kept.linked, p) }

// CacheMayBeLost is for a power-on attention, or a lost answer that may have been one. SCST greets
// every login so, which says nothing of a cache that another path has in sight.
func (s *Store) CacheMayBeLost(p *path.Path) {
	if s.Linked(p) {
		s.voidWrites()
	}
}

// Interrupted is for a path that has not been up throughout.
func (s *Store) Interrupted(p *path.Path) {
	p.VoidWrites()
	s.kept.linked, s.commits.voided = env.Without(s.kept.linked, p), true
	s.g.Wake()
	if len(s.kept.linked) == 0 {
		s.suspectCache()
	}
}

// LinkPaths lets those in that have come up.
func (s *Store) LinkPaths() { s.linkPaths(0) }

// linkPaths takes the tag of a flush that has just been believed, or zero.
func (s *Store) linkPaths(flushed descriptors.Tag) {
	for _, p := range s.g.Paths {
		switch {
		case s.Linked(p) || p.State() != path.Up || !p.Vetted():
		case s.kept.suspect || !s.mayReplay() || p.UpBefore(flushed):
			s.kept.linked = append(s.kept.linked, p)
			s.g.Changed.Soon()
		case s.flush.state == flushIdle && !s.flush.wanted:
			s.wantFlush()
		}
	}
}
