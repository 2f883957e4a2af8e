package engine

// Commands with an answer. Those that close a disk choose it in the turn that closes it, because a
// snapshot is out of date by the time that its reader acts.

import (
	"context"
	"errors"
	"slices"
	"sync"

	"srpd/initiator"
)

var errSessionClosed = errors.New("the session was closed")

// A LoginOutcome says how a session's login ended.
type LoginOutcome struct {
	Session SessionID
	Err     error
}

// AwaitLogins sends one outcome for each session, once it has examined its LUNs or has failed.
func (e *Engine) AwaitLogins(ids []SessionID) <-chan LoginOutcome {
	outcomes := make(chan LoginOutcome, len(ids))
	e.loop.Call(func() {
		for _, id := range ids {
			if s := e.sessions[id]; s != nil {
				s.AwaitLogin(func(err error) { outcomes <- LoginOutcome{id, err} })
			} else {
				outcomes <- LoginOutcome{id, errSessionClosed}
			}
		}
	})
	return outcomes
}

// Rescan has sessions examine their LUNs again, as Session.Rescan does. For each that is up, it gives a
// channel that closes when the scan has ended, well or not.
func (e *Engine) Rescan(ids []SessionID, acceptSwaps bool) (scans []<-chan struct{}) {
	e.loop.Call(func() {
		for _, id := range ids {
			s := e.sessions[id]
			if s == nil {
				continue
			}
			s.Rescan(acceptSwaps)
			if s.Status().State == initiator.SessionUp {
				done := make(chan struct{})
				s.AwaitLogin(func(error) { close(done) })
				scans = append(scans, done)
			}
		}
	})
	return scans
}

// A ClosedDisk is one that the engine has given up.
type ClosedDisk struct {
	ID initiator.DiskID
	// Unfenced says that a write may yet land on the LUN.
	Unfenced bool
}

// Disconnect closes sessions and disks, with no flush. It also closes the disks that only those sessions
// serve, unless spare says otherwise: one may have been found since the caller last looked. wait
// returns when the connections have ended.
func (e *Engine) Disconnect(ids []SessionID, disks []initiator.DiskID, spare func(initiator.DiskID) bool) (closed []ClosedDisk, wait func()) {
	var closing sync.WaitGroup
	e.loop.Call(func() {
		var sessions []SessionStatus
		going := map[SessionID]bool{}
		for _, id := range ids {
			going[id] = true
			sessions = append(sessions, e.sessionStatus(id))
		}
		stays := func(lun initiator.PathStatus) bool {
			l, open := e.labels[lun.Session]
			return open && !going[l.id]
		}
		for _, id := range disksOf(sessions) {
			if d := e.disk(id); !spare(id) && !slices.ContainsFunc(d.disk.Status().Paths, stays) {
				closed = append(closed, e.closeDisk(d))
			}
		}
		for _, id := range disks {
			if d := e.disk(id); d != nil {
				closed = append(closed, e.closeDisk(d))
			}
		}
		for _, id := range ids {
			if s := e.sessions[id]; s != nil {
				closing.Add(1)
				s.Close(closing.Done)
				delete(e.sessions, id)
				delete(e.labels, s)
				e.report(Subject{Session: id})
			}
		}
	})
	return closed, closing.Wait
}

// CloseGone closes those of the disks that have no unflushed or lost writes, and whose every LUN is
// missing or is another disk. Their sessions scan again, to take up what has replaced them.
func (e *Engine) CloseGone(ids []initiator.DiskID) (closed []ClosedDisk) {
	mayReturn := func(lun initiator.PathStatus) bool {
		return lun.State != initiator.PathMissing && lun.State != initiator.PathRefused
	}
	e.loop.Call(func() {
		for _, id := range ids {
			d := e.disk(id)
			if d == nil {
				continue
			}
			if st := d.disk.Status(); st.UnflushedBytes == 0 && !st.Lost && !slices.ContainsFunc(st.Paths, mayReturn) {
				closed = append(closed, e.closeDisk(d))
				for _, lun := range st.Paths {
					lun.Session.Rescan(false)
				}
			}
		}
	})
	return closed
}

func (e *Engine) closeDisk(d *Disk) ClosedDisk {
	st := d.disk.Status()
	d.disk.Close()
	delete(e.disks, st.ID)
	return ClosedDisk{st.ID, st.Unfenced}
}

// Flush flushes a disk for the daemon's own sake. If that loses writes, the disk records it.
func (e *Engine) Flush(ctx context.Context, id initiator.DiskID) error {
	outcome := make(chan error, 1)
	e.loop.Post(func() {
		if d := e.disk(id); d != nil {
			d.disk.Flush(func(err error) { outcome <- err })
		} else {
			outcome <- initiator.ErrClosed
		}
	})
	select {
	case err := <-outcome:
		return err
	case <-ctx.Done():
		return errors.New("the target did not finish the flush in time")
	}
}

// Accept is Disk.Accept. A zero session names no LUN.
func (e *Engine) Accept(id initiator.DiskID, session SessionID, lun initiator.LUN) error {
	err := initiator.ErrClosed
	e.loop.Call(func() {
		if d := e.disk(id); d != nil {
			err = d.disk.Accept(e.sessions[session], lun)
		}
	})
	return err
}

// Separate makes an unconfirmed LUN a disk of its own.
func (e *Engine) Separate(session SessionID, lun initiator.LUN) (id initiator.DiskID, err error) {
	err = errSessionClosed
	e.loop.Call(func() {
		if s := e.sessions[session]; s != nil {
			var d *initiator.Disk
			if d, err = s.Separate(lun); err == nil {
				id = d.Info().ID
			}
		}
	})
	return id, err
}
