package seeds

import (
	"slices"
	"time"

	"srpd/initiator"
)

// audit follows the faults: all I/O ends, the disks read back right, and everything comes home.
func (w *world) audit() {
	operatorLeaves := w.clock.Every(time.Second, w.vouch)
	w.await("all I/O ends", func() bool {
		return w.busy == 0 && !slices.ContainsFunc(w.routes, func(r *route) bool { return !r.usable() })
	})
	if w.pair.guard == byFencing {
		w.auditFencing()
	}
	w.clock.RunUntil(max(0, w.weather.lingersUntil-w.clock.Now()), w.broken)
	for _, h := range w.hosts {
		w.poll("every disk serves", func() bool {
			return h.every(func(s initiator.DiskStatus) bool { return s.State == initiator.DiskServing })
		})
	}
	if w.endFailover(); w.oneIn(8) {
		w.awaitPaths()
	}
	w.checkTwins(w.active)
	w.recovered = w.settings.Hold >= initiator.DefaultHold // A short hold can still pass over a lost response.
	for _, v := range w.volumes {
		w.readAndFlush(v)
	}
	operatorLeaves()
	w.closeAll()
	for _, v := range w.volumes {
		w.checkMedium(v, "the end", 0, len(v.blocks), v.tick(), afterLoss)
	}
	w.await("every ticker stops", func() bool { return w.clock.Timers() == 0 })
}

func (w *world) readAndFlush(v *volume) {
	c := v.clients[0]
	do := func(op initiator.Op, first int) {
		for tries := 0; tries == 0 || c.err != nil; tries++ {
			if tries > 1 && w.recovered || tries > 60 {
				w.failf("a %s keeps failing: %v%s", opNames[op], c.err, w.describe())
			} else if tries > 0 {
				w.clock.RunUntil(time.Second, w.broken)
			}
			w.acknowledge(w.active, v)
			// A long read by a slow path can itself outlast a short hold.
			c.begin(op, first, max(min(v.longest, len(v.blocks)-first)>>(tries/10), 1), false)
			w.await("the last requests end", func() bool { return w.busy == 0 })
		}
	}
	for first := 0; first < len(v.blocks); first += v.longest {
		do(initiator.OpRead, first)
	}
	do(initiator.OpFlush, 0)
	if kept := c.disk.Status().UnflushedBytes; kept != 0 {
		w.failf("%d bytes are still kept after a flush", kept)
	}
}

func (w *world) closeAll() {
	open := len(w.hosts)
	strangers := slices.ContainsFunc(w.volumes, func(v *volume) bool { return v.stranger != nil })
	for _, h := range w.hosts {
		if n := len(h.in.Disks()); n > 2*len(w.volumes) || n > len(w.volumes) && !strangers {
			w.failf("%d LUNs have become %d disks", len(w.volumes), n)
		}
		h.in.Close(func() { open-- })
	}
	w.await("the initiators close", func() bool { return open == 0 && w.target.Commands() == 0 })
	for _, h := range w.hosts {
		for _, in := range append(h.retired, h.in) {
			if pages, pool := in.Outstanding(); pages != 0 || pool != 0 {
				w.failf("leak: %d pages and %d bytes of the pool never came home", pages, pool)
			}
		}
	}
	if err := w.fabric.Finish(); err != nil {
		w.failf("violation: %v", err)
	}
}
