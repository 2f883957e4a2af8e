package seeds

// Faults come in two sizes: events, which strike a port, a LUN, the target or srpd itself, and
// mishaps, which strike one command. Each seed uses only some kinds, so that rare ones meet.

import (
	"slices"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

type weather struct {
	mishaps      []func(*world, sim.Command, *sim.Fault)
	rarity       int           // One command in so many has a mishap.
	lingersUntil time.Duration // When the last delay is over.
	lastRefusal  time.Duration
	stranding    bool // The next write sticks.
	ambushed     func(sim.Op) bool
	lastSilence  time.Duration
}

func (w *world) loneEvents() []func(*world) {
	events := []func(*world){
		(*world).cut, (*world).cutChannel, (*world).disconnect, (*world).logout, (*world).silence, (*world).outage,
		(*world).refuseLogins, (*world).stall, (*world).starve, (*world).attention, (*world).grow,
		(*world).maintain, (*world).kill, (*world).kill, (*world).strandWrite, (*world).strandWrite,
	}
	if !w.impostors {
		events = append(events, (*world).crashHost) // Its devices would not be open afterwards.
	}
	if !w.trusting {
		events = append(events, (*world).restart, (*world).powerCut, (*world).powerCycleLUN, (*world).ambush, (*world).ambush, (*world).blink)
	}
	// A rescan would rightly make a new disk of a stranger.
	if w.impostors {
		events = append(events, (*world).swapOffline, (*world).swapOffline)
	} else if w.oneIn(2) {
		events = append(events, (*world).swapOffline, (*world).swapLive)
	} else if events = append(events, (*world).rescan, (*world).renumber); w.mode == multipath {
		events = append(events, (*world).replaceSession)
	}
	if w.config.ALUA {
		events = append(events, (*world).changeAccess, (*world).changeAccess, (*world).changeAccess)
	}
	if w.oneIn(3) {
		events = append(events, (*world).spoilBlocks, (*world).failWriteBack, (*world).failWriteBack, (*world).fillPool, (*world).killHead)
	}
	return events
}

func (w *world) storm() {
	var events []func(*world)
	if w.mode == twoHosts {
		events = w.pairEvents()
		w.planPair()
	} else {
		events = w.loneEvents()
	}
	if events = some(w, events); !w.trusting && w.oneIn(6) { // These races are narrow, so give them room.
		events = []func(*world){(*world).ambush, (*world).ambush, (*world).powerCycleLUN}
	}
	for range 1 + w.rand.IntN(10) {
		at := w.upTo(w.length)
		// Faults cluster, so that the next strikes during recovery from the last.
		for more := true; more; more = w.oneIn(3) {
			event := pick(w, events...)
			w.soon(at, w.stir)
			at += w.upTo(pick(w, 100*time.Microsecond, 5*time.Millisecond))
			w.soon(at, func() { event(w) })
			at += w.upTo(pick(w, time.Millisecond, 100*time.Millisecond, time.Second))
		}
	}

	w.weather.mishaps = some(w, mishaps)
	if !w.impostors && w.oneIn(10) {
		w.weather.mishaps = append(w.weather.mishaps, (*world).failForGood)
	}
	w.weather.rarity = pick(w, 5, 20, 100, 100, 1000, 1000)
	w.target.Intercept = w.intercept
}

func some[T any](w *world, all []T) []T {
	all = slices.Clone(all)
	w.rand.Shuffle(len(all), func(i, j int) { all[i], all[j] = all[j], all[i] })
	return all[:1+w.rand.IntN(len(all))]
}

// soon runs f after d, unless the faults have stopped by then.
func (w *world) soon(d time.Duration, f func()) {
	w.clock.After(d, func() {
		if !w.healed {
			f()
		}
	})
}

// briefly runs f after a time that may be far below, near or above each timeout.
func (w *world) briefly(f func()) {
	w.soon(w.upTo(pick(w, 5*time.Millisecond, 300*time.Millisecond, 3*time.Second)), f)
}

func (w *world) stir() {
	for _, v := range w.volumes {
		for _, c := range v.clients {
			c.wake()
		}
	}
}

func (w *world) heal() {
	w.note("the faults stop")
	w.healed = true
	w.target.Admit = nil
	w.target.Start()
	w.target.Unstick()
	w.target.WithholdCredits(false)
	for _, r := range w.routes {
		r.port.SetWire(sim.Open)
		r.port.SetBackendDead(false)
		if w.config.ALUA {
			r.port.SetAccess(sim.Optimized)
		}
		w.enable(r)
	}
	for _, v := range w.volumes {
		v.lun.Mend()
		w.release(v)
		w.swapBack(v)
	}
}

func (w *world) route(event string) *route {
	r := pick(w, w.routes...)
	w.note("fault: port %d: %s", r.port.Index(), event)
	return r
}

func (w *world) port(event string) *sim.Port { return w.route(event).port }

func (w *world) volume(event string) *volume {
	v := pick(w, w.volumes...)
	w.note("fault: lun %d: %s", v.number, event)
	return v
}

func (w *world) cut()        { w.port("queue pair error").Cut() }
func (w *world) cutChannel() { w.port("error on one queue pair").CutChannel(w.rand.IntN(4)) }
func (w *world) disconnect() { w.port("disconnect").Disconnect() }
func (w *world) logout()     { w.port("logout").Logout(uint32(w.rand.IntN(9))) }

func (w *world) silence() {
	p, wire := w.port("silence"), pick(w, sim.Silent, sim.Silent, sim.OneWay, sim.Unplugged)
	p.SetWire(wire)
	w.weather.lastSilence = w.clock.Now()
	w.briefly(func() {
		w.note("port %d: the wire is open", p.Index())
		p.SetWire(sim.Open)
		w.weather.lastSilence = w.clock.Now()
	})
}

func (w *world) outage() {
	w.note("fault: the target stops")
	w.target.Stop()
	w.briefly(w.target.Start)
}

func (w *world) refuseLogins() {
	w.disconnect()
	left := 1 + w.rand.IntN(5)
	w.target.Admit = func(*sim.Port, sim.Login) error {
		if left--; left < 0 {
			return nil
		}
		return pick(w, refusals...)
	}
}

func (w *world) restart() {
	w.note("fault: the target restarts")
	w.target.Restart()
	w.checkMedia()
}

func (w *world) powerCut() {
	w.note("fault: the target loses power")
	w.target.PowerOff()
	w.checkMedia()
	w.briefly(w.target.Start)
}

func (w *world) powerCycleLUN() {
	w.volume("cache loss").lun.PowerCycle()
	w.checkMedia()
	w.stir()
}

// ambush loses a cache just before or after the next flush or write is answered.
func (w *world) ambush() {
	w.weather.ambushed = pick(w, sim.Op.IsWrite, func(op sim.Op) bool { return op == sim.OpSyncCache })
	for _, v := range w.volumes { // With nothing else kept, a write in flight is all there is to lose.
		if c := v.clients[0]; c.canBegin() {
			c.begin(initiator.OpFlush, 0, 0, false)
		}
	}
	w.soon(5*time.Millisecond, w.stir)
}

// blink restarts the target in silence, and the first to learn of it is a path that was out of use.
func (w *world) blink() {
	r := w.route("disabled before a silent restart")
	if !r.usable() {
		return
	}
	r.session.SetEnabled(false)
	w.soon(w.fabric.CloseDelay+10*time.Millisecond, w.stir)
	w.soon(w.fabric.CloseDelay+20*time.Millisecond, func() {
		w.powerCut()
		w.target.Start()
		w.enable(r)
		w.soon(w.upTo(50*time.Millisecond), w.stir)
	})
}

func (w *world) checkMedia() {
	for _, v := range w.volumes {
		w.checkMedium(v, "cache loss", 0, len(v.blocks), v.tick(), afterLoss)
	}
}

func (w *world) stall() {
	w.volume("stall").lun.Stall()
	w.briefly(w.target.Unstick)
}

// strandWrite leaves the next write in the backend without its connection, while others follow it.
func (w *world) strandWrite() {
	w.weather.stranding = true
	for range 5 {
		w.soon(w.upTo(200*time.Millisecond), w.stir)
	}
}

func (w *world) starve() {
	w.note("fault: no credits")
	w.target.WithholdCredits(true)
	w.briefly(func() { w.target.WithholdCredits(false) })
}

func (w *world) attention() {
	sense := pick(w, sim.SenseReset, sim.SenseModeChanged, sim.SenseCapacityChanged, sim.SenseAccessChanged,
		sim.SenseInquiryChanged, sim.SenseLUNsChanged, sim.SenseThinThreshold)
	if v := w.volume("unit attention"); w.oneIn(4) {
		w.port("asynchronous event").Notify(v.number, sense)
	} else {
		v.lun.Attention(sense)
	}
}

func (w *world) grow() {
	w.volume("growth").lun.Change(func(c *sim.LUNConfig) { c.SizeBytes += int64(c.BlockBytes) })
}

func (w *world) changeAccess() {
	p := w.port("ALUA change")
	settle := func() { p.SetAccess(pick(w, sim.Optimized, sim.NonOptimized, sim.Standby, sim.Unavailable)) }
	if w.oneIn(2) {
		settle()
		return
	}
	p.SetAccess(pick(w, sim.Transitioning, sim.Transitioning, sim.Offline))
	w.briefly(settle)
}
