package durable

// What one process leaves to the next. Most is in the disk's record, which is up to date at any
// moment, so a stop and a kill are the same. Leftovers replace a record that is gone.

import (
	"time"

	"srpd/initiator/internal/env"
)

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
func (s *Store) Leftovers() Leftovers {
	return Leftovers{Fenced: !s.Fence.Unfenced(), Tracked: !s.record.Untracked(), Kept: s.Keeping()}
}

// Resume acts on the record, or if there was none on what else is known.
func (s *Store) Resume(left Leftovers) {
	if s.found {
		s.lostAt = s.g.Now()
		s.Fence.Owe(s.record.Fence(), s.g.Paths...)
		if s.record.Untracked() {
			s.flushUntracked()
		}
	} else {
		s.Restore(left)
	}
	s.suspectCache()
	s.Fence.Record()
	s.record.Seal()
}

// Restore takes in what another process may have left on the LUN.
func (s *Store) Restore(left Leftovers) {
	if !left.Fenced {
		s.Fence.Owe(FenceBeforeWrite, s.g.Paths...)
	}
	if !left.Tracked && !s.g.Info.ReadOnly {
		s.flushUntracked()
	}
	if left.Kept && len(left.Writes) == 0 {
		s.Lose("writes that the last daemon kept have gone with its files under /run")
	}
	for _, w := range left.Writes {
		if s.restoreWrite(w) {
			s.kept.saved = true
		} else {
			s.Lose("a write that the last daemon saved does not fit the disk, or there is no room for it under /run")
		}
	}
	s.countLogMemory()
}

func (s *Store) flushUntracked() {
	s.noteUntracked()
	s.wantFlush()
}

func (s *Store) restoreWrite(w KeptWrite) bool {
	kept := Write{Offset: w.Offset, Length: w.Length, Data: w.Data, At: s.g.Uptime() - min(w.Age, env.Forever/2)}
	if w.Data == nil {
		kept.Kind = Zeroes
	}
	return s.g.HoldsBlocks(w.Offset, w.Length) && (w.Data == nil || int64(len(w.Data)) == w.Length) && s.record.Log.Restore(kept)
}

// CloseRecord removes it, or leaves it as a kill would.
func (s *Store) CloseRecord(remove bool) {
	s.Replay.cancel()
	s.record.Close(remove)
	s.flush.covers.entries, s.kept.suspect = 0, false
	s.countLogMemory()
}
