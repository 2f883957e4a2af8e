package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"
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
	ctx, leave, err := d.gate.enter(ctx)
	if err != nil {
		return control.LogoutResult{}, err
	}
	defer leave()
	s, err := d.model.view().resolve(req.Target)
	if control.HasCode(err, control.CodeNotFound) && d.model.removed.has(req.Target) {
		return nothingRemoved(), nil
	}
	if err != nil {
		return control.LogoutResult{}, err
	}
	result, err := d.remove(ctx, s, mannerOf(req.Force))
	if err != nil {
		return result, err
	}
	d.model.removed.add(slices.Concat(result.Targets, result.Paths, []string{req.Target})...)
	noted := map[*target]bool{}
	for _, p := range s.paths {
		t := p.target
		d.model.update(func(e *edit) { e.blockAutoLogin(t.name) })
		if t.origin == control.OriginConfig && d.model.configured(p.spec) && !noted[t] {
			noted[t] = true
			result.Notes = append(result.Notes, t.name+" is in the config, and comes back at the next reload or restart")
		}
	}
	return result, nil
}

// A manner says what stops a removal.
type manner uint8

const (
	// A careful removal changes nothing if a device is in use, cannot be flushed, or would be left with
	// only dead paths.
	careful manner = iota
	// undoing is for the paths of a failed login, which no device had before.
	undoing
	forced
)

func mannerOf(force bool) manner {
	if force {
		return forced
	}
	return careful
}

// remove ends paths, and the devices that no other path serves. The caller is inside the gate.
func (p *parts) remove(ctx context.Context, s selection, m manner) (control.LogoutResult, error) {
	r := &removal{parts: p, selected: s, manner: m, result: nothingRemoved()}
	err := r.run(ctx)
	r.result.Modified = len(r.result.Paths)+len(r.result.Devices) > 0
	return r.result, err
}

func nothingRemoved() control.LogoutResult {
	return control.LogoutResult{Targets: []string{}, Paths: []string{}, Devices: []string{}, Notes: []string{}}
}

// A removal is one call of remove.
type removal struct {
	*parts
	selected selection
	manner   manner
	disks    []*closingDisk
	// neighbours says that a device was named, and that its targets have others.
	neighbours bool
	result     control.LogoutResult
}

// A closingDisk is one that is losing its last path.
type closingDisk struct {
	id initiator.DiskID
	device
	name    string
	names   diskNames
	release func() // Ends the claim on its export.
}

func (r *removal) run(ctx context.Context) error {
	if err := r.chooseDisks(); err != nil {
		return err
	}
	defer func() {
		for _, d := range r.disks {
			d.release()
		}
	}()
	// Writers that are still there have to go before the flush, or it would not be the last.
	if r.manner == forced {
		r.unexport()
	} else if err := r.claim(ctx); err != nil {
		return err
	}
	if err := r.flushAll(ctx); err != nil {
		return err
	}
	if r.manner != forced {
		r.unexport()
	}
	r.disconnect()
	_ = r.ledger.record()
	if err := r.save(); err != nil {
		r.reconciler.poke()
		return fmt.Errorf("logged out, but a restart may log in again until this is mended: %w", err)
	}
	return nil
}

func (r *removal) chooseDisks() error {
	v, s := r.model.view(), r.selected
	ids := v.disksOf(s.paths)
	if s.disk != "" && !slices.Contains(ids, s.disk) {
		ids = append(ids, s.disk)
	}
	r.neighbours = s.disk != "" && slices.ContainsFunc(ids, func(id initiator.DiskID) bool { return id != s.disk && v.remembers(id) })
	for _, id := range ids {
		d := &closingDisk{id: id, device: v.devices[id], name: string(id), names: v.namesOf(id), release: func() {}}
		if d.export != nil {
			d.name = d.export.Path()
		}
		switch {
		case v.goesWith(id, s.paths) || id == s.disk:
			r.disks = append(r.disks, d)
		case r.manner == careful && d.export != nil && v.needs(id, s.paths):
			return failure(control.CodeBusy, "%s would be left with no working path; %s", d.name, r.advice("use --force to go on"))
		}
	}
	return nil
}

// claim makes sure that nobody uses the disks, or can begin to.
func (r *removal) claim(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, flushTimeout)
	defer cancel()
	claims, ctx := errgroup.WithContext(ctx)
	claims.SetLimit(claimsAtOnce)
	inKernel := r.orphans()
	for _, d := range r.disks {
		claims.Go(func() error {
			if d.export == nil {
				if left := inKernel[d.id]; left.exist() && d.adopted {
					return &export.BusyError{Path: left.path(), Use: "not yet taken over, and may be in use"}
				}
				return nil
			}
			release, err := d.export.Claim(ctx)
			if err == nil {
				d.release = release
			}
			return err
		})
	}
	err := claims.Wait()
	if err == nil {
		return nil
	}
	if _, busy := errors.AsType[*export.BusyError](err); busy {
		return failure(control.CodeBusy, "%v; %s", err, r.advice("unmount or close it first, or use --force, which fails its I/O"))
	}
	return failure(control.CodeFailed, "%v; %s", err, r.advice("--force removes it all the same, and fails any I/O"))
}

// advice offers no --force to somebody who has named one device, and would lose others by it.
func (r *removal) advice(usual string) string {
	if r.neighbours {
		return fmt.Sprintf("a logout takes every device of the target, so to remove this one alone, use 'srpd detach %s'", r.selected.disk)
	}
	return usual
}

func (r *removal) flushAll(ctx context.Context) error {
	timeout := flushTimeout
	if r.manner == forced {
		timeout = forcedFlushTimeout
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	errs := make([]error, len(r.disks))
	var flushes sync.WaitGroup
	for i, d := range r.disks {
		flushes.Go(func() { errs[i] = r.flush(ctx, d) })
	}
	flushes.Wait()
	for _, err := range errs {
		if err != nil && r.manner != forced {
			return fmt.Errorf("%w; %s", err, r.advice("try again, or use --force"))
		} else if err != nil {
			r.result.Notes = append(r.result.Notes, err.Error())
		}
	}
	return nil
}

func (r *removal) flush(ctx context.Context, d *closingDisk) (err error) {
	st := r.engine.DiskStatus(d.id) // Not the view's, which is from before the last writer left.
	if st.State == initiator.DiskServing && (st.UnflushedBytes > 0 || d.export != nil && !st.ReadOnly) {
		err = r.engine.Flush(ctx, d.id)
		st = r.engine.DiskStatus(d.id)
	}
	switch {
	case st.Lost:
		err = fmt.Errorf("%w: %s; check the data, and run 'srpd acknowledge %s'", initiator.ErrLost, st.Loss.Reason, d.id)
	case err == nil && st.UnflushedBytes > 0:
		err = fmt.Errorf("it has %d unflushed bytes, and %s", st.UnflushedBytes, cmp.Or(st.Reason, "is still being written"))
	}
	if err != nil {
		return fmt.Errorf("cannot flush %s: %w", d.name, err)
	}
	return nil
}

func (r *removal) unexport() {
	for _, d := range r.disks {
		if d.export != nil {
			if err := d.export.Remove(); err != nil {
				r.result.Notes = append(r.result.Notes, err.Error())
			}
			r.result.Devices = append(r.result.Devices, d.name)
			r.model.removed.addDisk(d.names)
			r.log.Info("removed "+d.name, zap.String("disk", string(d.id)))
		}
	}
}

// disconnect closes every disk that has lost its export, even one that has gained a path meanwhile.
// That path finds the LUN again, and it gets a new export.
func (r *removal) disconnect() {
	var disks []initiator.DiskID
	for _, d := range r.disks {
		disks = append(disks, d.id)
	}
	var emptied []*target
	var wait func()
	r.model.update(func(e *edit) { emptied, wait = e.disconnect(r.selected.paths, disks) })
	for _, t := range emptied {
		r.result.Targets = append(r.result.Targets, t.name)
	}
	for _, p := range r.selected.paths {
		r.result.Paths = append(r.result.Paths, p.name)
	}
	wait()
}
