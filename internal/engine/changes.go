package engine

import (
	"slices"
	"sync"

	"srpd/initiator"
)

// A Subject is what has changed: a session or a disk, never both.
type Subject struct {
	Session SessionID
	Disk    initiator.DiskID
}

// An idSet belongs to the loop.
type idSet[ID comparable] map[ID]bool

func (s *idSet[ID]) add(id ID) {
	if *s == nil {
		*s = idSet[ID]{}
	}
	(*s)[id] = true
}

func (s *idSet[ID]) take() idSet[ID] {
	taken := *s
	*s = nil
	return taken
}

type changes struct {
	sessions idSet[SessionID]
	disks    idSet[initiator.DiskID]
}

// latest is the last answer of Latest, and what has changed since.
type latest struct {
	changes changes // Owned by the loop.

	mu       sync.Mutex
	snapshot Snapshot
}

// Latest is a Snapshot that asks the loop only about what has changed. A session or disk that works
// is as it was at its last change, so its counters and ages mean nothing. The caller must not alter it.
func (e *Engine) Latest() Snapshot {
	l := &e.latest
	l.mu.Lock()
	defer l.mu.Unlock()
	l.snapshot = e.refresh(l.snapshot, &l.changes)
	return l.snapshot
}

// steady says that it has no scan or recovery under way, whose steps are not all reported.
func (st SessionStatus) steady() bool { return !st.Up || st.Scanned }

func (st *DiskStatus) steady() bool {
	return st.State == initiator.DiskServing && !slices.ContainsFunc(st.Paths, func(lun LUNStatus) bool {
		return lun.Session == 0 || lun.State != initiator.PathUp && lun.State != initiator.PathDown
	})
}

func (e *Engine) sessionChanged(s *initiator.Session) {
	if l, open := e.labels[s]; open {
		e.latest.changes.sessions.add(l.id)
		e.report(Subject{Session: l.id})
	}
}

// diskChanged tells the frontend directly, since the engine's caller may be busy for long.
func (e *Engine) diskChanged(id initiator.DiskID) {
	if d := e.disks[id]; d != nil && d.frontend != nil {
		d.frontend.Changed()
	}
	e.latest.changes.disks.add(id)
	e.report(Subject{Disk: id})
}

func (e *Engine) report(s Subject) {
	if e.opts.Changed != nil {
		e.opts.Changed(s)
	}
}
