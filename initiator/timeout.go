package initiator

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

func (ch *channel) watch(now time.Duration) {
	settings := ch.s.settings
	half := settings.PathTimeout / 2
	switch {
	case ch.unackedAt != 0:
		if now-ch.unackedAt >= half {
			ch.fail(fmt.Errorf("the path was silent for %v", (now - ch.heardAt).Round(100*time.Millisecond)))
			return
		}
	// While the target takes probes without answering, space them out to make the credits last.
	case now-ch.heardAt >= half<<max(ch.probes-1, 0) && ch.probes < maxProbes && ch.room(probing) > 0:
		ch.probe(now)
	}
	if ch.inFlight == 0 && ch.room(ordinary) == 0 && now-ch.answeredAt >= settings.CommandTimeout {
		ch.fail(errors.New("the target gives no credits"))
		return
	}
	ch.sendQueries()
	ch.scratch = ch.sent.AppendTo(ch.scratch[:0])
	for _, s := range ch.scratch {
		if t := s.Request; ch.up && t != nil && now >= t.deadline {
			t.owner.overdue(ch)
		}
	}
}

// bare is for tasks that lend the target no memory.
type bare struct{}

func (bare) quarantine(*channel) bool { return true }

// A probe is an INQUIRY for no bytes, which touches no medium and eats no unit attention.
type probe struct {
	task
	bare
}

func (ch *channel) probe(now time.Duration) {
	p := &probe{}
	p.owner = p
	for _, path := range ch.s.paths {
		if path.state == PathUp {
			p.lun = path.wire
			break
		}
	}
	ch.probes++
	ch.unackedAt = now
	ch.queues.SignalNext()
	cdb := scsi.Inquiry(0)
	iu := ch.begin(&p.task, ch.s.settings.CommandTimeout)
	srp.PutCommand(iu, p.tag, p.lun, &cdb)
}

func (p *probe) answered(ch *channel, _ *srp.Message) { ch.probes-- }
func (p *probe) unanswered(ch *channel, _ bool)       { ch.probes-- }

func (p *probe) overdue(ch *channel) {
	switch {
	case ch.answeredAt > p.sentAt: // Some reset swallowed it.
		ch.abandon(ch.sent.FindByTag(p.tag), false)
	case ch.inFlight == ch.probes: // Otherwise the commands' own deadlines decide.
		ch.fail(errors.New("the target takes commands but answers none"))
	}
}

// abandon gives up on a task that has left the sent list with no response, while the queue pair
// lives on.
func (ch *channel) abandon(s *send, fenced bool) {
	if s == nil {
		return
	}
	if !s.Request.owner.quarantine(ch) {
		ch.sent.Add(s)
		ch.fail(errors.New("too many buffers of aborted commands are in quarantine"))
		return
	}
	ch.retire(s).owner.unanswered(ch, fenced)
}

// patience is how long each rung of the ladder may take.
func (s Settings) patience() time.Duration { return s.CommandTimeout / 6 }

// escalate takes an overdue command one rung up the ladder. A path aborts one command at a time,
// so that a stuck LUN cannot take every credit.
func (ch *channel) escalate(t *task) {
	p := t.path
	switch {
	case p == nil:
		ch.fail(errors.New("the target did not answer REPORT LUNS"))
	case t.aborting:
		p.giveUp()
	case p.aborting || p.stuck:
	case ch.room(management) == 0:
		ch.fail(fmt.Errorf("a command to LUN %v timed out, with no credit left to abort it", p.lun))
	default:
		patience := ch.s.settings.patience()
		ch.s.in.logf(LevelWarn, ch.s, p.disk, "a command to LUN %v timed out; aborting it", p.lun)
		t.aborting, t.deadline, p.aborting = true, ch.s.in.now()+patience, true
		a := &abort{victim: t.tag}
		ch.manage(&a.task, a, p, srp.AbortTask, t.tag, patience)
	}
}

func (ch *channel) manage(t *task, o owner, p *path, f srp.Function, victim descriptors.Tag, timeout time.Duration) {
	t.owner, t.path, t.lun = o, p, p.wire
	iu := ch.begin(t, timeout)
	srp.PutTaskManagement(iu, t.tag, t.lun, f, victim)
}

func succeeded(m *srp.Message) bool { return m.HasCode && m.Code == 0 }

type abort struct {
	task
	bare
	victim descriptors.Tag
}

// A failed abort proves nothing: the victim's response may still come before its new deadline.
// One that succeeds proves little, since illumos answers before it acts.
func (a *abort) answered(ch *channel, m *srp.Message) {
	a.path.aborting = false
	if succeeded(m) {
		ch.abandon(ch.sent.FindByTag(a.victim), false)
	}
}

func (a *abort) unanswered(*channel, bool) { a.path.aborting = false }
func (a *abort) overdue(*channel)          { a.path.giveUp() }

// giveUp follows an abort that did not help. The reset is the disk's to send, because it ends
// commands on every path. Where no reset may be sent, the connection goes.
func (p *path) giveUp() {
	switch d := p.disk; {
	case p.stuck:
	case d != nil && p.state == PathUp && d.settings.Fence == FenceLUNReset && !d.settings.ReadOnly:
		p.stuck, p.stuckAt = true, d.in.now()
		d.oweFence()
	default:
		p.s.ch.fail(fmt.Errorf("a command to LUN %v timed out and could not be aborted", p.lun))
	}
}
