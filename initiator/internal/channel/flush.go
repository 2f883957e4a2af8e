package channel

// A LUN's flush is a unit of its own, which takes any of the channels that carry nothing else. It needs no
// order with the LUN's other commands, since it covers only writes that have been answered.

import "time"

// ForFlush gives the channel and the unit for a LUN's next flush. They are the LUN's own if no other is free.
func (g *Group) ForFlush(u *Unit) (*Channel, *Unit) {
	var best *Channel
	for _, ch := range g.channels {
		// A channel knows nothing of unit attentions from before its login.
		if ch.forFlushes && ch.upAfter < u.cleanAt && ch.room(ordinary) > 0 && (best == nil || ch.busyFor() < best.busyFor()) {
			best = ch
		}
	}
	if best == nil || u.flush.inFlight > 0 || u.flush.stage != idle {
		return g.For(u), u
	}
	u.flush.channel = best
	return best, u.flush
}

// busyFor is how long the oldest task has been in flight. A slow flush holds up all behind it, however few.
func (ch *Channel) busyFor() time.Duration {
	if s := ch.sent.First(func(*Task) bool { return true }); s != nil {
		return ch.now() - s.Request.sentAt + 1
	}
	return 0
}
