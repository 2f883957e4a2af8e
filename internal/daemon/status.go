package daemon

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/engine"
	"srpd/internal/export/blockdev"
	"srpd/internal/text"
	"srpd/transport"
)

var opNames = [...]string{
	initiator.OpRead: "read", initiator.OpWrite: "write", initiator.OpFlush: "flush",
	initiator.OpTrim: "trim", initiator.OpZero: "zero",
}

// Status implements control.Service. It stays outside the gate, so it answers during any other call.
func (d *Daemon) Status(context.Context) (control.Status, error) {
	if d.gate.life.Err() != nil {
		return control.Status{}, errStopping
	}
	s := control.Status{
		Version: d.opts.Version, Targets: []control.Target{}, Devices: []control.Device{},
		Discovered: []control.Discovered{}, Discovery: append([]control.DiscoveryPort{}, d.subnet.Ports()...),
	}
	if err := d.store.Err(); err != nil {
		s.StateError = text.Clean(err.Error())
	}
	if d.opts.MetricsErr != nil {
		s.MetricsError = errorText(d.opts.MetricsErr())
	}
	for _, l := range d.engine.Loops() {
		s.Loops = append(s.Loops, control.Loop{Name: l.Name, BusySeconds: l.Busy.Seconds()})
	}
	mounts := blockdev.Mounts(blockSysfs)
	specs := map[initiator.PortID][]initiator.Target{}
	var known []initiator.DiskID
	d.model.read(func() { known = slices.Collect(maps.Keys(d.model.devices)) })
	inKernel := d.model.drivers.orphans(known)
	d.model.inspect(func(v view) {
		s.Unserved = v.unserved(inKernel)
		s.Config, s.Detached = d.configs.status(v), []control.DetachedDisk{}
		for _, n := range v.detachedDisks() {
			s.Detached = append(s.Detached, control.DetachedDisk{ID: text.Clean(string(n.id)), WWID: n.wwid, Alias: n.alias})
		}
		s.AbsentLosses = []control.AbsentLoss{}
		for _, id := range slices.Sorted(maps.Keys(v.lossPending)) {
			s.AbsentLosses = append(s.AbsentLosses, control.AbsentLoss{ID: text.Clean(string(id)), Reason: v.lossPending[id]})
		}
		for _, t := range v.targets {
			s.Targets = append(s.Targets, v.describeTarget(t))
			for _, p := range t.paths {
				if !v.unused(p) {
					specs[p.spec.TargetID()] = append(specs[p.spec.TargetID()], p.spec)
				}
			}
		}
		for _, disk := range v.snapshot.Disks {
			if v.remembers(disk.ID) {
				s.Devices = append(s.Devices, v.describeDevice(disk, mounts))
			}
		}
	})
	for _, f := range d.subnet.Found() {
		s.Discovered = append(s.Discovered, control.Discovered{
			Name: f.Name, Spec: config.FormatTarget(f.Target), Port: f.Target.Address.Port.String(), Description: f.Description,
			LoggedIn: hasPath(specs[f.Target.TargetID()], f.Target),
		})
	}
	return s, nil
}

func (v view) describeTarget(t *target) control.Target {
	out := control.Target{Name: t.name, Origin: t.origin, Export: string(t.effective().Export), Paths: []control.Path{}}
	up, unused, disks, hint := 0, 0, 0, ""
	for _, p := range t.paths {
		st := v.snapshot.Session(p.session)
		described := control.Path{
			Name: p.name, Spec: config.FormatTarget(p.spec), Address: p.spec.Address.String(), State: string(st.State),
			TargetID: p.spec.TargetID().String(), Credits: st.Credits, InFlight: st.InFlight, Reconnects: st.Reconnects,
			Evictions: st.Evictions, Scanned: st.Scanned, RoundTripSeconds: st.RoundTrip.Seconds(), LUNs: []control.PathLUN{},
		}
		if v.unused(p) {
			described.State = control.PathUnused
			unused++
		}
		if st.Err != nil {
			described.LastError, described.LastErrorAt = text.Clean(st.Err.Error()), ago(st.ErrAge)
		}
		if st.Local != (transport.Endpoint{}) {
			described.Port, described.InitiatorID = st.Local.Port.String(), p.spec.InitiatorID(st.Local).String()
		}
		for _, lun := range st.Paths {
			described.LUNs = append(described.LUNs, v.describeLUN(lun))
			if lun.Disk != "" && lun.State != initiator.PathMissing || lun.State == initiator.PathUnconfirmed {
				disks++
			}
		}
		if st.State == initiator.SessionUp {
			if up++; st.Scanned && hint == "" {
				hint = noLUNsHint(p, st)
			}
		}
		out.Paths = append(out.Paths, described)
	}
	switch {
	case up == 0:
		out.State = control.TargetDown
	case disks == 0 && hint != "":
		out.State, out.Hint = control.TargetNoLUNs, hint
	case up+unused < len(t.paths):
		out.State = control.TargetDegraded
	default:
		out.State = control.TargetUp
	}
	return out
}

func noLUNsHint(p *path, st engine.SessionStatus) string {
	for _, lun := range st.Paths {
		if lun.State != initiator.PathMissing && lun.Reason != "" {
			return fmt.Sprintf("LUN %v cannot be used: %s", lun.LUN, lun.Reason)
		}
	}
	if luns := p.target.options.LUNs; len(luns) > 0 {
		return fmt.Sprintf("the target offers none of the LUNs %v that the config asks for", luns)
	}
	var names []string
	for _, n := range p.spec.ACLNames(st.Local) {
		names = append(names, fmt.Sprintf("%s for %s", n.Name, n.Target))
	}
	from := "GID " + st.Local.GID.Colons()
	if st.Local.IP.IsValid() {
		from += ", address " + st.Local.IP.String()
	}
	return fmt.Sprintf("the target has probably mapped no LUN to this host (%s); map one to the name %s", from, strings.Join(names, "; or "))
}

func (v view) describeLUN(st engine.LUNStatus) control.PathLUN {
	lun := control.PathLUN{
		LUN: uint64(st.LUN), Device: string(st.Disk), State: string(st.State), ALUA: string(st.Access), Reason: st.Reason,
		InFlight: st.InFlight, Fences: st.Fences, Requests: st.Requests, Bytes: st.Bytes, BusySeconds: st.Busy.Seconds(),
		Errors: st.Errors, OldestSeconds: st.Oldest.Seconds(),
	}
	if p := v.bySession[st.Session]; p != nil {
		lun.Target, lun.Path = p.target.name, p.name
		if st.State == initiator.PathUnconfirmed {
			lun.Reason = v.unconfirmedReason(p, st)
		}
	}
	if st.Disk != "" && v.isDetached(v.snapshot.Disk(st.Disk).Info) {
		lun.Device, lun.State, lun.Reason = "", control.LUNDetached, v.whyDetached(v.snapshot.Disk(st.Disk).Info)
	}
	return lun
}

func describeIO(s initiator.OpStats) control.IO {
	return control.IO{
		Requests: s.Requests, Bytes: s.Bytes, Errors: s.Errors, Seconds: s.Time.Seconds(), Latency: s.Latency[:],
		Retries: s.Retries, Delayed: s.Delayed,
	}
}

func ago(age time.Duration) time.Time { return time.Now().Add(-age).Round(time.Second) }

func (v view) describeDevice(st engine.DiskStatus, mounts map[string][]string) control.Device {
	out := control.Device{
		ID: string(st.ID), Reason: st.Reason, SizeBytes: st.SizeBytes, BlockBytes: st.BlockBytes,
		ReadOnly: st.ReadOnly, WriteCache: st.WriteCache, WWID: st.WWID, Vendor: st.Vendor, Model: st.Model, Serial: st.Serial,
		UnflushedBytes: st.UnflushedBytes, BufferBytes: st.BufferBytes, Replays: st.Replays,
		Mounts: []string{}, Paths: []control.PathLUN{}, IO: map[string]control.IO{}, State: control.DeviceUp,
		Sharing: sharingWord(st.Policy.Sharing), UnflushedWrites: st.Policy.Cache.String(), Fence: st.Policy.Fence.String(),
		Conflicts: st.Conflicts, Lost: st.Lost, LossReason: st.Loss.Reason,
	}
	out.Alias, out.Queued, out.Geometry = v.devices[st.ID].alias, st.Queued, control.Geometry(st.Geometry)
	if st.State == initiator.DiskHolding || st.State == initiator.DiskFailing {
		out.HeldSince = ago(st.HeldFor)
	}
	if st.Lost {
		out.LostAt = ago(st.LostFor)
	}
	if st.Twin {
		out.Twin = "another disk has the same serial and designators; " + initiator.TwinCure
	}
	for op, s := range st.Ops {
		out.IO[opNames[op]] = describeIO(s)
	}
	out.Flushes, out.FlushWait = describeIO(st.Flushes), describeIO(st.FlushWait)
	for _, lun := range st.Paths {
		p := v.bySession[lun.Session]
		if p == nil { // It is being logged out.
			continue
		}
		out.Paths = append(out.Paths, v.describeLUN(lun))
		out.InFlight += lun.InFlight
		out.OldestSeconds = max(out.OldestSeconds, lun.Oldest.Seconds())
		// A path that has never been up cannot say which LUNs it would have served.
		if !works(lun) || slices.ContainsFunc(p.target.paths, v.isDown) {
			out.State = control.DeviceDegraded
		}
	}
	out.PathsLost = v.pathsLost(st)
	switch st.State {
	case initiator.DiskHolding:
		out.State = control.DeviceHolding
	case initiator.DiskFailing, initiator.DiskClosed:
		out.State = control.DeviceFailing
	case initiator.DiskServing:
	}
	showReservation(&out, st.Reservation)
	switch dev := v.devices[st.ID]; {
	case dev.export != nil:
		out.Path, out.Export = dev.export.Path(), string(dev.kind)
		out.Mounts = append(out.Mounts, mounts[out.Path]...)
		showHealth(&out, dev.export)
		showDeviceSize(&out)
	case v.isDetached(st.Info):
		out.State, out.Reason, out.HeldSince = control.DeviceDetached, "'srpd attach "+out.ID+"' gives it a device", time.Time{}
		out.Alias = v.aliases()[st.ID]
	case dev.err != nil:
		out.State, out.Reason = control.DeviceFailing, text.Clean(dev.err.Error())
	}
	out.Warning = cmp.Or(out.Warning, v.keyWarning(st))
	return out
}

func (v view) isDown(p *path) bool {
	return p.stage == accepted && !v.snapshot.Session(p.session).Up && !v.unused(p)
}

func works(lun engine.LUNStatus) bool {
	return lun.State == initiator.PathUp || lun.State == initiator.PathChecking || lun.Access == initiator.AccessStandby
}

// pathsLost also counts a path of the disk's targets that is down, and has yet to say which LUNs it has.
func (v view) pathsLost(st engine.DiskStatus) int {
	var lost []*path
	count := func(p *path) {
		if !p.disabled && !slices.Contains(lost, p) {
			lost = append(lost, p)
		}
	}
	for _, lun := range st.Paths {
		p := v.bySession[lun.Session]
		if p == nil {
			continue
		}
		if !works(lun) {
			count(p)
		}
		for _, other := range p.target.paths {
			if v.isDown(other) {
				count(other)
			}
		}
	}
	return len(lost)
}

// showDeviceSize gives the size that programs see, which lags while the kernel has not resized the device.
func showDeviceSize(out *control.Device) {
	name, inKernel := strings.CutPrefix(out.Path, "/dev/")
	if !inKernel {
		return
	}
	size, _ := blockdev.Device{Name: name, Sysfs: blockSysfs}.SizeBytes()
	if size > 0 && size < out.SizeBytes {
		out.SizeBytes, out.LUNSizeBytes = size, out.SizeBytes
	}
}
