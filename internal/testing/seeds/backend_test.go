package seeds

// Faults of what is behind a LUN. Any request may fail for them, but none may succeed falsely.

import sim "srpd/internal/testing/simtarget"

func (w *world) spoilBlocks() {
	if w.impostors {
		return // A block that cannot be read does not differ.
	}
	v := w.volume("bad blocks")
	first := w.rand.IntN(pick(w, 4, len(v.blocks)))
	v.lun.Damage(int64(first*v.blockBytes), int64((1+w.rand.IntN(3))*v.blockBytes), pick(w, sim.Unreadable, sim.Unwritable, sim.Unreadable|sim.Unwritable))
	v.hurt, v.writeBackFails = true, true
	if v.aborted {
		v.lun.Mend()
	}
	w.briefly(v.lun.Mend)
}

func (w *world) failWriteBack() {
	if v := w.volume("failed write-back"); !v.aborted {
		v.lun.FailWriteBack()
		v.hurt, v.writeBackFails = true, true
	}
}

// noteAbort ends failed write-backs for a host that keeps no writes: it may no longer listen for the one report of them.
func (v *volume) noteAbort() {
	if !v.aborted && v.writeBackFails {
		v.lun.Mend()
		v.excuseAll()
	}
	v.aborted = true
}

func (w *world) fillPool() {
	v := w.volume("full pool")
	v.lun.Fill()
	v.hurt = true
	w.briefly(v.lun.Mend)
}

func (w *world) killHead() {
	if w.impostors {
		return // A block that cannot be read does not differ.
	}
	p := w.port("dead head")
	p.SetBackendDead(true)
	for _, v := range w.volumes {
		v.hurt = true
	}
	w.briefly(func() { p.SetBackendDead(false) })
}
