package seeds

import (
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
	"srpd/transport"
)

var refusals = []error{
	&transport.RejectError{Reason: transport.RejectStale},
	&transport.RejectError{Reason: transport.RejectNoListener},
	sim.RejectNoResources.Err(),
	sim.RejectNoACL.Err(),
	transport.ErrTimeout,
}

var mishaps = []func(*world, sim.Command, *sim.Fault){
	func(w *world, _ sim.Command, f *sim.Fault) { f.Fetch = w.delay() },
	func(w *world, _ sim.Command, f *sim.Fault) { f.Backend = w.delay() },
	func(w *world, _ sim.Command, f *sim.Fault) { f.Reply = w.delay() },
	func(_ *world, _ sim.Command, f *sim.Fault) { f.Drop = true },
	func(_ *world, _ sim.Command, f *sim.Fault) { f.Repeat = true },
	func(_ *world, _ sim.Command, f *sim.Fault) { f.Sense = sim.SenseRecovered },
	(*world).holdChannel,
	(*world).stick,
	(*world).refuseForNow,
	(*world).loseConnection,
}

func (w *world) intercept(c sim.Command) (f sim.Fault) {
	v := w.volumeAt(c.LUN)
	if v != nil && c.Op == sim.OpAbortTask && w.trusting {
		v.noteAbort()
	}
	if v != nil {
		w.checkReset(c, v)
	}
	if w.healed {
		return f
	}
	// Only these tell of a swap, or keep a read from missing a write that was answered early.
	if c.Refusal == sim.SensePowerOn && w.settings.CacheRule() != initiator.UnflushedFUA || c.Refusal == sim.SenseNoLUN {
		if c.Refusal == sim.SensePowerOn && v != nil && v.cached && w.oneIn(3) {
			f.Reply = w.upTo(10 * time.Millisecond)
			v.blindUntil = max(v.blindUntil, w.clock.Now()+f.Reply)
			w.soon(0, w.stir)
		}
		return f
	}
	if w.oneIn(2) { // Enough to reorder neighbours.
		const jitter = 2 * time.Millisecond
		*pick(w, &f.Fetch, &f.Backend, &f.Reply) = w.upTo(jitter)
	}
	if match := w.weather.ambushed; match != nil && match(c.Op) {
		const window = 20 * time.Millisecond
		w.weather.ambushed, f.Reply = nil, window
		w.soon(w.upTo(window/2), w.stir)
		w.soon(w.upTo(2*window), func() { pick(w, w.restart, w.powerCycleLUN)() })
	} else if w.weather.stranding && c.Op.Modifies() {
		w.weather.stranding = false
		w.stick(c, &f)
	} else if w.oneIn(w.weather.rarity) {
		pick(w, w.weather.mishaps...)(w, c, &f)
	}
	return f
}

func (w *world) delay() time.Duration {
	d := w.upTo(w.settings.CommandTimeout << w.rand.IntN(3))
	w.weather.lingersUntil = max(w.weather.lingersUntil, w.clock.Now()+d)
	return d
}

// holdChannel is a slow command to a file LUN of Linux's target.
func (w *world) holdChannel(c sim.Command, f *sim.Fault) {
	f.Backend, f.HoldsChannel = w.delay(), w.config.Kind == sim.LIO && c.Op.IsMedia()
}

// stick holds a write in the backend, and often breaks the connection under it.
func (w *world) stick(c sim.Command, f *sim.Fault) {
	if f.Stuck = c.Op.Modifies(); f.Stuck {
		w.briefly(w.target.Unstick)
		if w.oneIn(2) {
			w.loseConnection(c, f)
		}
	}
}

// loseConnection aims at whatever step the initiator is taking, those of recovery included.
func (w *world) loseConnection(c sim.Command, _ *sim.Fault) {
	w.soon(w.upTo(2*time.Millisecond), func() {
		w.note("fault: port %d: connection lost", c.Port.Index())
		pick(w, c.Port.Cut, c.Port.Disconnect)()
	})
}

// refuseForNow fails a command in a way that a retry mends. It is rare enough for any bound on retries.
func (w *world) refuseForNow(c sim.Command, f *sim.Fault) {
	if w.clock.Now() < w.weather.lastRefusal+time.Second {
		return
	}
	w.weather.lastRefusal = w.clock.Now()
	switch w.rand.IntN(4) {
	case 0:
		f.Status = pick(w, sim.StatusBusy, sim.StatusTaskSetFull, sim.StatusTaskAborted)
	case 1:
		f.Sense = pick(w, sim.SenseAborted, sim.SenseBecomingReady)
		if v := w.volumeAt(c.LUN); v != nil && f.Sense == sim.SenseAborted && c.Op == sim.OpSyncCache && w.trusting {
			v.hurt = true // Writes that are not kept are not written again.
		}
	default:
		if c.Op.IsRead() || c.Op.IsWrite() {
			f.ShortBytes = 1 + w.rand.IntN(c.Bytes)
		}
	}
}

// failForGood fails a command as a bad medium would.
func (w *world) failForGood(c sim.Command, f *sim.Fault) {
	if v := w.volumeAt(c.LUN); v != nil && c.Op.IsMedia() {
		f.Sense, v.hurt = pick(w, sim.SenseHardwareError, sim.SenseReadError), true
	}
}
