package seeds

// Faults that put another LUN behind a number.

import (
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

// swapGap is a little over the shortest absence of a LUN that the initiator promises to notice.
const swapGap = 300 * time.Millisecond

// fenceWouldMiss reports whether SCST's reset could pass over a command if LUNs were unmapped now.
func (w *world) fenceWouldMiss() bool { return w.config.Kind == sim.SCST && w.target.Commands() > 0 }

func (w *world) swapOffline() {
	if w.fenceWouldMiss() {
		return
	}
	v := w.volume("swapped during an outage")
	w.outage()
	w.target.Map(v.number, w.strangerFor(v))
	v.swapped = true
	w.briefly(func() { w.swapBack(v) })
}

// renumber moves a LUN during an outage: to another's number, which takes its own, or to a free one.
func (w *world) renumber() {
	if w.fenceWouldMiss() {
		return
	}
	v, number := w.volume("renumbered"), initiator.LUN(3*w.rand.IntN(4))
	w.outage()
	w.target.Map(v.number, nil)
	for _, other := range w.volumes {
		if other != v && other.number == number {
			other.number = v.number
			w.target.Map(other.number, other.lun)
		}
	}
	v.number = number
	w.target.Map(number, v.lun)
}

// swapLive takes a LUN away, and maps the stranger once nothing has been under way for swapGap.
func (w *world) swapLive() {
	v := w.volume("unmapped")
	if v.swapped || w.fenceWouldMiss() {
		return
	}
	w.target.Map(v.number, nil)
	v.swapped = true
	quietSince := w.clock.Now()
	var look func()
	look = func() {
		for _, r := range w.routes {
			if r.port.Wire() != sim.Open || v.lun.Commands() > 0 {
				quietSince = w.clock.Now() + 50*time.Millisecond
			}
		}
		switch {
		case !v.swapped:
		case w.clock.Now() < max(quietSince, w.weather.lastSilence)+swapGap:
			w.soon(50*time.Millisecond, look)
		default:
			w.note("fault: lun %d: the stranger is mapped", v.number)
			w.target.Map(v.number, w.strangerFor(v))
			w.stir()
			w.briefly(func() { w.swapBack(v) })
		}
	}
	look()
}

func (w *world) swapBack(v *volume) {
	if v.swapped {
		w.note("lun %d is back", v.number)
		w.target.Map(v.number, v.lun)
		v.swapped = false
	}
}
