package channel

// Linux's target gives each channel one worker and its own credits, and a file LUN's flush stops that worker.
// So a group spreads a session's LUNs over several channels, and keeps others for flushes (flush.go).
//
// All of a unit's tasks are on one channel at a time, so their order, aborts and resets are as on a
// session with only one. The channels die together, and only the first probes the wire.

import (
	"slices"
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/buffers"
	"srpd/transport"
)

// A Width counts the channels of each kind.
type Width struct{ Data, Flush int }

// A Group is the channels of one login.
type Group struct {
	dialer transport.Dialer
	config Config
	// channels has every one whose queue pair may be alive. The first is the login's own.
	channels []*Channel
	first    *Channel
	dialled  Width
	failed   bool
	// byLUN says which channel each LUN is to use.
	byLUN map[descriptors.LUN]*Channel
}

// Dial starts a login with one channel.
func Dial(dialer transport.Dialer, req transport.DialRequest, config Config) *Group {
	g := &Group{dialer: dialer, config: config}
	g.first = g.add(req, false)
	g.dialled.Data++
	return g
}

// Widen logs in further channels by a request that evicts none, until so many have been tried. The group
// does without any that fail.
func (g *Group) Widen(want Width, req transport.DialRequest) {
	for ; g.Up() && g.dialled.Data < want.Data; g.dialled.Data++ {
		g.add(req, false)
	}
	for ; g.Up() && g.dialled.Flush < want.Flush; g.dialled.Flush++ {
		g.add(req, true)
	}
}

// Tried counts the channels that have been dialled.
func (g *Group) Tried() Width { return g.dialled }

func (g *Group) add(req transport.DialRequest, forFlushes bool) *Channel {
	ch := dial(g, req, forFlushes)
	g.channels = append(g.channels, ch)
	return ch
}

// Up reports whether the group is logged in.
func (g *Group) Up() bool { return g.first.Up() }

// For gives the channel of a unit's tasks.
func (g *Group) For(u *Unit) *Channel {
	if u.channel != nil && u.channel.group == g {
		return u.channel
	}
	return g.first
}

// reassign follows a good answer that would have reported a unit attention. The command must be younger
// than the new channel, which knows nothing of attentions from before its login.
func (g *Group) reassign(u *Unit, answered descriptors.Tag) {
	u.cleanAt = max(u.cleanAt, answered)
	from := g.For(u)
	if from != g.first || g.dialled.Data == 1 || u.inFlight > 0 || u.starved || u.stage != idle {
		return
	}
	to := g.assigned(u.lun)
	if to != from && answered > to.upAfter && !from.waiting.Any(func(q *query) bool { return q.unit == u }) {
		u.channel = to
	}
}

// assigned deals the LUNs out in turn. LUN 0 stays, since the questions of a scan go to it.
func (g *Group) assigned(lun descriptors.LUN) *Channel {
	if ch := g.byLUN[lun]; ch != nil {
		return ch
	}
	if lun == 0 || slices.ContainsFunc(g.channels, func(ch *Channel) bool { return !ch.Up() }) {
		return g.first
	}
	if g.byLUN == nil {
		g.byLUN = map[descriptors.LUN]*Channel{}
	}
	data := slices.DeleteFunc(slices.Clone(g.channels), func(ch *Channel) bool { return ch.forFlushes })
	g.byLUN[lun] = data[(len(g.byLUN)+1)%len(data)]
	return g.byLUN[lun]
}

// Watch enforces every deadline. Call it at each tick.
func (g *Group) Watch(now time.Duration) {
	g.first.watchWire(now)
	for _, ch := range g.channels {
		if ch.Up() {
			ch.watchTasks(now)
		}
	}
}

// Fail ends every channel; err is nil if that was asked for.
func (g *Group) Fail(err error) {
	if g.failed {
		return
	}
	g.failed = true
	wasUp := g.Up()
	alive := slices.DeleteFunc(slices.Clone(g.channels), func(ch *Channel) bool { return ch.state == failed })
	for _, ch := range alive {
		ch.stop()
	}
	if wasUp {
		g.config.Session.Lost(g.first.now()-g.first.since, err)
	} else if err != nil {
		g.config.Session.LoginFailed(err)
	}
	for _, ch := range alive {
		ch.close()
	}
}

func (g *Group) channelDead(ch *Channel) {
	g.channels = slices.DeleteFunc(slices.Clone(g.channels), func(o *Channel) bool { return o == ch })
	if len(g.channels) == 0 {
		g.config.Session.Dead()
	}
}

// Load gives how many more reads and writes the target would take, and how many tasks await a response.
func (g *Group) Load() (credits, inFlight int) {
	for _, ch := range g.channels {
		inFlight += ch.inFlight
		if !ch.forFlushes {
			credits += ch.credits
		}
	}
	return credits, inFlight
}

// InFlight is the second of those.
func (g *Group) InFlight() int {
	_, n := g.Load()
	return n
}

// RoundTrip is how long the latest probe or list of LUNs took. An idle group sends a probe every half path timeout.
func (g *Group) RoundTrip() time.Duration { return g.first.roundTrip }

// Quarantines reports whether a channel holds a buffer of the account.
func (g *Group) Quarantines(a *buffers.Account) bool {
	return slices.ContainsFunc(g.channels, func(ch *Channel) bool {
		return slices.ContainsFunc(ch.quarantined, func(b buffers.Buffer) bool { return b.Account() == a })
	})
}
