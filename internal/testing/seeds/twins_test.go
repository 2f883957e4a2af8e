package seeds

// A second target, whose LUNs have the names of the first's. No write or reset may ever reach them.

import (
	"slices"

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

// checkTwins has the host's every twin wait for the operator.
func (w *world) checkTwins(h *host) {
	if h.twinRoute == nil {
		return
	}
	w.poll("every twin is unconfirmed", func() bool {
		paths := h.twinRoute.session.Status().Paths
		return len(paths) == len(w.volumes) &&
			!slices.ContainsFunc(paths, func(p initiator.PathStatus) bool { return p.State != initiator.PathUnconfirmed })
	})
}
