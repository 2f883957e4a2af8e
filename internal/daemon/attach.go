package daemon

import (
	"cmp"
	"context"
	"errors"
	"sync"

	"go.uber.org/zap"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/engine"
	"srpd/internal/export"
)

// An attempt is one try at exporting a disk.
type attempt struct {
	info initiator.Info
	left orphans
	// adopted is the device's, and config the one that gave the alias.
	adopted bool
	config  *config.Config
	attachment
}

// planAttempts belongs inside the gate. It leaves out the disks that must first be reached.
func (m *model) planAttempts(due []unexported) (all []*attempt) {
	if len(due) == 0 {
		return nil
	}
	inKernel := m.orphans()
	for _, u := range due {
		dev := m.devices[u.info.ID]
		a := &attempt{u.info, inKernel[u.info.ID], dev.adopted, m.config, attachment{kind: cmp.Or(u.options.Export, dev.kind), alias: u.alias}}
		// The clients of an earlier daemon's socket give up if it stays away.
		awaited := u.options.Export == config.ExportSocket && dev.adopted
		if a.left.exist() {
			a.kind = a.left.kind
		} else if !u.serving && !awaited {
			continue
		}
		all = append(all, a)
	}
	return all
}

// attachAll takes devices over all at once, since each has I/O waiting. New exports wait for their
// keys, and follow one by one, so that their numbers are in LUN order.
func (r *reconciler) attachAll(all []*attempt, awaitKeys func()) {
	var takeovers, fresh []*attempt
	for _, a := range all {
		if a.left.exist() {
			takeovers = append(takeovers, a)
		} else {
			fresh = append(fresh, a)
		}
	}
	r.attach(takeovers...)
	awaitKeys()
	for _, a := range fresh {
		r.attach(a)
	}
}

// attach enters the gate once for all its disks, so that none waits for another's turn. It calls the
// drivers outside it, each under a lock on that disk alone.
func (r *reconciler) attach(all ...*attempt) {
	m := r.model
	var running sync.WaitGroup
	_ = m.gate.do(m.gate.life, func() error {
		for _, a := range all {
			holder := newLockHolder(func() {})
			if !r.beginAttach(a, holder) {
				m.locks.unlock(holder)
				continue
			}
			request, reenter := m.requestOf(a), m.gate.reserve()
			running.Go(func() {
				defer m.locks.unlock(holder)
				r.callDriver(a, request)
				reenter(func() { m.endAttach(a, request) })
			})
		}
		return nil
	})
	running.Wait()
}

// beginAttach belongs inside the gate. It reports whether the disk is still to be exported.
func (r *reconciler) beginAttach(a *attempt, holder *lockHolder) bool {
	m, id := r.model, a.info.ID
	if !m.remembers(id) {
		a.err = nil
		return false
	}
	if other := m.locks.tryLock(id, holder); other != nil {
		r.pokeAfter(other)
		return false
	}
	if a.config != m.config { // A reload may have given it to another disk. The next round knows.
		a.alias = ""
	}
	if reason := m.withheld(a.info); reason != "" { // It was remembered before.
		a.err = errors.New(reason)
	}
	pending := a.attachment
	pending.changing = a.err == nil
	m.update(func(e *edit) { e.setAttachment(id, pending) })
	return pending.changing
}

func (r *reconciler) callDriver(a *attempt, request export.Request) {
	var disk *engine.Disk
	if disk, a.err = r.model.engine.Disk(a.info.ID); a.err != nil {
		return
	}
	if a.export, a.err = r.model.drivers[cmp.Or(a.kind, config.ExportDevice)].Attach(disk, request); a.err == nil {
		r.log.Info("serving "+a.export.Path(), zap.String("disk", string(a.info.ID)), zap.Bool("takeover", a.left.exist()))
	}
}

// endAttach belongs inside the gate.
func (m *model) endAttach(a *attempt, request export.Request) {
	m.update(func(e *edit) { e.setAttachment(a.info.ID, a.attachment) })
	if now := m.exportSettingsWith(a.alias); a.err == nil && now != request.Settings { // There has been a reload.
		a.err = a.export.Configure(now)
	}
}

// pokeAfter is for a disk that another operation has locked, and may yet leave as it is.
func (r *reconciler) pokeAfter(other *lockHolder) {
	go func() {
		<-other.ended
		r.poke()
	}()
}

func (m *model) requestOf(a *attempt) export.Request {
	return export.Request{
		Settings: m.exportSettingsWith(a.alias), Orphans: a.left.devices, WasReadOnly: m.devices[a.info.ID].wasReadOnly,
		// If so, the state file has been lost, or belongs to another daemon.
		FenceOnTakeover: a.left.exist() && !a.adopted,
	}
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
