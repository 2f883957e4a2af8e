package initiator

import (
	"sync"

	"srpd/initiator/internal/durable"
	"srpd/initiator/internal/env"
	"srpd/initiator/internal/holes"
	"srpd/initiator/internal/identity"
	"srpd/initiator/internal/path"
	"srpd/initiator/internal/queue"
	"srpd/initiator/internal/reservation"
)

// A Disk is one LUN over all its paths. It wires its parts together (wiring.go) and runs its recovery
// (recovery.go). Every other rule belongs to a part.
type Disk struct {
	in     *Initiator
	g      *path.Group
	queue  *queue.Queue
	store  *durable.Store
	member *identity.Member
	keys   *reservation.Host
	holes  *holes.Finder

	// partial makes WriteAt of part of a block atomic.
	partial sync.RWMutex
}

// newDisk is followed by the binding of its paths, and then by store.Resume.
func (in *Initiator) newDisk(info Info, settings Settings) *Disk {
	d := &Disk{in: in}
	w := wiring{d}
	d.g = path.NewGroup(&in.env, info, settings.WithDefaults().Policy(), w, d.step, func(level Level, message string) {
		in.log(Event{level, nil, d, message})
	})
	d.keys = reservation.New(d.g, w, in.registrations[info.ID])
	delete(in.registrations, info.ID)
	d.store = durable.New(durable.Config{
		Group: d.g, Keys: d.keys, File: in.opts.Record(info.ID), Budget: &in.budget, LogBytes: in.opts.DiskBytes * 2 / 3, InUse: w.inUse,
	}, func(store queue.Store) *queue.Queue {
		d.queue = queue.New(d.g, w, store, d.keys, in.opts.DiskBytes)
		return d.queue
	})
	d.member = in.registry.Add(d.g, w, d.store.SampleMemory())
	d.holes = holes.New(d.g, w)
	if former := in.unfenced[info.ID]; former != nil {
		delete(in.unfenced, info.ID)
		d.store.Fence.Succeed(former)
	}
	in.disks = append(in.disks, d)
	in.byID[info.ID] = d
	in.keepTicking()
	return d
}

// foundDisk implements identity.OpenDisk.
func (in *Initiator) foundDisk(info Info, p *path.Path) {
	d := in.newDisk(info, Settings{})
	d.member.Bind(p)
	p.Logf(env.Info, "found LUN %v: %d bytes in blocks of %d", p.LUN, info.SizeBytes, info.BlockBytes)
	d.store.Resume(Leftovers{Fenced: true, Tracked: true})
}

// Info describes the disk as it is now. Its identity never changes, and its size never shrinks.
func (d *Disk) Info() Info { return d.g.Info }

// NewRequest returns an idle request. It needs no closing.
func (d *Disk) NewRequest(w Waiter) *Request { return d.queue.NewRequest(w) }

// Flush has the target store what was answered early, for the caller's own sake. Unlike a request, it
// does not report a loss that is already known.
func (d *Disk) Flush(done func(error)) { d.store.Flush(done) }

// Extents describes a range of whole blocks, from its start. It may stop short of the end. done is
// never called from inside it, nor at all after an error.
func (d *Disk) Extents(offset, length int64, done func([]Extent)) error {
	if !d.g.HoldsBlocks(offset, length) {
		return ErrInvalid
	}
	d.holes.Ask(offset, length, done)
	return nil
}

// Starved reports whether requests are waiting for buffers that this disk's requests may hold: its
// own, or those of another disk that finds the pool empty.
func (d *Disk) Starved() bool {
	return d.queue.Starving() || d.in.poolWanted && d.queue.Memory().Bytes() > 0
}

// RecordLoss makes flushes fail, for a loss that the caller knows of.
func (d *Disk) RecordLoss(reason string) { d.store.Lose(reason) }

// AcknowledgeLoss lets flushes succeed again.
func (d *Disk) AcknowledgeLoss() { d.store.AcknowledgeLoss() }

// Accept takes a LUN for this disk: a path that it has refused, for its name or its data, or an
// unconfirmed LUN of its name. A nil session means the only such LUN, by all its paths. With none, Accept
// forgets that the disk was told apart from twins, so that the next login decides anew.
func (d *Disk) Accept(s *Session, lun LUN) error {
	if s == nil {
		return d.member.Accept(nil, lun)
	}
	return d.member.Accept(s.table, lun)
}

// Close gives the disk up without a flush; requests fail with ErrClosed. Its sessions will find the
// LUN again unless they are closed too.
func (d *Disk) Close() {
	if d.g.Closed {
		return
	}
	in, id := d.in, d.g.Info.ID
	if d.store.Fence.Unfenced() {
		in.unfenced[id] = &d.store.Fence
	}
	d.queue.Memory().Close()
	d.g.Close()
	if d.keys.Close() {
		in.registrations[id] = d.keys.Registration
	}
	d.member.Close()
	d.closeRecord(true)
	d.queue.Memory().Shrink(0)
	in.disks = env.Without(in.disks, d)
	delete(in.byID, id)
}

func (d *Disk) closeRecord(remove bool) {
	d.member.Samples().Close()
	d.store.CloseRecord(remove)
}
