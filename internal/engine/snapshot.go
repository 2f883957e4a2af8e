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
}

// Snapshot takes one, a few LUNs a turn.
func (e *Engine) Snapshot() Snapshot {
	var ids []SessionID
	e.loop.Call(func() { ids = slices.Collect(maps.Keys(e.sessions)) })
	s := Snapshot{sessions: make(map[SessionID]SessionStatus, len(ids))}
	e.inTurns(len(ids), func(i int) (luns int) {
		st := e.sessionStatus(ids[i])
		s.sessions[ids[i]] = st
		return len(st.Paths)
	})

	var disks []*initiator.Disk
	e.loop.Call(func() { disks = e.initiator.Disks() })
	s.Disks = make([]DiskStatus, len(disks))
	clear(s.Disks) // Fresh pages fault when first written, which should not be on the loop.
	e.inTurns(len(disks), func(i int) (luns int) {
		s.Disks[i] = e.diskStatus(disks[i])
		return len(s.Disks[i].Paths)
	})
	s.disks = make(map[initiator.DiskID]*DiskStatus, len(disks))
	for i := range s.Disks {
		s.disks[s.Disks[i].ID] = &s.Disks[i]
	}
	return s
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
	return closedSession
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
	st := closedSession
	e.loop.Call(func() { st = e.sessionStatus(id) })
	return st
}

// DiskStatus describes one disk, without the cost of a whole snapshot.
func (e *Engine) DiskStatus(id initiator.DiskID) DiskStatus {
	st := closedDisk(id)
	e.loop.Call(func() {
		if d := e.disk(id); d != nil {
			st = e.diskStatus(d.disk)
		}
	})
	return st
}

var closedSession = SessionStatus{SessionStatus: initiator.SessionStatus{State: initiator.SessionClosed}}

func closedDisk(id initiator.DiskID) (st DiskStatus) {
	st.ID, st.State = id, initiator.DiskClosed
	return st
}

func (e *Engine) sessionStatus(id SessionID) SessionStatus {
	s := e.sessions[id]
	if s == nil {
		return closedSession
	}
	st := SessionStatus{SessionStatus: s.Status(), Up: s.Up()}
	st.Paths, st.SessionStatus.Paths = e.lunStatuses(st.SessionStatus.Paths), nil
	return st
}

func (e *Engine) diskStatus(d *initiator.Disk) DiskStatus {
	st := DiskStatus{DiskStatus: d.Status()}
	st.Paths, st.DiskStatus.Paths = e.lunStatuses(st.DiskStatus.Paths), nil
	return st
}

func (e *Engine) lunStatuses(paths []initiator.PathStatus) []LUNStatus {
	luns := make([]LUNStatus, len(paths))
	for i, p := range paths {
		luns[i].Session = e.labels[p.Session].id
		if p.Disk != nil {
			luns[i].Disk = p.Disk.Info().ID
		}
		p.Session, p.Disk = nil, nil
		luns[i].PathStatus = p
	}
	return luns
}
