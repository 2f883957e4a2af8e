package daemon

// A removal goes in rounds. Each looks at the model inside the gate. If every disk that has to go is
// claimed and flushed, it commits. Otherwise it leaves the gate, takes the next of those steps, and looks
// again, since anything may have changed meanwhile. Once it has committed, nothing stops it.

import (
	"context"
	"errors"
	"fmt"

	"go.uber.org/zap"

	"srpd/initiator"
	"srpd/internal/control"
)

var errInterrupted = errors.New("another command has taken the device by force")

// A remover ends paths, and the devices that no other path serves.
type remover struct {
	model      *model
	saver      *saver
	markWriter *markWriter
	log        *zap.Logger
}

// A removalRequest has the same cost for each selection, however many there are.
type removalRequest struct {
	mode removalMode
	// choose is called inside the gate, in every round.
	choose func(view) ([]selection, error)
	// afterwards may be nil. It alters the model for a selection that has gone, before the state is saved.
	afterwards func(*edit, selection)
}

// removeOne is for a request that chooses one selection, or none.
func (r *remover) removeOne(ctx context.Context, req removalRequest) (control.LogoutResult, error) {
	all, err := r.remove(ctx, req)
	if len(all) == 0 {
		return nothingRemoved(), err
	}
	return all[0].result, errors.Join(all[0].err, err)
}

// remove is for a caller outside the gate. It gives the outcome of each selection.
func (r *remover) remove(ctx context.Context, req removalRequest) ([]*removal, error) {
	ctx, cancel := r.model.gate.untilShut(ctx)
	defer cancel()
	for {
		b := r.newBatch(ctx, req)
		other, err := b.run()
		b.end()
		if b.committed {
			err = r.store(ctx)
		}
		b.awaitClosed()
		if other == nil {
			return b.removals, err
		}
		if req.mode == forced {
			other.interrupt()
		}
		select {
		case <-other.ended:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func (r *remover) store(ctx context.Context) error {
	_ = r.markWriter.await(ctx) // The markWriter sees to a failure.
	if err := r.saver.await(ctx); err != nil {
		return fmt.Errorf("logged out, but a restart may log in again until this is fixed: %w", err)
	}
	return nil
}

// A batch is one attempt at a request. It starts anew if it meets a disk that another has locked.
type batch struct {
	removalRequest
	remover *remover
	ctx     context.Context
	holder  *lockHolder

	disks       map[initiator.DiskID]*closingDisk
	removals    []*removal
	committed   bool
	awaitClosed func()
}

func (r *remover) newBatch(ctx context.Context, req removalRequest) *batch {
	ctx, interrupt := context.WithCancelCause(ctx)
	return &batch{
		removalRequest: req, remover: r, ctx: ctx, holder: newLockHolder(func() { interrupt(errInterrupted) }),
		disks: map[initiator.DiskID]*closingDisk{}, awaitClosed: func() {},
	}
}

func (b *batch) end() {
	for _, d := range b.disks {
		d.release()
	}
	b.remover.model.locks.unlock(b.holder)
	b.holder.interrupt()
}

func (b *batch) run() (other *lockHolder, _ error) {
	for {
		var next func()
		err := b.remover.model.gate.do(b.ctx, func() (err error) {
			next, other, err = b.round()
			return err
		})
		if errors.Is(err, context.Canceled) {
			err = context.Cause(b.ctx)
		}
		if next == nil {
			return other, err
		}
		next()
		if b.committed {
			return nil, nil
		}
	}
}

// round gives the next step, if there is one.
func (b *batch) round() (next func(), other *lockHolder, _ error) {
	m := b.remover.model
	v := m.view()
	selections, err := b.choose(v)
	if err != nil {
		return nil, nil, err
	}
	plan := v.planRemovals(selections, b.mode, b.obstacle)
	var going, unclaimed, unflushed []*closingDisk
	inKernel, listed := m.orphans(), map[initiator.DiskID]bool{}
	for _, r := range plan {
		for _, id := range r.disks {
			if r.err != nil || listed[id] {
				continue
			}
			listed[id] = true
			if other := m.locks.tryLock(id, b.holder); other != nil {
				return nil, other, nil
			}
			if b.disks[id] == nil {
				b.disks[id] = v.closingDisk(id, inKernel[id])
				unclaimed = append(unclaimed, b.disks[id])
			} else if !b.disks[id].flushed {
				unflushed = append(unflushed, b.disks[id])
			}
			going = append(going, b.disks[id])
		}
	}
	switch {
	case b.mode != forced && len(unclaimed) > 0:
		return func() { claimAll(b.ctx, unclaimed) }, nil, nil
	case b.mode != forced && len(unflushed) > 0:
		return func() { flushAll(b.ctx, m.engine, unflushed, flushTimeout) }, nil, nil
	}
	b.removals = plan
	return b.commit(going), nil, nil
}

func (b *batch) obstacle(id initiator.DiskID) error {
	if d := b.disks[id]; d != nil {
		return d.obstacle
	}
	return nil
}

// commit gives the last step, or nil if every selection has been refused.
func (b *batch) commit(going []*closingDisk) (last func()) {
	m := b.remover.model
	var paths []*path
	var granted []*removal
	for _, one := range b.removals {
		if one.err == nil {
			paths, granted = append(paths, one.selected.paths...), append(granted, one)
		}
	}
	if len(granted) == 0 {
		return nil
	}
	var ids []initiator.DiskID
	for _, d := range going {
		ids = append(ids, d.id)
	}
	m.update(func(e *edit) { e.beginRemoval(paths, ids, b.holder.ended) })
	b.committed = true
	reenter := m.gate.reserve()
	return func() {
		notes := b.unexportAll(going)
		reenter(func() {
			// A disk that has gained a path meanwhile is closed too. That path finds the LUN again, and it gets a new export.
			m.update(func(e *edit) {
				b.awaitClosed = e.disconnect(paths, ids)
				for _, one := range granted {
					b.describe(one, notes)
					if b.afterwards != nil {
						b.afterwards(e, one.selected)
					}
				}
			})
		})
	}
}

func (b *batch) unexportAll(going []*closingDisk) (notes map[initiator.DiskID][]string) {
	notes = map[initiator.DiskID][]string{}
	for _, d := range going {
		notes[d.id] = b.remover.unexport(d)
	}
	if b.mode == forced { // Its writers had to go first, or this flush would not be the last.
		flushAll(b.ctx, b.remover.model.engine, going, forcedFlushTimeout)
	}
	return notes
}

func (r *remover) unexport(d *closingDisk) (notes []string) {
	if d.export == nil {
		return nil
	}
	if err := d.export.Remove(); err != nil {
		notes = append(notes, err.Error())
	}
	r.model.removed.addDisk(d.diskNames)
	r.log.Info("removed "+d.name(), zap.String("disk", string(d.id)))
	return notes
}

func (b *batch) describe(r *removal, notes map[initiator.DiskID][]string) {
	out := &r.result
	for _, id := range r.disks {
		d := b.disks[id]
		out.Notes = append(out.Notes, notes[id]...)
		if d.obstacle != nil {
			out.Notes = append(out.Notes, d.obstacle.Error())
		}
		if d.export != nil {
			out.Devices = append(out.Devices, d.name())
		}
	}
	emptied := map[*target]bool{}
	for _, p := range r.selected.paths {
		out.Paths = append(out.Paths, p.name)
		if t := p.target; len(t.paths) == 0 && !emptied[t] {
			emptied[t], out.Targets = true, append(out.Targets, t.name)
		}
	}
	out.Modified = len(out.Paths)+len(out.Devices) > 0
}
