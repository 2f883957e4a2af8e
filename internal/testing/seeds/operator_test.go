package seeds

// What an operator, or the kernel, does to srpd itself.

import (
	"hash/crc32"
	"slices"
	"strings"
	"time"

	"srpd/initiator"
)

// session returns the session of a port, unless it is being replaced.
func (w *world) session(event string) (int, *initiator.Session) {
	i := w.port(event).Index()
	if w.in == nil || w.weather.churning[i] {
		return i, nil
	}
	return i, w.sessions[i]
}

func (w *world) rescan() {
	if _, s := w.session("rescan"); s != nil {
		s.Rescan()
	}
}

func (w *world) maintain() {
	if i, s := w.session("disabled"); s != nil {
		s.SetEnabled(false)
		w.briefly(func() { w.enable(i) })
	}
}

func (w *world) enable(port int) {
	if w.in != nil && !w.weather.churning[port] {
		w.note("port %d: enabled", port)
		w.sessions[port].SetEnabled(true)
	}
}

// replaceSession logs out of a port and in again. The first session stays, and so do the disks.
func (w *world) replaceSession() {
	i, s := w.session("session replaced")
	if s == nil || i == 0 {
		return
	}
	in := w.in
	w.weather.churning[i] = true
	s.Close(func() {
		if w.in == in {
			w.weather.churning[i] = false
			w.sessions[i] = in.Connect(w.specs[i], w.settings)
		}
	})
}

func (w *world) upgrade() { w.takeOver(true) }
func (w *world) crash()   { w.takeOver(false) }

func (w *world) takeOver(orderly bool) {
	if w.in == nil {
		return
	}
	w.note("fault: srpd ends, orderly=%v", orderly)
	infos, left := make([]initiator.Info, len(w.volumes)), make([]initiator.Leftovers, len(w.volumes))
	evidence := make([]initiator.Evidence, len(w.volumes))
	for i, v := range w.volumes {
		w.noticeLoss(v)
		w.checkWitnesses(v)
		if infos[i] = v.disk.Info(); orderly {
			left[i], evidence[i] = v.disk.Leftovers(), v.disk.Evidence()
		}
		v.disk, v.lossSerial = nil, 0
	}
	old := w.in
	w.in, w.sessions = nil, nil
	w.weather.retired = append(w.weather.retired, old)
	old.Close(func() {
		w.clock.After(w.upTo(100*time.Millisecond), func() {
			w.note("srpd takes over")
			clear(w.weather.churning)
			w.connect()
			for i, v := range w.volumes {
				var homes []initiator.Home
				number := pick(w, v.number, v.firstNumber) // The record may be out of date.
				for _, s := range w.sessions {
					homes = append(homes, initiator.Home{Session: s, LUN: number})
				}
				var err error
				if v.disk, err = w.in.Adopt(infos[i], homes, left[i]); err != nil {
					w.failf("adopt lun %d: %v", v.number, err)
				}
				v.disk.RestoreEvidence(evidence[i])
			}
		})
	})
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// checkWitnesses holds a disk to the blocks that it says are on the medium for sure.
func (w *world) checkWitnesses(v *volume) (sure int) {
	for _, witness := range v.disk.Evidence().Witnesses {
		if !witness.Sure || w.unfenced {
			continue
		}
		sure++
		if v.lun.PeekMedium(v.scratch, witness.Offset); crc32.Checksum(v.scratch[:512], castagnoli) != witness.Sum {
			w.failf("lun %d does not hold its witness at block %d", v.number, witness.Offset/int64(v.blockBytes))
		}
	}
	return sure
}

// vouch is the operator's word for a LUN whose witnesses have all been overwritten or lost.
func (w *world) vouch() {
	for _, v := range w.volumes {
		if v.disk != nil && v.disk.Status().State != initiator.DiskServing && w.checkWitnesses(v) == 0 &&
			slices.ContainsFunc(v.disk.Status().Paths, func(p initiator.PathStatus) bool {
				return p.LUN == v.number && strings.Contains(p.Reason, "not the data")
			}) {
			err := v.disk.Accept()
			w.note("lun %d: the operator accepts it: %v", v.number, err)
		}
	}
}
