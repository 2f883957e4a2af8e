package channel

// Two clocks watch a channel. Silence says that the wire is dead: a probe's send completes as soon
// as the far adapter has it, however slow the disk behind it. A command's deadline says that the
// LUN is stuck, and starts a ladder: ABORT TASK, LUN RESET, a new connection.

import (
	"errors"
	"fmt"
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/scsi"
	"srpd/initiator/internal/srp"
)

// maxProbes is how many unanswered probes a channel allows itself.
const maxProbes = 5

type liveness struct {
	heardAt    time.Duration // Any completion.
	answeredAt time.Duration // Any response.
	unackedAt  time.Duration // When a probe left, if nothing has been heard since.
	probes     int
	scratch    []*send
}

// Watch enforces every deadline. Call it at each tick.
func (ch *Channel) Watch(now time.Duration) {
	timeouts := ch.session.Timeouts()
	half := timeouts.Path / 2
	switch {
	case ch.unackedAt != 0:
		if now-ch.unackedAt >= half {
			ch.Fail(fmt.Errorf("the path was silent for %v", (now - ch.heardAt).Round(100*time.Millisecond)))
			return
		}
	// While the target takes probes without answering, space them out to make the credits last.
	case now-ch.heardAt >= half<<max(ch.probes-1, 0) && ch.probes < maxProbes && ch.room(probing) > 0:
		ch.probe(now)
	}
	if ch.inFlight == 0 && ch.room(ordinary) == 0 && now-ch.answeredAt >= timeouts.Command {
		ch.Fail(errors.New("the target gives no credits"))
		return
	}
	ch.sendQueries()
	ch.scratch = ch.sent.AppendTo(ch.scratch[:0])
	for _, s := range ch.scratch {
		if t := s.Request; ch.Up() && t != nil && now >= t.deadline {
			t.owner.Overdue(ch)
		}
	}
}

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
	ch.beginCommand(&p.Task, p, nil, &cdb, ch.session.Timeouts().Command)
}

func (p *probe) Answered(ch *Channel, _ *srp.Message) { ch.probes-- }
func (p *probe) Unanswered(ch *Channel, _ bool)       { ch.probes-- }

func (p *probe) Overdue(ch *Channel) {
	switch {
	case ch.answeredAt > p.sentAt: // Some reset swallowed it.
		ch.abandon(ch.sent.FindByTag(p.tag), false)
	case ch.inFlight == ch.probes: // Otherwise the commands' own deadlines decide.
		ch.Fail(errors.New("the target takes commands but answers none"))
	}
}

// Escalate takes an overdue command one rung up the ladder. A unit aborts one command at a time,
// so that a stuck LUN cannot take every credit.
func (ch *Channel) Escalate(t *Task) {
	u := t.unit
	switch {
	case u == nil:
		ch.Fail(errors.New("the target did not answer REPORT LUNS"))
	case t.aborting:
		u.owner.AbortFailed()
	case u.stage != idle:
	case ch.room(management) == 0:
		ch.Fail(fmt.Errorf("a command to LUN %v timed out, with no credit left to abort it", scsi.SwapLUN(uint64(u.lun))))
	default:
		timeout := ch.session.Timeouts().Management()
		u.owner.Aborting()
		t.aborting, t.deadline, u.stage = true, ch.now()+timeout, aborting
		a := &abort{victim: t.tag}
		ch.manage(&a.Task, a, u, srp.AbortTask, t.tag, timeout)
	}
}

func (ch *Channel) manage(t *Task, o Owner, u *Unit, f srp.Function, victim descriptors.Tag, timeout time.Duration) {
	iu := ch.begin(t, o, u, timeout)
	srp.PutTaskManagement(iu, t.tag, t.lun, f, victim)
}

// Reset sends LUN RESET.
func (ch *Channel) Reset(t *Task, o Owner, u *Unit, timeout time.Duration) {
	ch.manage(t, o, u, srp.LUNReset, 0, timeout)
}

// AbandonBefore follows a reset. The target sends no response for the commands that it ended, but
// does for those sent since.
func (ch *Channel) AbandonBefore(reset *Task) {
	var later []*send
	for s := ch.sent.RemoveLUNHead(reset.lun); s != nil; s = ch.sent.RemoveLUNHead(reset.lun) {
		if s.Tag > reset.tag || !ch.Up() {
			later = append(later, s)
		} else {
			ch.abandon(s, true)
		}
	}
	for _, s := range later {
		ch.sent.Add(s)
	}
}

// Succeeded reports whether task management was answered with FUNCTION COMPLETE.
func Succeeded(m *srp.Message) bool { return m.HasCode && m.Code == 0 }

type abort struct {
	Task
	NoBuffer
	victim descriptors.Tag
}

// A failed abort proves nothing: the victim's response may still come before its new deadline.
// One that succeeds proves little, since illumos answers before it acts.
func (a *abort) Answered(ch *Channel, m *srp.Message) {
	a.unit.abortEnded()
	if Succeeded(m) {
		ch.abandon(ch.sent.FindByTag(a.victim), false)
	}
}

func (a *abort) Unanswered(*Channel, bool) { a.unit.abortEnded() }
func (a *abort) Overdue(*Channel)          { a.unit.owner.AbortFailed() }
