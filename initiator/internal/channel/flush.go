package channel

// A LUN's flush is a unit of its own, which takes any of the channels that carry nothing else. It needs no
// order with the LUN's other commands, since it covers only writes that have been answered.

import "time"

// ForFlush gives the channel and the unit for a LUN's next flush. They are the LUN's own if no other is free.
func (g *Group) ForFlush(u *Unit) (*Channel, *Unit) {
	var best *Channel
	var least time.Duration
	for _, ch := range g.channels {
		// A channel knows nothing of unit attentions from before its login.
		if !ch.forFlushes || ch.upAfter >= u.cleanAt || ch.room(ordinary) == 0 {
			continue
		}
		if wait := ch.likelyWait(); best == nil || wait < least {
			best, least = ch, wait
		}
	}
	if best == nil || u.flush.inFlight > 0 || u.flush.stage != idle {
		return g.For(u), u
	}
	u.flush.channel = best
	return best, u.flush
}

// likelyWait is how long a new flush would wait for those before it. Each is expected to take as long as its LUN's
// last, or as it has taken so far.
func (ch *Channel) likelyWait() (wait time.Duration) {
	ch.scratch = append(ch.sent.AppendTo(ch.scratch[:0]), ch.batch...)
	for _, s := range ch.scratch {
		wait += max(s.Request.unit.took, ch.now()-s.Request.sentAt, 1)
	}
	return wait
}
