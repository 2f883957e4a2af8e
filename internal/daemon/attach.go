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
	var takeovers sync.WaitGroup
	for _, a := range all {
		if a.left.exist() {
			takeovers.Go(func() { r.attach(a) })
		}
	}
	takeovers.Wait()
	awaitKeys()
	for _, a := range all {
		if !a.left.exist() {
			r.attach(a)
		}
	}
}

// attach calls the driver outside the gate, under a lock on that disk alone.
func (r *reconciler) attach(a *attempt) {
	m, id := r.model, a.info.ID
	holder := newLockHolder(func() {})
	defer m.locks.unlock(holder)
	var disk *engine.Disk
	var request export.Request
	var reenter func(func())
	_ = m.gate.do(m.gate.life, func() error {
		if disk = r.beginAttach(a, holder); disk != nil {
			request, reenter = m.requestOf(a), m.gate.reserve()
		}
		return nil
	})
	if disk == nil {
		return
	}
	a.export, a.err = m.drivers[cmp.Or(a.kind, config.ExportDevice)].Attach(disk, request)
	if a.err == nil {
		r.log.Info("serving "+a.export.Path(), zap.String("disk", string(id)), zap.Bool("takeover", a.left.exist()))
	}
	reenter(func() {
		m.update(func(e *edit) { e.setAttachment(id, a.attachment) })
		if now := m.exportSettingsWith(a.alias); a.err == nil && now != request.Settings { // There has been a reload.
			a.err = a.export.Configure(now)
		}
	})
}

// beginAttach belongs inside the gate. It gives nil if the disk is not to be exported after all.
func (r *reconciler) beginAttach(a *attempt, holder *lockHolder) (disk *engine.Disk) {
	m, id := r.model, a.info.ID
	if !m.remembers(id) {
		a.err = nil
		return nil
	}
	if other := m.locks.tryLock(id, holder); other != nil {
		r.pokeAfter(other)
		return nil
	}
	if a.config != m.config { // A reload may have given it to another disk. The next round knows.
		a.alias = ""
	}
	if reason := m.withheld(a.info); reason != "" { // It was remembered before.
		a.err = errors.New(reason)
	}
	if a.err == nil {
		disk, a.err = m.engine.Disk(id)
	}
	pending := a.attachment
	pending.changing = disk != nil
	m.update(func(e *edit) { e.setAttachment(id, pending) })
	return disk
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
