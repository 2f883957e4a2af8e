package daemon

// A host that was fenced may still have its old mount, whose next write would destroy what its peer has
// written since. Pacemaker unfences by itself, with no reboot, so the daemon has to refuse.

import (
	"context"
	"errors"
	"time"

	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/engine"
	"srpd/internal/export"
)

// promptly is how soon a call has to find its key gone, for the preemption to count as older than the call.
const promptly = time.Second

// registerKey lets a preempted device back in only while nothing has it open.
func (rs *reservations) registerKey(ctx context.Context, id initiator.DiskID, key initiator.Key) (initiator.Reservations, error) {
	if rs.model.engine.DiskStatus(id).Reservation.State != initiator.KeyPreempted {
		began := time.Now()
		seen, err := rs.register(ctx, id, key, engine.RegisterUnlessPreempted(key))
		if !errors.Is(err, initiator.ErrPreempted) || time.Since(began) > promptly {
			return seen, err
		}
	}
	release, err := rs.claimPreempted(ctx, id)
	if err != nil {
		return initiator.Reservations{}, err
	}
	defer release()
	return rs.register(ctx, id, key, engine.Register(key))
}

// checkUnregister closes the other way back: a device with no key is not preempted, and may register.
func (rs *reservations) checkUnregister(ctx context.Context, id initiator.DiskID) error {
	if _, err := rs.model.engine.Begin(id, engine.ReadReservations).Wait(ctx); ctx.Err() != nil {
		return err
	}
	if rs.model.engine.DiskStatus(id).Reservation.State != initiator.KeyPreempted {
		return nil
	}
	release, err := rs.claimPreempted(ctx, id)
	if err == nil {
		release()
	}
	return err
}

// claimPreempted fails unless it is certain that nothing has the device open.
func (rs *reservations) claimPreempted(ctx context.Context, id initiator.DiskID) (release func(), err error) {
	holder := newLockHolder(func() {})
	if rs.model.locks.tryLock(id, holder) != nil {
		return nil, failure(control.CodeBusy, "another command is at work on the device; try again")
	}
	endClaim := func() {}
	release = func() {
		endClaim()
		rs.model.locks.unlock(holder)
	}
	var dev device
	rs.model.read(func() { dev = rs.model.devices[id] })
	ctx, cancel := context.WithTimeout(ctx, settleTimeout)
	defer cancel()
	switch {
	case dev.export != nil:
		var end func()
		if end, err = dev.export.Claim(ctx); err == nil {
			endClaim = end
		}
	case dev.wasInKernel:
		err = &export.BusyError{Path: string(id), Use: "not yet taken over, and may be in use"}
	}
	if err != nil {
		release()
		return nil, failure(control.CodeBusy, "%v, and this host was fenced: another may have written the disk since, and a write "+
			"from here could destroy that; unmount or close it, or reboot", err)
	}
	return release, nil
}
