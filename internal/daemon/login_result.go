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
	undecided := false
	l.model.inspect(func(v view) {
		r.Target = v.describeTarget(l.paths[0].target)
		for _, id := range v.disksOf(l.paths) {
			st := v.snapshot.Disk(id)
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
			undecided = undecided || st.WriteCache && !st.ReadOnly && st.Policy.Cache == initiator.CacheReadBack
			if dev.Twin != "" {
				l.notes = append(l.notes, dev.Path+": "+dev.Twin)
			}
			if dev.Warning != "" {
				l.notes = append(l.notes, dev.Path+": "+dev.Warning)
			}
			if o, _ := v.optionsOf(id); st.Fingerprint == "" && !o.ResumeUnidentified {
				l.notes = append(l.notes, dev.Path+" has no serial or WWID, so it gets no second path, and will not resume after an outage or "+
					"a restart of srpd; give the LUN a serial (LIO: wwn/vpd_unit_serial), or set resume_unidentified")
			}
			if l.export != "" && dev.Export != string(l.export) {
				l.notes = append(l.notes, fmt.Sprintf("%s was already exported as a %s, by another path", dev.Path, dev.Export))
			}
		}
		for _, p := range l.paths {
			for _, lun := range v.snapshot.Session(p.session).Paths {
				if lun.State == initiator.PathRefused || lun.State == initiator.PathNotReady && lun.Disk == "" {
					l.notes = append(l.notes, fmt.Sprintf("LUN %v on %s is not used: %s", lun.LUN, p.name, lun.Reason))
				}
			}
		}
	})
	if undecided {
		l.notes = append(l.notes, `the target caches writes, so it matters who else writes here: set sharing to "exclusive" if no other host `+
			`ever does, or to "shared" (srpd login --sharing)`)
	}
	r.Modified, r.Notes = l.modified, l.notes
	return r
}
