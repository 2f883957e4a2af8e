package daemon

import (
	"context"
	"sync"
	"time"

	"go.uber.org/zap"

	"srpd/initiator"
	"srpd/internal/engine"
	"srpd/internal/state"
)

// A stop waits this long for requests in hand, and as long again for the flush.
const stopTimeout = 5 * time.Second

// Stop answers the requests in hand and flushes. Kernel devices stay, and wait for the next daemon.
func (d *Daemon) Stop() {
	d.gate.close()
	d.workers.Wait()
	d.model.locks.awaitNone()
	d.gate.Lock()
	defer d.gate.Unlock()

	d.noteLeftSockets()
	s := &shutdown{model: d.model, store: d.store, log: d.log, unused: map[initiator.DiskID]bool{}}
	var all sync.WaitGroup
	inKernel := d.model.orphans()
	for id, dev := range d.model.devices {
		// The next daemon can see for itself who has a kernel device open.
		s.unused[id] = !inKernel[id].exist() && !d.model.inUse(id)
		all.Go(func() { s.quiesce(id, dev) })
	}
	if d.subnet == nil { // It never started, so it has nothing to leave.
		all.Wait()
		d.engine.Close(func(map[initiator.DiskID]engine.Remains) {})
	} else {
		all.Go(d.subnet.Close)
		all.Wait()
		_ = d.saver.round() // Its worker has logged a failure.
		d.engine.Close(s.handOver)
	}
	_ = d.store.Close()
}

// A shutdown is one call of Stop.
type shutdown struct {
	model  *model
	store  *state.Dir
	log    *zap.Logger
	unused map[initiator.DiskID]bool
}

func (s *shutdown) quiesce(id initiator.DiskID, dev device) {
	ctx, cancel := context.WithTimeout(context.Background(), stopTimeout)
	defer cancel()
	serving := s.model.engine.DiskStatus(id).State == initiator.DiskServing
	if !serving {
		cancel() // Waiting would only lengthen the pause.
	}
	if dev.export != nil {
		dev.export.Drain(ctx)
	}
	if st := s.model.engine.DiskStatus(id); serving && !st.Stored && (!st.ReadOnly || st.UnflushedBytes > 0) {
		ctx, cancel := context.WithTimeout(context.Background(), stopTimeout)
		defer cancel()
		if err := s.model.engine.Flush(ctx, id); err != nil {
			s.log.Warn("cannot flush", zap.String("disk", string(id)), zap.Error(err))
		}
	}
}

// handOver records the stop, for a daemon that finds no record of a disk, as after a reboot.
func (s *shutdown) handOver(remains map[initiator.DiskID]engine.Remains) {
	u := state.Unflushed{Disks: map[initiator.DiskID]state.Leftovers{}, Unused: s.unused}
	marks, kept := s.model.pendingMarks(), 0
	for id, r := range remains {
		if s.model.remembers(id) {
			u.Disks[id], marks[id] = state.Leftovers{Leftovers: r.Leftovers, Lost: r.Lost}, markOf(r.Lost, r.LossReason, r.Kept)
		}
		if r.Kept {
			kept++
		}
	}
	if err := s.store.SetMarks(marks); err != nil {
		s.log.Error("a loss may be forgotten", zap.Error(err))
	}
	if err := s.store.SaveUnflushed(u); err != nil {
		s.log.Warn("after a reboot, the next daemon cannot know that this one stopped cleanly, so it will fence", zap.Error(err))
	}
	if kept > 0 {
		s.log.Warn("some writes could not be flushed; they are kept for the next daemon, until a reboot", zap.Int("disks", kept))
	}
}
