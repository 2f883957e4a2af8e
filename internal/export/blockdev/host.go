package blockdev

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/singleflight"

	"srpd/initiator"
	"srpd/internal/backoff"
	"srpd/internal/engine"
	"srpd/internal/export"
)

// readyGap is the pause between two looks at a device that is not ready.
var readyGap = backoff.Schedule{First: time.Millisecond, Limit: 50 * time.Millisecond}

// A Host is what the drivers of kernel devices share.
type Host struct {
	Sysfs string
	Log   *zap.Logger
	Names NamesDir

	agent    Agent
	censuses censusCache
}

// Delegate has the agent do a driver's job, which it passes as JSON to the function that RunAgent has for it.
func (h *Host) Delegate(kind DriverJob, request any) error {
	encoded, err := json.Marshal(request)
	if err != nil {
		return err
	}
	_, err = h.agent.do(context.Background(), job{Kind: jobDriver, Driver: kind, Request: encoded})
	return err
}

// Opened is a device that is being served.
type Opened struct {
	Device Device
	Fresh  bool // It has just been made, and not taken over.
}

// Keep names a disk for udev, has open make or take over its device, and looks after that until ctx ends.
func (h *Host) Keep(ctx context.Context, info initiator.Info, r export.Request, open func() (Opened, error)) (*Keeper, error) {
	// Before the device is made, so that udev's first look finds them. I/O does not wait for names.
	renamed, namesErr := h.Names.Write(info.Identity, r.Alias)
	o, err := open()
	if err != nil {
		return nil, err
	}
	log := h.Log.With(zap.String("device", o.Device.Path()))
	if renamed && !o.Fresh {
		namesErr = o.Device.Announce()
	}
	if namesErr != nil {
		log.Warn("the device may lack some of its links", zap.Error(namesErr))
	}
	want := deviceState{device: o.Device, readOnly: info.ReadOnly, optimalBytes: info.Geometry.OptimalIOBytes}
	if o.Fresh {
		want.connects = 1
	}
	k := &Keeper{keeper: newKeeper(&h.agent, log, want, info.ReadOnly || r.WasReadOnly), host: h, identity: info.Identity}
	go k.run(ctx)
	return k, nil
}

// A Keeper is the part of an export.Export that is the same for every kernel device. Device, Path,
// Protect and Replace never wait, so the loop may call them.
type Keeper struct {
	*keeper
	host     *Host
	identity initiator.Identity
	probes   singleflight.Group
}

// Device is the one that the disk has now.
func (k *Keeper) Device() Device {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.want.device
}

// Path is its node.
func (k *Keeper) Path() string { return k.Device().Path() }

// Protect says whether the disk is read-only.
func (k *Keeper) Protect(readOnly bool) { k.change(func(w *deviceState) { w.readOnly = readOnly }) }

// Replace gives the disk a new device, since another program has taken the last away. event says how.
func (k *Keeper) Replace(d Device, event string) {
	k.warn(zap.ErrorLevel, fmt.Sprintf("%s at %s, so whatever had %s open has lost its disk; close or unmount that, and use %s",
		event, time.Now().Format(time.DateTime), k.Path(), d.Path()))
	k.change(func(w *deviceState) { w.device, w.connects = d, w.connects+1 })
}

// Configure implements export.Export.
func (k *Keeper) Configure(s export.Settings) error {
	changed, err := k.host.Names.Write(k.identity, s.Alias)
	if changed {
		err = k.Device().Announce()
	}
	return err
}

// AwaitReady does export.Export's Ready. refresh brings the keeper up to date, on the loop. cannotGrow
// reports whether the device has to stay smaller than its disk.
func (k *Keeper) AwaitReady(ctx context.Context, disk *engine.Disk, refresh func(), cannotGrow func() bool) error {
	k.dropShownEvent()
	k.wake.Raise()
	for looks := 1; ; looks++ {
		var state initiator.DiskState
		var sizeBytes int64
		disk.Loop().Call(func() {
			refresh()
			state, _ = disk.State()
			sizeBytes = disk.Info().SizeBytes
		})
		if state != initiator.DiskServing {
			return nil // Its state says why.
		}
		settled, err := k.settled()
		if err != nil {
			return err
		}
		if settled {
			has, err := k.Device().SizeBytes()
			if err != nil || has >= sizeBytes || cannotGrow() {
				return err
			}
		}
		select {
		case <-time.After(readyGap.After(looks)):
		case <-ctx.Done():
			return fmt.Errorf("%s is not ready yet: %w", k.Path(), ctx.Err())
		}
	}
}

// Unprotect clears a read-only flag of the keeper's own. It comes after the end of Keep's context.
func (k *Keeper) Unprotect(ctx context.Context) {
	if <-k.done; k.protected {
		_ = k.agent.SetReadOnly(ctx, k.Device(), false)
	}
}

// Forget removes the disk's names. It comes after the end of Keep's context.
func (k *Keeper) Forget() {
	<-k.done
	k.host.Names.Remove(k.identity.ID)
}

// GrowthAdvice says how to get a device of the LUN's new size, where this one cannot be resized.
func (k *Keeper) GrowthAdvice() string {
	return fmt.Sprintf("unmount it, then run 'srpd detach %s' and 'srpd attach %[1]s'", k.identity.ID)
}

// CheckFit refuses an orphan whose users would misread the disk as it now is. blockBytes is 0 if it is unknown.
func CheckFit(path string, sizeBytes int64, blockBytes int, info initiator.Info) error {
	switch {
	case sizeBytes > info.SizeBytes:
		return fmt.Errorf("%s has %d bytes, but its LUN now has %d", path, sizeBytes, info.SizeBytes)
	case sizeBytes > 0 && blockBytes != 0 && blockBytes != info.BlockBytes:
		return fmt.Errorf("%s has blocks of %d bytes, but its LUN now has blocks of %d", path, blockBytes, info.BlockBytes)
	}
	return nil
}
