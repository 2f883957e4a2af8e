package daemon

import (
	"cmp"
	"fmt"

	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/export/blockdev"
)

// result describes what the login has found, with what its user should know.
func (l *login) result() (r control.LoginResult) {
	mounts := blockdev.Mounts(blockSysfs)
	r.Devices = []control.Device{}
	waits := false
	l.model.inspect(func(v view) {
		r.Target = v.describeTarget(l.paths[0].target)
		for _, id := range v.disksOf(l.paths) {
			st := v.snapshot.Disk(id)
			if reason := v.withheld(st.Info); reason != "" {
				l.notes = append(l.notes, fmt.Sprintf("%s %s gets no device: %s", st.Vendor, st.Model, reason))
				continue
			}
			if v.isDetached(st.Info) {
				l.notes = append(l.notes, fmt.Sprintf("%s %s is detached; 'srpd attach %s' gives it a device", st.Vendor, st.Model, id))
				continue
			}
			dev := v.describeDevice(st, mounts)
			if dev.State == control.DeviceHolding || dev.State == control.DeviceFailing || dev.State == control.DevicePreempted {
				l.notes = append(l.notes, fmt.Sprintf("%s is %s: %s", cmp.Or(dev.Path, dev.ID), dev.State, dev.Reason))
			}
			if dev.Path == "" {
				continue
			}
			r.Devices = append(r.Devices, dev)
			o, _ := v.optionsOf(id)
			waits = waits || st.WriteCache && !st.ReadOnly && o.Sharing == "" && o.Unflushed == 0
			if dev.Twin != "" {
				l.notes = append(l.notes, dev.Path+": "+dev.Twin)
			}
			if dev.Warning != "" {
				l.notes = append(l.notes, dev.Path+": "+dev.Warning)
			}
			if st.Fingerprint == "" {
				l.notes = append(l.notes, dev.Path+" has no serial or WWID, so each path to it becomes a device of its own; "+
					"give the LUN a serial (LIO: wwn/vpd_unit_serial)")
			}
			if l.export != "" && dev.Export != string(l.export) {
				l.notes = append(l.notes, fmt.Sprintf("%s was already exported as a %s, by another path", dev.Path, dev.Export))
			}
		}
		for _, p := range l.paths {
			for _, lun := range v.snapshot.Session(p.session).Paths {
				if lun.State == initiator.PathUnconfirmed {
					l.notes = append(l.notes, fmt.Sprintf("LUN %v on %s is unconfirmed: %s", lun.LUN, p.name, v.unconfirmedReason(p, lun)))
				}
				if lun.State == initiator.PathRefused || lun.State == initiator.PathNotReady && lun.Disk == "" {
					l.notes = append(l.notes, fmt.Sprintf("LUN %v on %s is not used: %s", lun.LUN, p.name, lun.Reason))
				}
			}
		}
	})
	if waits {
		cure := fmt.Sprintf("run 'srpd login %s --sharing exclusive'", r.Target.Name)
		if r.Target.Origin == control.OriginConfig {
			cure = `set sharing = "exclusive"`
		}
		l.notes = append(l.notes, "each write waits for a flush of the target's cache, which slows direct writes that come one at a time; "+
			"if no other host ever writes here, "+cure)
	}
	r.Modified, r.Notes = l.modified, l.notes
	return r
}
