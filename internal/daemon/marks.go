package daemon

import (
	"srpd/initiator"
	"srpd/internal/state"
)

// The markWriter keeps each disk's mark in step with the engine, so that a loss outlives a reboot.
type markWriter struct {
	worker
	model *model
	store *state.Dir
}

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

func (w *markWriter) round() error {
	var marks map[initiator.DiskID]state.Mark
	w.model.read(func() {
		v := w.model.latest()
		marks = v.pendingMarks()
		for _, st := range v.snapshot.Disks {
			if v.remembers(st.ID) {
				marks[st.ID] = markOf(st.Lost, st.Loss.Reason, st.AtRisk)
			}
		}
	})
	return w.store.SetMarks(marks)
}
