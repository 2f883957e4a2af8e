package daemon

import (
	"context"
	"sync"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/export"
)

// An attempt is one try at exporting a disk.
type attempt struct {
	unexported
	left orphans
	attachment
}

// attachAll takes devices over all at once, since each has I/O waiting. New exports wait for their
// keys, and follow one by one, so that their numbers are in LUN order.
func (r *reconciler) attachAll(all []*attempt, awaitKeys func()) {
	try := func(a *attempt) { a.export, a.err = r.attach(a.unexported, a.kind, a.left) }
	var takeovers sync.WaitGroup
	for _, a := range all {
		if a.left.exist() {
			takeovers.Go(func() { try(a) })
		}
	}
	takeovers.Wait()
	awaitKeys()
	for _, a := range all {
		if !a.left.exist() {
			try(a)
		}
	}
}

// awaited reports whether an export is due before its disk has been reached. The clients of an earlier
// daemon's socket give up if it stays away.
func (r *reconciler) awaited(u unexported) bool {
	return u.options.Export == config.ExportSocket && r.model.devices[u.info.ID].adopted
}

// forgetProvisional forgets disks that are known to be gone, and whose export was only made from their
// record and has no user. The caller is inside the gate.
func (m *model) forgetProvisional() {
	now, cancel := context.WithCancel(context.Background())
	cancel()
	holder := newLockHolder(func() {})
	defer m.locks.unlock(holder)
	var ids []initiator.DiskID
	claimed := map[initiator.DiskID]export.Export{}
	for id, dev := range m.devices {
		if e, ok := dev.export.(export.Provisional); !ok || !e.Provisional() || m.locks.tryLock(id, holder) != nil {
			continue
		}
		if release, err := dev.export.Claim(now); err == nil {
			defer release()
			ids, claimed[id] = append(ids, id), dev.export
		}
	}
	m.update(func(e *edit) { e.forgetGone(ids) })
	for id, e := range claimed {
		if !m.remembers(id) {
			_ = e.Remove() // A file that is left refuses connections.
		}
	}
}
