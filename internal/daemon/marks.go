package daemon

import (
	"sync"

	"srpd/initiator"
	"srpd/internal/state"
	"srpd/internal/wake"
)

// The markWriter keeps each disk's mark in step with the engine, so that a loss outlives a reboot.
// It works outside the gate, so that no operation can keep it waiting.
type markWriter struct {
	model *model
	store *state.Dir
	wake  wake.Signal

	// mu is held from a snapshot until its marks are stored, so that an older one cannot undo a newer.
	// It is taken before the model's.
	mu sync.Mutex
}

// poke asks for a round, and never blocks.
func (w *markWriter) poke() { w.wake.Raise() }

func markOf(lost bool, reason string, atRisk bool) state.Mark {
	switch {
	case lost:
		return state.Mark{Standing: state.Lost, Reason: reason}
	case atRisk:
		return state.Mark{Standing: state.AtRisk}
	}
	return state.Mark{Standing: state.Safe}
}

// pendingMarks gives those of the disks that are not open.
func (m *model) pendingMarks() map[initiator.DiskID]state.Mark {
	marks := map[initiator.DiskID]state.Mark{}
	for id, reason := range m.lossPending {
		marks[id] = markOf(true, reason, false)
	}
	return marks
}

// record stores the marks.
func (w *markWriter) record() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	var marks map[initiator.DiskID]state.Mark
	w.model.inspect(func(v view) {
		marks = v.pendingMarks()
		for _, st := range v.snapshot.Disks {
			if v.remembers(st.ID) {
				marks[st.ID] = markOf(st.Lost, st.Loss.Reason, st.AtRisk)
			}
		}
	})
	return w.store.SetMarks(marks)
}
