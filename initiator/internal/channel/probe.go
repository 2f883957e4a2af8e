package channel

// Two clocks watch a channel. Silence says that the wire is dead: a probe's send completes as soon
// as the far adapter has it, however slow the disk behind it. A command's deadline says that the
// LUN is stuck.

import (
	"errors"
	"fmt"
	"time"

	"srpd/initiator/internal/scsi"
	"srpd/initiator/internal/srp"
)

const (
	// maxProbes is how many unanswered probes a channel allows itself.
	maxProbes = 5
	// chokedTimeouts is how many command timeouts a channel waits for credits that stuck commands hold.
	// With none it can neither repeat an abort nor tell whether the target is still there.
	chokedTimeouts = 16
)

type liveness struct {
	heardAt    time.Duration // Any completion; for the first of a group, on any channel.
	answeredAt time.Duration // Any response, likewise.
	unackedAt  time.Duration // When a probe left, if nothing has been heard since.
	movedAt    time.Duration // When a command was last answered, or there was room for one.
	probes     int
	roundTrip  time.Duration // Of the latest that was answered.
	scratch    []*send
}

func (ch *Channel) watchWire(now time.Duration) {
	half := ch.session.Timeouts().Path / 2
	switch {
	case ch.unackedAt != 0:
		if now-ch.unackedAt >= half {
			ch.Fail(fmt.Errorf("the path was silent for %v", (now - ch.heardAt).Round(100*time.Millisecond)))
		}
	// While the target takes probes without answering, space them out to make the credits last.
	case now-ch.heardAt >= half<<max(ch.probes-1, 0) && ch.probes < maxProbes && ch.room(probing) > 0:
		ch.probe(now)
	}
}

func (ch *Channel) watchTasks(now time.Duration) {
	if ch.room(ordinary) > 0 {
		ch.movedAt = now
	}
	if ch.inFlight == ch.probes && ch.Choked() || now-ch.movedAt >= chokedTimeouts*ch.session.Timeouts().Command {
		ch.Fail(errors.New("the target gives no credits"))
		return
	}
	ch.sendQueries()
	ch.scratch = ch.sent.AppendTo(ch.scratch[:0])
	for _, s := range ch.scratch {
		if t := s.Request; ch.Up() && t != nil && t.send == s && now >= t.deadline {
			t.owner.Overdue(ch)
		}
	}
}

// Choked reports whether a whole command timeout has passed with no room for a command, and no answer to one.
func (ch *Channel) Choked() bool { return ch.now()-ch.movedAt >= ch.session.Timeouts().Command }

// A probe is an INQUIRY for no bytes, which touches no medium and eats no unit attention.
type probe struct {
	Task
	NoBuffer
}

func (ch *Channel) probe(now time.Duration) {
	p := &probe{Task: Task{lun: ch.session.ProbeLUN()}}
	ch.probes++
	ch.unackedAt = now
	ch.queues.SignalNext()
	cdb := scsi.Inquiry(0)
	ch.beginCommand(&p.Task, p, nil, asking, &cdb, ch.session.Timeouts().Command)
}

func (p *probe) Answered(ch *Channel, _ *srp.Message) {
	ch.probes, ch.roundTrip = ch.probes-1, ch.now()-p.sentAt
}

func (p *probe) Unanswered(ch *Channel, _ bool) { ch.probes-- }

func (p *probe) Overdue(ch *Channel) {
	switch {
	case ch.answeredAt > p.sentAt: // Some reset swallowed it.
		ch.abandon(ch.sent.FindByTag(p.tag), false)
	case ch.sent.First(func(t *Task) bool { return t.kind == reading || t.kind == writing }) == nil:
		// Otherwise those commands' own deadlines come first.
		ch.Fail(errors.New("the target takes commands but answers none"))
	}
}
