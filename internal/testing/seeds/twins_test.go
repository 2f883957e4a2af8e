package seeds

// A second target, whose LUNs have the names of the first's. No write or reset may ever reach them.

import (
	"slices"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

type likeness uint8

const (
	different likeness = iota
	blank
	cloned
)

func (w *world) buildTwins() {
	w.twins = w.fabric.AddTarget(sim.TargetConfig{Kind: w.config.Kind, Ports: len(w.hosts)})
	for _, v := range w.volumes {
		kind := pick(w, different, blank, cloned)
		if kind != blank {
			v.format()
		}
		if v.stranger = w.fabric.Clone(v.lun); kind == different {
			v.fillStranger()
		}
		w.twins.Map(v.number, v.stranger)
		w.note("lun %d has a twin of kind %d", v.number, kind)
	}
}

// format gives every block data that is older than the history.
func (v *volume) format() {
	c := v.begin(initiator.OpWrite, 0, len(v.blocks))
	for block := range v.blocks {
		v.stamp(v.scratch, block, c.start)
		v.lun.Poke(v.scratch, int64(block*v.blockBytes))
	}
	v.finish(c, true, true)
}

func (w *world) meetTwins(h *host) {
	if h.twinRoute != nil {
		return
	}
	w.note("%s logs in to the twins", h.name)
	i := slices.Index(w.hosts, h)
	h.twinRoute = &route{host: h, port: w.twins.Port(i), spec: w.twins.Spec(i)}
	if h.in != nil {
		h.twinRoute.session = h.in.Connect(h.twinRoute.spec, w.settingsOf(h))
	}
}

// label has each host write once before any fault. Until then nothing tells a LUN from its clone.
func (w *world) label() {
	for _, h := range w.hosts {
		w.active = h
		for _, v := range w.volumes {
			c := &client{world: w, volume: v, once: true}
			c.begin(initiator.OpWrite, w.rand.IntN(len(v.blocks)), 1, true)
			w.await("the label is written", func() bool { return !c.busy })
		}
	}
}

// awaitTwins has a host write until every twin is a disk of its own.
func (w *world) awaitTwins(h *host) {
	if h.twinRoute == nil {
		return
	}
	for _, v := range w.volumes {
		c := v.clients[0]
		for tries := 0; ; tries++ {
			paths := h.twinRoute.session.Status().Paths
			if len(paths) == len(w.volumes) && paths[v.id].Disk != nil && paths[v.id].Disk != h.disks[v.id] {
				break
			}
			if tries > 100 {
				w.failf("the twin of lun %d has no disk of its own%s", v.number, w.describe())
			}
			c.host = h
			c.begin(initiator.OpWrite, 0, 1, true)
			w.await("the write ends", func() bool { return !c.busy })
			w.clock.RunUntil(100*time.Millisecond, w.broken)
		}
	}
}
