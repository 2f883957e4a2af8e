package engine

// The status types embed the initiator's, so a new field there needs nothing here. They shadow its
// pointers with IDs, and clear them.

import (
	"cmp"
	"maps"
	"slices"

	"srpd/initiator"
)

// lunsPerTurn bounds how long a snapshot keeps I/O waiting. One session is never split, though.
const lunsPerTurn = 32

// A LUNStatus is one LUN on one session.
type LUNStatus struct {
	initiator.PathStatus
	Session SessionID        // Zero while the session is being closed.
	Disk    initiator.DiskID // Empty until the LUN has been accepted.
}

// A SessionStatus describes a session.
type SessionStatus struct {
	initiator.SessionStatus
	// Up says that it is logged in, as a disabled session is until its commands have ended.
	Up    bool
	Paths []LUNStatus
}

// A DiskStatus describes a disk.
type DiskStatus struct {
	initiator.DiskStatus
	Paths []LUNStatus
}

// A Snapshot describes every session and disk. Each is as it was in one turn, but not all in the same
// one. Disks come last, so it has every disk that one of its sessions names.
type Snapshot struct {
	Disks []DiskStatus // Oldest first.

	sessions map[SessionID]SessionStatus
	disks    map[initiator.DiskID]*DiskStatus
	open     map[*initiator.Disk]*DiskStatus
}

// Snapshot takes one. The loop only copies, a few LUNs a turn; the caller's goroutine does the rest.
func (e *Engine) Snapshot() Snapshot { return e.refresh(Snapshot{}, &changes{}) }

// refresh reads only what last lacks, what has changed since, and what is not steady.
func (e *Engine) refresh(last Snapshot, since *changes) Snapshot {
	var labels map[*initiator.Session]label
	var changed changes
	e.loop.Call(func() { labels, changed.sessions = maps.Clone(e.labels), since.sessions.take() })
	s := Snapshot{sessions: make(map[SessionID]SessionStatus, len(labels))}
	var sessions []*initiator.Session
	for session, l := range labels {
		if st, ok := last.sessions[l.id]; ok && st.steady() && !changed.sessions[l.id] {
			s.sessions[l.id] = st
		} else {
			sessions = append(sessions, session)
		}
	}
	described := make([]SessionStatus, len(sessions))
	e.inTurns(len(sessions), func(i int) (luns int) {
		described[i] = SessionStatus{SessionStatus: sessions[i].Status(), Up: sessions[i].Up()}
		return len(described[i].SessionStatus.Paths)
	})

	var disks []*initiator.Disk
	e.loop.Call(func() { disks, changed.disks = e.initiator.Disks(), since.disks.take() })
	s.Disks = make([]DiskStatus, len(disks))
	clear(s.Disks) // Fresh pages fault when first written, which should not be on the loop.
	s.disks, s.open = make(map[initiator.DiskID]*DiskStatus, len(disks)), make(map[*initiator.Disk]*DiskStatus, len(disks))
	var unread []*initiator.Disk
	for i, d := range disks {
		s.open[d] = &s.Disks[i]
		if st := last.open[d]; st != nil && st.steady() && !changed.disks[st.ID] {
			s.Disks[i] = *st
		} else {
			unread = append(unread, d)
		}
	}
	e.inTurns(len(unread), func(i int) (luns int) {
		st := &s.open[unread[i]].DiskStatus
		*st = unread[i].Status()
		return len(st.Paths)
	})

	n := namer{labels, s.idOf}
	for _, d := range unread {
		s.open[d].Paths = n.take(&s.open[d].DiskStatus.Paths)
	}
	for _, st := range s.open {
		s.disks[st.ID] = st
	}
	for i, st := range described {
		st.Paths = n.take(&st.SessionStatus.Paths)
		s.sessions[labels[sessions[i]].id] = st
	}
	return s
}

func (s Snapshot) idOf(d *initiator.Disk) initiator.DiskID {
	if st := s.open[d]; st != nil {
		return st.ID
	}
	return ""
}

// inTurns visits 0 to n-1 on the loop, and lets I/O have a turn after every lunsPerTurn.
func (e *Engine) inTurns(n int, visit func(i int) (luns int)) {
	for next := 0; next < n; {
		first := next
		e.loop.Call(func() {
			for luns := 0; next < n && luns < lunsPerTurn; next++ {
				luns += max(visit(next), 1)
			}
		})
		if next == first {
			return // The loop has closed.
		}
	}
}

// Session describes a session, which is SessionClosed if the snapshot lacks it.
func (s Snapshot) Session(id SessionID) SessionStatus {
	if st, ok := s.sessions[id]; ok {
		return st
	}
	return closedSession()
}

// Disk describes a disk, which is DiskClosed if the snapshot lacks it.
func (s Snapshot) Disk(id initiator.DiskID) DiskStatus {
	if st := s.disks[id]; st != nil {
		return *st
	}
	return closedDisk(id)
}

// DisksOf lists the disks that sessions serve, in LUN order.
func (s Snapshot) DisksOf(ids []SessionID) []initiator.DiskID {
	var sessions []SessionStatus
	for _, id := range ids {
		sessions = append(sessions, s.Session(id))
	}
	return disksOf(sessions)
}

func disksOf(sessions []SessionStatus) (disks []initiator.DiskID) {
	var luns []LUNStatus
	for _, st := range sessions {
		luns = append(luns, st.Paths...)
	}
	slices.SortStableFunc(luns, func(a, b LUNStatus) int { return cmp.Compare(a.LUN, b.LUN) })
	seen := map[initiator.DiskID]bool{"": true}
	for _, lun := range luns {
		if !seen[lun.Disk] {
			seen[lun.Disk], disks = true, append(disks, lun.Disk)
		}
	}
	return disks
}

// SessionStatus describes one session, without the cost of a whole snapshot.
func (e *Engine) SessionStatus(id SessionID) SessionStatus {
	st := closedSession()
	e.loop.Call(func() { st = e.sessionStatus(id) })
	return st
}

// Trace gives a session's latest messages.
func (e *Engine) Trace(id SessionID) (messages []initiator.Message) {
	e.loop.Call(func() {
		if s := e.sessions[id]; s != nil {
			messages = s.Trace()
		}
	})
	return messages
}

// DiskStatus describes one disk, without the cost of a whole snapshot.
func (e *Engine) DiskStatus(id initiator.DiskID) DiskStatus {
	st := closedDisk(id)
	e.loop.Call(func() {
		if d := e.disk(id); d != nil {
			st.DiskStatus = d.disk.Status()
			st.Paths = e.namer().take(&st.DiskStatus.Paths)
		}
	})
	return st
}

func closedSession() (st SessionStatus) {
	st.State = initiator.SessionClosed
	return st
}

func closedDisk(id initiator.DiskID) (st DiskStatus) {
	st.ID, st.State = id, initiator.DiskClosed
	return st
}

func (e *Engine) sessionStatus(id SessionID) SessionStatus {
	s := e.sessions[id]
	if s == nil {
		return closedSession()
	}
	st := SessionStatus{SessionStatus: s.Status(), Up: s.Up()}
	st.Paths = e.namer().take(&st.SessionStatus.Paths)
	return st
}

// A namer turns the initiator's pointers into IDs.
type namer struct {
	labels map[*initiator.Session]label
	diskID func(*initiator.Disk) initiator.DiskID
}

// namer gives one for use on the loop.
func (e *Engine) namer() namer {
	return namer{e.labels, func(d *initiator.Disk) initiator.DiskID { return d.Info().ID }}
}

// take converts paths and clears the original, so that no pointer leaves the engine.
func (n namer) take(paths *[]initiator.PathStatus) []LUNStatus {
	luns := make([]LUNStatus, len(*paths))
	for i, p := range *paths {
		luns[i].Session = n.labels[p.Session].id
		if p.Disk != nil {
			luns[i].Disk = n.diskID(p.Disk)
		}
		p.Session, p.Disk = nil, nil
		luns[i].PathStatus = p
	}
	*paths = nil
	return luns
}
