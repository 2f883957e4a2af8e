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

// Rescan has sessions examine their LUNs again. For each that is up, it gives a channel that closes
// when the scan has ended, well or not.
func (e *Engine) Rescan(ids []SessionID) (scans []<-chan struct{}) {
	e.loop.Call(func() {
		for _, id := range ids {
			s := e.sessions[id]
			if s == nil {
				continue
			}
			s.Rescan()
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

// Disconnect closes sessions, the disks that no other session serves, and the disk named by also, if
// any. Nothing is flushed. wait returns when the connections have ended.
func (e *Engine) Disconnect(ids []SessionID, also initiator.DiskID) (closed []ClosedDisk, wait func()) {
	var closing sync.WaitGroup
	e.loop.Call(func() {
		var sessions []SessionStatus
		for _, id := range ids {
			sessions = append(sessions, e.sessionStatus(id))
		}
		stays := func(lun initiator.PathStatus) bool {
			l, open := e.labels[lun.Session]
			return open && !slices.Contains(ids, l.id)
		}
		for _, id := range disksOf(sessions) {
			if d := e.disk(id); !slices.ContainsFunc(d.disk.Status().Paths, stays) {
				closed = append(closed, e.closeDisk(d))
			}
		}
		if d := e.disk(also); d != nil {
			closed = append(closed, e.closeDisk(d))
		}
		for _, id := range ids {
			if s := e.sessions[id]; s != nil {
				closing.Add(1)
				s.Close(closing.Done)
				delete(e.sessions, id)
				delete(e.labels, s)
			}
		}
	})
	return closed, closing.Wait
}

// CloseGone closes those of the disks that have no unflushed writes, and whose every LUN is missing
// or is another disk. Their sessions scan again, to take up what has replaced them.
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
			if st := d.disk.Status(); st.UnflushedBytes == 0 && !slices.ContainsFunc(st.Paths, mayReturn) {
				closed = append(closed, e.closeDisk(d))
				for _, lun := range st.Paths {
					lun.Session.Rescan()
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

// OnFailure says who hears that a flush of the daemon's own has failed.
type OnFailure uint8

const (
	// TellCaller uses the failure up, unless the caller has stopped waiting for it.
	TellCaller OnFailure = iota
	// TellWriterToo also fails the next flush of whoever wrote the data.
	TellWriterToo
)

// Flush flushes a disk for the daemon's own sake.
func (e *Engine) Flush(ctx context.Context, id initiator.DiskID, onFailure OnFailure) error {
	f := &flush{onFailure: onFailure, outcome: make(chan error, 1)}
	e.loop.Post(func() { f.start(e.disk(id)) })
	select {
	case err := <-f.outcome:
		return err
	case <-ctx.Done():
		e.loop.Call(func() { f.onFailure = TellWriterToo })
		return errors.New("the target did not finish the flush in time")
	}
}

// A flush is an initiator.Waiter. The loop owns its fields.
type flush struct {
	disk      *Disk
	request   *initiator.Request
	onFailure OnFailure
	outcome   chan error
}

func (f *flush) start(d *Disk) {
	if d == nil {
		f.outcome <- initiator.ErrClosed
		return
	}
	f.disk, f.request = d, d.NewRequest(f)
	if _, err := f.request.Begin(initiator.OpFlush, 0, 0, false); err != nil {
		f.outcome <- err
		return
	}
	f.request.Start()
}

func (f *flush) Ready() {}

func (f *flush) Done(err error) {
	if err != nil && f.onFailure == TellWriterToo {
		f.disk.FailNextFlush()
	}
	f.request.Release()
	f.outcome <- err
}
