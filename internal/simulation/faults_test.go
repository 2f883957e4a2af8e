package simulation

// Faults come in two sizes: events, which strike a port, a LUN, the target or srpd itself, and
// mishaps, which strike one command. Each seed uses only some kinds, so that rare ones meet.

import (
	"slices"
	"time"

	"srpd/initiator"
	"srpd/internal/sim"
)

// swapGap is a little over the shortest absence of a LUN that the initiator promises to notice.
const swapGap = 300 * time.Millisecond

type weather struct {
	mishaps      []func(*world, sim.Command, *sim.Fault)
	rarity       int           // One command in so many has a mishap.
	lingersUntil time.Duration // When the last delay is over.
	lastRefusal  time.Duration
	stranding    bool // The next write sticks.
	lastSilence  time.Duration
	churning     []bool // By port: its session is closing.
	retired      []*initiator.Initiator
}

func (w *world) storm() {
	events := []func(*world){
		(*world).cut, (*world).disconnect, (*world).logout, (*world).silence, (*world).outage,
		(*world).refuseLogins, (*world).stall, (*world).starve, (*world).attention, (*world).grow,
		(*world).maintain, (*world).upgrade, (*world).strandWrite, (*world).strandWrite,
	}
	// Each pair would be a documented gap, or would rightly adopt the stranger as a new disk.
	if w.crashes || w.settings.Unflushed == initiator.UnflushedFUA {
		events = append(events, (*world).crash)
	}
	if !w.crashes {
		events = append(events, (*world).restart, (*world).powerCut, (*world).powerCycleLUN)
	}
	if w.oneIn(2) {
		events = append(events, (*world).swapOffline, (*world).swapLive)
	} else if events = append(events, (*world).rescan, (*world).renumber); w.multipath {
		events = append(events, (*world).replaceSession)
	}
	if w.config.ALUA {
		events = append(events, (*world).changeAccess, (*world).changeAccess, (*world).changeAccess)
	}
	events = some(w, events)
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
	if w.oneIn(10) {
		w.weather.mishaps = append(w.weather.mishaps, (*world).failForGood)
	}
	w.weather.rarity = pick(w, 5, 20, 100, 1000)
	w.weather.churning = make([]bool, len(w.specs))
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
	w.target.Intercept, w.target.Admit = nil, nil
	w.target.Start()
	w.target.Unstick()
	w.target.WithholdCredits(false)
	for i := range w.specs {
		w.target.Port(i).SetWire(sim.Open)
		if w.config.ALUA {
			w.target.Port(i).SetAccess(sim.Optimized)
		}
		if w.in != nil && !w.weather.churning[i] {
			w.sessions[i].SetEnabled(true)
		}
	}
	for _, v := range w.volumes {
		w.swapBack(v)
	}
}

func (w *world) port(event string) *sim.Port {
	p := w.target.Port(w.rand.IntN(len(w.specs)))
	w.note("fault: port %d: %s", p.Index(), event)
	return p
}

func (w *world) volume(event string) *volume {
	v := pick(w, w.volumes...)
	w.note("fault: lun %d: %s", v.number, event)
	return v
}

func (w *world) cut()        { w.port("queue pair error").Cut() }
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

func (w *world) swapOffline() {
	v := w.volume("swapped during an outage")
	w.outage()
	w.target.Map(v.number, w.strangerFor(v))
	v.swapped = true
	w.briefly(func() { w.swapBack(v) })
}

// renumber moves a LUN during an outage: to another's number, which takes its own, or to a free one.
func (w *world) renumber() {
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
	if v.swapped {
		return
	}
	w.target.Map(v.number, nil)
	v.swapped = true
	quietSince := w.clock.Now()
	var look func()
	look = func() {
		for i := range w.specs {
			if w.target.Port(i).Wire() != sim.Open || v.lun.Commands() > 0 {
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
		w.briefly(func() {
			if w.in != nil && !w.weather.churning[i] {
				w.note("port %d: enabled", i)
				w.sessions[i].SetEnabled(true)
			}
		})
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
	for i, v := range w.volumes {
		if infos[i] = v.disk.Info(); orderly {
			left[i] = v.disk.Leftovers()
		}
		v.disk = nil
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
			}
		})
	})
}
