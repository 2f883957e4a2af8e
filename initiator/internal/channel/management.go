package channel

// A command that passes its deadline is aborted. If the target answers, the command is given up,
// with its buffer in quarantine. If not, the LUN has stalled: all its I/O is given up, and it takes
// none until the target answers. Neither costs the connection, which other LUNs are using.

import (
	"fmt"
	"slices"
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/scsi"
	"srpd/initiator/internal/srp"
	"srpd/internal/backoff"
)

// afterReset is how long a command that another host's reset may have dropped is waited for, both
// before its abort and after.
const afterReset = 300 * time.Millisecond

// scstReset is the unit attention that follows a LUN RESET on SCST.
const scstReset scsi.Code = 0x2900

// Escalate is the Overdue of a command. A unit aborts one command at a time, so that a stuck LUN
// cannot take every credit.
func (ch *Channel) Escalate(t *Task) {
	switch u := t.unit; {
	case t.abortRefused:
		// After a reset that the target has reported, a task that it does not know has ended.
		ch.sent.Remove(t.send)
		ch.abandon(t.send, t.endedByReset)
	case u.stage != idle:
	case ch.room(management) == 0:
		ch.Fail(fmt.Errorf("a command to LUN %v timed out, with no credit left to abort it", scsi.SwapLUN(uint64(u.lun))))
	default:
		if !t.beforeReset {
			u.owner.Aborting()
		}
		u.stage = aborting
		ch.sendAbort(u, t.tag, 0)
	}
}

type abort struct {
	Task
	NoBuffer
	victim  descriptors.Tag
	repeats int
}

func (ch *Channel) sendAbort(u *Unit, victim descriptors.Tag, repeats int) {
	u.abort = &abort{victim: victim, repeats: repeats}
	ch.manage(&u.abort.Task, u.abort, u, srp.AbortTask, victim, ch.session.Timeouts().Management())
}

func (ch *Channel) manage(t *Task, o Owner, u *Unit, f srp.Function, victim descriptors.Tag, timeout time.Duration) {
	iu := ch.begin(t, o, u, managing, timeout)
	srp.PutTaskManagement(iu, t.tag, t.lun, f, victim)
}

// Succeeded reports whether task management was answered with FUNCTION COMPLETE.
func Succeeded(m *srp.Message) bool { return m.HasCode && m.Code == 0 }

// A refused abort proves nothing: the victim's response may be on its way. One that succeeds proves
// little, since illumos answers before it acts.
func (a *abort) Answered(ch *Channel, m *srp.Message) {
	u := a.unit
	u.abort, u.running = nil, slices.DeleteFunc(u.running, func(t descriptors.Tag) bool { return t == a.victim })
	if Succeeded(m) {
		ch.abandon(ch.sent.FindByTag(a.victim), false)
	} else if s := ch.sent.First(func(t *Task) bool { return t.tag == a.victim }); s != nil {
		t, wait := s.Request, ch.session.Timeouts().Management()
		if t.beforeReset {
			wait = afterReset
		}
		t.abortRefused, t.deadline = true, ch.now()+wait
	}
	ch.abortNext(u)
}

// Unanswered follows a reset, which may have swallowed the abort.
func (a *abort) Unanswered(ch *Channel, _ bool) {
	if u := a.unit; u.abort == a {
		u.abort = nil
		ch.abortNext(u)
	}
}

func (ch *Channel) abortNext(u *Unit) {
	switch {
	case !ch.Up():
	case !u.HoldsWrites():
		u.stage = idle
		now := ch.now()
		// A reset may have dropped a whole queue, which must not take a tick for each command.
		s := ch.sent.First(func(t *Task) bool { return t.unit == u && t.beforeReset && !t.abortRefused && now >= t.deadline })
		if s != nil && ch.room(management) > 0 {
			ch.Escalate(s.Request)
		}
	case ch.room(management) > 0:
		ch.sendAbort(u, u.running[0], 0)
	default:
		ch.Fail(fmt.Errorf("writes to LUN %v are stuck, with no credit left to abort them", scsi.SwapLUN(uint64(u.lun))))
	}
}

func (a *abort) Overdue(ch *Channel) {
	u := a.unit
	if u.stage != stalled {
		ch.stall(u)
	}
	// The answer may have been lost. Each repeat holds a credit, so they grow ever rarer, and leave one for probes.
	timeout := ch.session.Timeouts().Command
	repeat := backoff.Schedule{First: timeout, Limit: 4096 * timeout}
	if ch.now()-a.sentAt >= repeat.After(a.repeats+1) && ch.room(probing) > 1 {
		ch.Forget(&a.Task)
		ch.sendAbort(u, a.victim, a.repeats+1)
	}
	if ch.Up() {
		u.owner.Stalled()
	}
}

// stall gives up the unit's I/O, so that it can go by another path or meet its deadline.
func (ch *Channel) stall(u *Unit) {
	u.stage = stalled
	for ch.Up() {
		s := ch.sent.First(func(t *Task) bool { return t.unit == u && (t.kind == reading || t.kind == writing) })
		if s == nil {
			break
		}
		if s.Request.kind == writing {
			u.running = append(u.running, s.Tag)
		}
		ch.sent.Remove(s)
		ch.abandon(s, false)
	}
}

// Reset sends LUN RESET.
func (ch *Channel) Reset(t *Task, o Owner, u *Unit, timeout time.Duration) {
	ch.manage(t, o, u, srp.LUNReset, 0, timeout)
}

// Forget stops waiting for task management. Its owner hears nothing more.
func (ch *Channel) Forget(t *Task) {
	ch.sent.Remove(t.send)
	ch.retire(t.send)
}

// AbandonBefore follows a reset. The target sends no response for the commands that it ended, but
// does for those sent since.
func (ch *Channel) AbandonBefore(reset *Task) {
	for _, ch := range ch.group.channels {
		for ch.Up() && ch.sent.First(func(t *Task) bool { return t.lun == reset.lun && t.tag < reset.tag }) != nil {
			ch.abandon(ch.sent.RemoveLUNHead(reset.lun), true)
		}
	}
}

// resetReported shortens the wait for commands older than the one that met the unit attention.
// SCST's reset drops the queued commands of other hosts with no answer. It also holds new commands until it
// has ended, so none that is older than its notice still runs. Other targets run those, and their notice differs.
func (ch *Channel) resetReported(by *Task, sense scsi.Sense) {
	for _, s := range ch.sent.AppendTo(nil) {
		if t := s.Request; t.unit != nil && t.lun == by.lun && t.tag < by.tag && t.kind != managing {
			t.beforeReset, t.deadline = true, min(t.deadline, ch.now()+afterReset)
			t.endedByReset = t.endedByReset || sense.Code == scstReset
		}
	}
}
