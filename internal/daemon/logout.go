package daemon

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/export"
)

const (
	flushTimeout       = time.Minute
	forcedFlushTimeout = 5 * time.Second
	// claimsAtOnce bounds the scans for users of a target with many LUNs.
	claimsAtOnce = 16
)

// Logout implements control.Service.
func (d *Daemon) Logout(ctx context.Context, req control.LogoutRequest) (control.LogoutResult, error) {
	ctx, unlock, err := d.lock(ctx)
	if err != nil {
		return control.LogoutResult{}, err
	}
	defer unlock()
	var s selection
	d.loop.Call(func() { s, err = d.resolve(req.Target) })
	if err != nil {
		return control.LogoutResult{}, err
	}
	result, err := d.remove(ctx, s, req.Force)
	if err != nil {
		return result, err
	}
	noted := map[*target]bool{}
	for _, p := range s.paths {
		t := p.target
		d.loop.Call(func() { d.shunned[t.name] = true })
		if t.origin == control.OriginConfig && d.configured(p.spec) && !noted[t] {
			noted[t] = true
			result.Notes = append(result.Notes, t.name+" is in the config, and comes back at the next reload or restart")
		}
	}
	return result, nil
}

// A leaver is a disk that is losing its last path.
type leaver struct {
	disk    *initiator.Disk
	name    string
	export  export.Export // May be nil.
	release func()
}

// remove ends paths, and the devices that no other path serves. Unless forced, it changes nothing
// if one of those is in use or cannot be flushed. The caller holds change.
func (d *Daemon) remove(ctx context.Context, s selection, force bool) (control.LogoutResult, error) {
	result := control.LogoutResult{Targets: []string{}, Paths: []string{}, Devices: []string{}, Notes: []string{}}
	var leavers []*leaver
	var err error
	d.loop.Call(func() { leavers, err = d.leavers(s, force) })
	if err != nil {
		return result, err
	}
	defer func() {
		for _, l := range leavers {
			l.release()
		}
	}()
	// Writers that are still there have to go before the flush, or it would not be the last.
	if force {
		d.unexport(leavers, &result)
	} else if err := d.claim(ctx, leavers); err != nil {
		return result, err
	}
	if err := d.flushAll(ctx, leavers, force, &result); err != nil {
		return result, err
	}
	if !force {
		d.unexport(leavers, &result)
	}

	var closing sync.WaitGroup
	d.loop.Call(func() {
		// A disk may have been found since the leavers were chosen.
		late, _ := d.leavers(s, true)
		for _, l := range late {
			d.close(l.disk)
		}
		for _, p := range s.paths {
			closing.Add(1)
			p.session.Close(closing.Done)
			delete(d.bySession, p.session)
			if d.disown(p); len(p.target.paths) == 0 {
				result.Targets = append(result.Targets, p.target.name)
			}
			result.Paths = append(result.Paths, p.name)
		}
	})
	closing.Wait()
	if err := d.save(); err != nil {
		d.poke()
		return result, fmt.Errorf("logged out, but a restart may log in again until this is mended: %w", err)
	}
	return result, nil
}

// leavers runs on the loop. Unless forced, it refuses to leave a device with only dead paths.
func (d *Daemon) leavers(s selection, force bool) ([]*leaver, error) {
	disks := disksOf(s.paths)
	if s.disk != nil && !slices.Contains(disks, s.disk) {
		disks = append(disks, s.disk)
	}
	var all []*leaver
	for _, disk := range disks {
		l := &leaver{disk: disk, name: string(disk.Info().ID), release: func() {}}
		dev := d.devices[disk]
		if dev != nil && dev.export != nil {
			l.export, l.name = dev.export, dev.export.Path()
		}
		stays := slices.ContainsFunc(d.pathsOf(disk), func(p *path) bool { return !slices.Contains(s.paths, p) })
		switch {
		case !stays || disk == s.disk:
			all = append(all, l)
		case !force && l.export != nil && d.needs(disk, s.paths):
			return nil, failure(control.CodeBusy, "%s would be left with no working path; use --force to go on", l.name)
		}
	}
	return all, nil
}

// needs reports whether paths include all of a disk's working ones. It runs on the loop.
func (d *Daemon) needs(disk *initiator.Disk, paths []*path) (needed bool) {
	for _, lun := range disk.Status().Paths {
		if p := d.bySession[lun.Session]; p != nil && !p.disabled && lun.State == initiator.PathUp {
			if !slices.Contains(paths, p) {
				return false
			}
			needed = true
		}
	}
	return needed
}

func (d *Daemon) unexport(leavers []*leaver, result *control.LogoutResult) {
	for _, l := range leavers {
		if l.export != nil {
			if err := l.export.Remove(); err != nil {
				result.Notes = append(result.Notes, err.Error())
			}
			result.Devices = append(result.Devices, l.name)
			d.log.Info("removed " + l.name)
		}
	}
}

// claim makes sure that nobody uses the leavers, or can begin to.
func (d *Daemon) claim(ctx context.Context, leavers []*leaver) error {
	ctx, cancel := context.WithTimeout(ctx, flushTimeout)
	defer cancel()
	claims, ctx := errgroup.WithContext(ctx)
	claims.SetLimit(claimsAtOnce)
	inKernel := d.host.KernelDevices()
	for _, l := range leavers {
		claims.Go(func() error {
			if l.export == nil {
				if left := inKernel[initiator.DiskID(l.name)]; len(left) > 0 && d.devices[l.disk] != nil && d.devices[l.disk].adopted {
					return &export.BusyError{Path: left[0].Path(), Use: "not yet taken over, and may be in use"}
				}
				return nil
			}
			release, err := l.export.Claim(ctx)
			if err == nil {
				l.release = release
			}
			return err
		})
	}
	err := claims.Wait()
	if err == nil {
		return nil
	}
	code := control.CodeFailed
	if _, busy := errors.AsType[*export.BusyError](err); busy {
		code = control.CodeBusy
	}
	return failure(code, "%v; unmount or close it first, or use --force, which fails its I/O", err)
}

func (d *Daemon) flushAll(ctx context.Context, leavers []*leaver, force bool, result *control.LogoutResult) error {
	timeout := flushTimeout
	if force {
		timeout = forcedFlushTimeout
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	errs := make([]error, len(leavers))
	var flushes sync.WaitGroup
	for i, l := range leavers {
		flushes.Go(func() { errs[i] = d.flushLeaver(ctx, l) })
	}
	flushes.Wait()
	for _, err := range errs {
		if err != nil && !force {
			return fmt.Errorf("%w; try again, or use --force", err)
		} else if err != nil {
			result.Notes = append(result.Notes, err.Error())
		}
	}
	return nil
}

func (d *Daemon) flushLeaver(ctx context.Context, l *leaver) (err error) {
	var st initiator.DiskStatus
	d.loop.Call(func() { st = l.disk.Status() })
	switch owed := st.UnflushedBytes > 0 || st.Lost; {
	case st.State == initiator.DiskServing && (owed || l.export != nil && !st.ReadOnly):
		err = d.flush(ctx, l.disk, false)
	case st.UnflushedBytes > 0:
		err = fmt.Errorf("it has %d unflushed bytes, and %s", st.UnflushedBytes, st.Reason)
	case st.Lost:
		err = initiator.ErrLost
	}
	if err != nil {
		return fmt.Errorf("cannot flush %s: %w", l.name, err)
	}
	return nil
}
