package daemon

import (
	"context"
	"sync"
	"time"

	"go.uber.org/zap"

	"srpd/initiator"
	"srpd/internal/engine"
	"srpd/internal/export"
	"srpd/internal/state"
	"srpd/internal/wake"
)

const (
	// usersEvery is how often a device whose loss has been reported is checked for users.
	usersEvery = time.Second
	// usersTimeout bounds one check, since opening a device can wait for its I/O.
	usersTimeout = 5 * time.Second
	// clientGrace is how long a socket's clients have to come back after a restart. qemu tries every 16 s at least.
	clientGrace = 20 * time.Second
)

// The ledger keeps each disk's mark in step with the engine, so that a loss outlives a kill, and ends a
// loss that has reached every user. It works outside the gate, where a logout could keep it waiting.
type ledger struct {
	*parts
	wake wake.Signal

	// mu is held from a snapshot until its marks are stored, so that an older one cannot undo a newer.
	// It is taken before the model's.
	mu sync.Mutex
	// inherited holds the disks whose writes from the last daemon have yet to be made good.
	inherited map[initiator.DiskID]bool
	// cutOff holds those of them whose clients count as present until graceEnds.
	cutOff    map[initiator.DiskID]bool
	graceEnds time.Time
}

func newLedger(p *parts) *ledger {
	return &ledger{parts: p, wake: wake.New(), inherited: map[initiator.DiskID]bool{}, cutOff: map[initiator.DiskID]bool{}}
}

// inherit is for a disk with writes from the last daemon. The caller holds mu.
func (l *ledger) inherit(id initiator.DiskID, clientsCutOff bool) {
	if l.inherited[id] = true; clientsCutOff {
		l.cutOff[id], l.graceEnds = true, time.Now().Add(clientGrace)
	}
}

// endGrace gives up missing writes whose clients have not come back, unless it is too early.
func (l *ledger) endGrace() (pending bool) {
	l.mu.Lock()
	due := l.cutOff
	if pending = len(due) > 0 && time.Now().Before(l.graceEnds); !pending {
		l.cutOff = nil
	}
	l.mu.Unlock()
	for id := range due {
		if !pending && !l.inUse(id) {
			_ = l.engine.Do(engine.GiveUpMissing(id, "no client has come back since the restart"))
		}
	}
	return pending
}

// poke asks for a round, and never blocks.
func (l *ledger) poke() { l.wake.Raise() }

func (l *ledger) run() {
	l.work(l.wake, usersEvery, func() (again bool, err error) {
		inGrace := l.endGrace()
		reported, err := l.record()
		for _, r := range reported {
			l.clearIfUnused(r)
		}
		return len(reported) > 0 || inGrace, err
	})
}

// A reportedLoss is one for which a flush has failed.
type reportedLoss struct {
	id     initiator.DiskID
	loss   initiator.LossStatus
	export export.Export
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

// record stores the marks.
func (l *ledger) record() (reported []reportedLoss, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var marks map[initiator.DiskID]state.Mark
	l.model.inspect(func(v view) {
		marks = v.pendingMarks()
		for _, st := range v.snapshot.Disks {
			if !v.remembers(st.ID) {
				continue
			}
			if st.State == initiator.DiskServing || st.UnflushedBytes == 0 {
				delete(l.inherited, st.ID)
			}
			marks[st.ID] = markOf(st.Lost, st.Loss.Reason, st.AtRisk || l.inherited[st.ID])
			if e := v.devices[st.ID].export; e != nil && st.Lost && st.Loss.Reported {
				reported = append(reported, reportedLoss{st.ID, st.Loss, e})
			}
		}
	})
	return reported, l.store.SetMarks(marks)
}

func (l *ledger) clearIfUnused(r reportedLoss) {
	ctx, cancel := context.WithTimeout(l.gate.life, usersTimeout)
	defer cancel()
	if ctx.Err() != nil {
		return
	}
	if inUse, err := r.export.InUse(ctx); err == nil && !inUse {
		_ = l.engine.Do(engine.ClearLoss(r.id, r.loss))
		l.log.Info("a flush has reported the loss, and nothing has the device open, so flushes work again", zap.String("disk", string(r.id)))
	}
}

// inUse says whether writes that have gone missing still have an owner on this host. If that cannot be
// found out they do not, since a loss is reported, and a write over another host's is not.
func (l *ledger) inUse(id initiator.DiskID) bool {
	ctx, cancel := context.WithTimeout(context.Background(), usersTimeout)
	defer cancel()
	l.mu.Lock()
	expected := l.cutOff[id]
	l.mu.Unlock()
	if expected {
		return true
	}
	var dev device
	pollUntil(ctx, usersTimeout, func() bool {
		l.model.read(func() { dev = l.model.devices[id] })
		return dev.export != nil || !dev.wasInKernel || l.gate.life.Err() != nil
	})
	if dev.export == nil {
		return false
	}
	inUse, err := dev.export.InUse(ctx)
	return inUse && err == nil
}
