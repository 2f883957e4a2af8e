// Package path follows one LUN on one session: its state, its limits and its access. A Table holds
// the paths of a session, and a Group those of a disk.
package path

import (
	"fmt"
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/channel"
	"srpd/initiator/internal/env"
	"srpd/initiator/internal/inspect"
	"srpd/initiator/internal/scsi"
	"srpd/initiator/internal/session"
)

// quietFor is how long a LUN may sit on commands before it is asked for unit attentions. Another
// host's reset may have dropped them all, and only a new command can tell.
const quietFor = 500 * time.Millisecond

// A State says whether a session can carry a LUN's I/O.
type State string

// The states of a path.
const (
	Down     State = "down"     // The session is not logged in.
	Checking State = "checking" // The LUN has yet to show its name.
	Up       State = "up"
	NotReady State = "not-ready" // The LUN answers but takes no I/O here.
	Refused  State = "refused"   // The LUN is not the disk that was expected.
	Missing  State = "missing"   // The target no longer offers the LUN.
	Resting  State = "resting"   // Only in a status: it is up, has failed I/O, and is a last resort.
	// Unconfirmed has the name of another LUN, and waits for the operator.
	Unconfirmed State = "unconfirmed"
)

// A Path is one LUN of one session. It outlives the session's channels.
type Path struct {
	Session *session.Session
	LUN     env.LUN
	Unit    *channel.Unit
	Quirks  Quirks
	Traffic Traffic

	env    *env.Env
	table  *Table
	group  *Group
	state  State
	reason string
	// modeStale says that the LUN has been reset or changed since it last described its cache.
	modeStale bool
	// announced says that the log knows that it is up.
	announced bool
	polling   bool // A question for unit attentions is under way.
	// upAt is the last tag that was sent before it came up, and voidedAt before its cache may have been lost.
	upAt, voidedAt descriptors.Tag

	knowledge
	presence   presence
	rests      rests
	activation activation
}

// Traffic is a path's share of its disk's I/O.
type Traffic struct {
	Commands    int // In flight.
	PausedUntil time.Duration
	// HeardAt is when the LUN last answered, or was last found with nothing to answer.
	HeardAt time.Duration
	sentAt  time.Duration

	Requests, Bytes, Errors, Resets uint64
	Busy                            time.Duration
}

func newPath(t *Table, lun env.LUN) *Path {
	p := &Path{Session: t.session, LUN: lun, env: t.env, table: t, state: Down}
	p.Unit = channel.NewUnit(descriptors.LUN(scsi.SwapLUN(uint64(lun))), unitEvents{p})
	if t.session.Up() {
		p.state = Checking
	}
	return p
}

// Channel carries the path's tasks. It may be used while the session is up.
func (p *Path) Channel() *channel.Channel { return p.Session.Channels().For(p.Unit) }

// Table holds the paths of its session.
func (p *Path) Table() *Table { return p.table }

// Group is nil until the path has a disk.
func (p *Path) Group() *Group { return p.group }

// State is never Resting.
func (p *Path) State() State { return p.state }

// Reason says why the path is not up.
func (p *Path) Reason() string { return p.reason }

// ModeStale reports whether the LUN has been reset or changed since it last described its cache.
func (p *Path) ModeStale() bool { return p.modeStale }

// UpBefore reports whether the path was already up when a tag was sent.
func (p *Path) UpBefore(tag descriptors.Tag) bool { return tag > p.upAt }

// VoidWrites is for any sign that the LUN's cache may lack the writes that have been sent so far.
func (p *Path) VoidWrites() { p.voidedAt = p.env.LastTag }

// Voided reports whether there has been such a sign since a tag was sent.
func (p *Path) Voided(tag descriptors.Tag) bool { return tag <= p.voidedAt }

// Live reports whether the path is up, or was until a check that is under way.
func (p *Path) Live() bool { return p.state == Up || p.state == Checking }

// Responsive reports whether the LUN answers to the disk's name here, and takes commands.
func (p *Path) Responsive() bool { return p.state == Up && !p.Unit.Stalled() && !p.Session.Stopping() }

// Vetted reports whether the LUN's data has been found not to contradict its name.
func (p *Path) Vetted() bool { return p.group != nil && p.group.owner.Veto(p) == Vetted }

// Usable reports whether the path can carry I/O.
func (p *Path) Usable() bool { return p.Responsive() && p.group != nil && p.group.owner.Admits(p) }

// AboutToServe reports whether the path lacks only a check that takes moments.
func (p *Path) AboutToServe() bool {
	return p.state == Checking || p.Responsive() && p.group.owner.Veto(p) != Vetoed
}

// Rank orders paths; the lowest is best.
func (p *Path) Rank() int {
	rank := 0
	if p.info.Access == inspect.NonOptimized {
		rank++
	}
	if p.Session.Flapping() {
		rank += 2
	}
	if p.rests.current != nil {
		rank += 4
	}
	return rank
}

// TakesCommand reports whether one can be sent now. If not, the disk will be woken.
func (p *Path) TakesCommand() bool {
	if p.env.Now() < p.Traffic.PausedUntil {
		return false
	}
	ch, commands := p.Channel(), p.Traffic.Commands
	room := ch.Room(p.Unit)
	if p.table.Len() > 1 && commands > 0 {
		// Cap a LUN at half the free credits, so that a stalled one cannot starve the others.
		room -= commands - 1
	}
	if limit := p.Session.Target().MaxPerLUN; room > 0 && (limit == 0 || commands < limit) {
		return p.Freshen()
	}
	ch.AwaitRoom(p.Unit)
	return false
}

// Sent counts a command, which keeps the name fresh: a swap has a gap, and a command in it is refused.
func (p *Path) Sent() {
	p.seenAt, p.Traffic.sentAt = p.env.Now(), p.env.Now()
	if p.Traffic.Commands == 0 {
		p.Traffic.HeardAt = p.seenAt
	}
	p.Traffic.Commands++
}

// Wake has the disk take a step.
func (p *Path) Wake() {
	if p.group != nil {
		p.group.Wake()
	}
}

// Logf logs a line about the path's session and disk.
func (p *Path) Logf(level env.Level, format string, args ...any) {
	var disk env.DiskID
	if p.group != nil {
		disk = p.group.Info.ID
	}
	p.Session.Log(level, disk, fmt.Sprintf(format, args...))
}

// Changed tells the caller that the path has changed state, and so have its session and its disk.
func (p *Path) Changed() {
	p.Session.Changed.Soon()
	if p.group != nil {
		p.group.Changed.Soon()
	}
}

// SetState makes every move between states.
func (p *Path) SetState(state State, reason string) {
	if state == p.state && reason == p.reason {
		return
	}
	p.state, p.reason = state, reason
	p.Changed()
	p.Wake()
	switch state {
	case Checking, Resting:
	case Up:
		p.modeStale, p.upAt = false, p.env.LastTag
	case NotReady, Refused, Missing, Unconfirmed:
		if p.group != nil || state == Refused || state == Unconfirmed {
			p.Logf(env.Warn, "LUN %v is %s: %s", p.LUN, state, reason)
		}
		p.interrupt()
	case Down:
		p.interrupt()
	}
}

// interrupt is for a path that has not been up throughout. All that was known of it must be shown again.
func (p *Path) interrupt() {
	p.announced = false
	if p.group != nil {
		p.group.owner.Interrupted(p)
	}
}

// channelLost holds the disk at once, though the commands come back only when the channel is dead.
func (p *Path) channelLost() {
	if p.group != nil {
		p.group.owner.ChannelLost(p)
	}
	p.SetState(Down, "")
	p.forgetInspections()
	p.Unit.ChannelLost()
	p.Quirks, p.Traffic.PausedUntil, p.polling, p.presence = Quirks{}, 0, false, presence{}
}

func (p *Path) tick(now time.Duration) {
	p.tickInspection(now)
	p.tickRest(now)
	p.tickActivation(now)
	if t := &p.Traffic; t.Commands > 0 && now-t.HeardAt >= quietFor && !p.polling && p.Responsive() {
		p.polling = true
		p.Query(scsi.TestUnitReady(), 0, func([]byte, scsi.Result) { p.polling, t.HeardAt = false, p.env.Now() })
	}
}

// vanish handles a LUN that the target does not offer. A disk keeps the path, to wait for it.
func (p *Path) vanish() {
	p.stopInspecting()
	p.SetState(Missing, inspect.ErrNoLUN.Error())
	if p.group == nil && p.Unit.InFlight() == 0 && p.inspection == nil {
		p.table.paths = env.Without(p.table.paths, p)
		p.Changed()
	}
}

// Unbind takes the path from its disk, if it has one.
func (p *Path) Unbind() {
	g := p.group
	if g == nil {
		return
	}
	p.Changed()
	p.distrust()
	p.interrupt()
	p.group, p.rests = nil, rests{}
	p.Unit.PauseQueries(false)
	g.Paths = env.Without(g.Paths, p)
	g.Refresh()
}
