package daemon

// Before a disk is removed it is claimed and flushed. That can take a minute, so it happens outside the
// gate, under a lock on that disk alone.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"srpd/initiator"
	"srpd/internal/engine"
	"srpd/internal/export"
)

const (
	flushTimeout       = time.Minute
	forcedFlushTimeout = 5 * time.Second
	// claimsAtOnce bounds the scans for users of a target with many LUNs.
	claimsAtOnce = 16
)

var errCannotFlush = errors.New("cannot flush")

// A closingDisk is one that is losing its last path.
type closingDisk struct {
	diskNames
	export export.Export
	// obstacle is why it has to stay.
	obstacle error
	flushed  bool
	release  func() // Ends the claim on its export.
}

func (v view) closingDisk(id initiator.DiskID, left orphans) *closingDisk {
	dev := v.devices[id]
	d := &closingDisk{diskNames: v.namesOf(id), export: dev.export, release: func() {}}
	if dev.export == nil && dev.adopted && left.exist() {
		d.obstacle = &export.BusyError{Path: left.path(), Use: "not yet taken over, and may be in use"}
	}
	return d
}

func (d *closingDisk) name() string { return cmp.Or(d.path, string(d.id)) }

// claimAll makes sure that nobody uses the disks, or can begin to.
func claimAll(ctx context.Context, disks []*closingDisk) {
	ctx, cancel := context.WithTimeout(ctx, flushTimeout)
	defer cancel()
	var claims errgroup.Group
	claims.SetLimit(claimsAtOnce)
	for _, d := range disks {
		if d.export == nil {
			continue
		}
		claims.Go(func() error {
			release, err := d.export.Claim(ctx)
			if err == nil {
				d.release = release
			}
			d.obstacle = err
			return nil
		})
	}
	_ = claims.Wait() // Each disk has its own outcome.
}

func flushAll(ctx context.Context, e *engine.Engine, disks []*closingDisk, timeout time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var flushes sync.WaitGroup
	for _, d := range disks {
		flushes.Go(func() { d.flushed, d.obstacle = true, d.flush(ctx, e) })
	}
	flushes.Wait()
}

func (d *closingDisk) flush(ctx context.Context, e *engine.Engine) (err error) {
	st := e.DiskStatus(d.id) // Not the view's, which is from before the last writer left.
	if st.State == initiator.DiskServing && (st.UnflushedBytes > 0 || d.export != nil && !st.ReadOnly) {
		err = e.Flush(ctx, d.id)
		st = e.DiskStatus(d.id)
	}
	switch {
	case st.Lost:
		err = fmt.Errorf("%w: %s; check the data, and run 'srpd acknowledge %s'", initiator.ErrLost, st.Loss.Reason, d.id)
	case err == nil && st.UnflushedBytes > 0:
		err = fmt.Errorf("it has %d unflushed bytes, and %s", st.UnflushedBytes, cmp.Or(st.Reason, "is still being written"))
	}
	if err != nil {
		return fmt.Errorf("%w %s: %w", errCannotFlush, d.name(), err)
	}
	return nil
}

// diskLocks keeps two operations from claiming one disk. It is safe for concurrent use.
type diskLocks struct {
	mu      sync.Mutex
	holders map[initiator.DiskID]*lockHolder
}

// A lockHolder is one operation. It never waits for another while it has a lock.
type lockHolder struct {
	// interrupt asks it to give up, and ended closes when it has unlocked all its disks.
	interrupt context.CancelFunc
	ended     chan struct{}
	disks     []initiator.DiskID
}

func newLockHolder(interrupt context.CancelFunc) *lockHolder {
	return &lockHolder{interrupt: interrupt, ended: make(chan struct{})}
}

// tryLock gives the other holder, if there is one.
func (l *diskLocks) tryLock(id initiator.DiskID, h *lockHolder) (other *lockHolder) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch holder := l.holders[id]; holder {
	case h:
	case nil:
		if l.holders == nil {
			l.holders = map[initiator.DiskID]*lockHolder{}
		}
		l.holders[id], h.disks = h, append(h.disks, id)
	default:
		return holder
	}
	return nil
}

func (l *diskLocks) unlock(h *lockHolder) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, id := range h.disks {
		delete(l.holders, id)
	}
	close(h.ended)
}

// awaitNone is for a daemon that is stopping, whose operations are ending by themselves.
func (l *diskLocks) awaitNone() {
	l.mu.Lock()
	var holders []*lockHolder
	for _, h := range l.holders {
		holders = append(holders, h)
	}
	l.mu.Unlock()
	for _, h := range holders {
		<-h.ended
	}
}
