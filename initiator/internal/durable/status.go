package durable

import (
	"time"

	"srpd/initiator/internal/queue"
)

// Status is a snapshot of a store.
type Status struct {
	// Lost says that flushes fail, and Unfenced that a write may yet land on the LUN.
	Lost, Unfenced bool
	Loss           LossStatus
	// LostFor is how long this process has known of it.
	LostFor time.Duration
	// AtRisk says that the disk's record may hold answered writes, which would be lost with it.
	AtRisk bool
	// Stored says that all that this host has written is known to be on the medium.
	Stored bool
	// UnflushedBytes is what is kept for replay.
	UnflushedBytes int64
	Replays        uint64
	// Flushes counts the SYNCHRONIZE CACHE commands, and FlushWait the writes that waited for one.
	Flushes, FlushWait queue.OpStats
	// WaitingFlushes counts those of clients that wait for a command.
	WaitingFlushes int
}

// LossStatus says more about a loss that stands.
type LossStatus struct {
	Reason string
	// Serial changes with each new loss.
	Serial uint64
}

// Status returns a snapshot.
func (s *Store) Status() Status {
	log := &s.record.Log
	st := Status{
		Unfenced: s.Fence.Unfenced(), AtRisk: log.MemoryBytes() > 0, Stored: s.AllStored(), UnflushedBytes: log.Bytes(),
		Replays: s.Replay.count, Flushes: s.flush.stats, FlushWait: s.commits.stats, WaitingFlushes: s.flush.waiting.Len(),
	}
	st.Loss.Serial = s.losses
	if st.Loss.Reason, st.Lost = s.record.Loss(); st.Lost {
		st.LostFor = s.g.Now() - s.lostAt
	}
	return st
}
