package channel

import (
	"errors"
	"slices"
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/buffers"
	"srpd/initiator/internal/scsi"
	"srpd/initiator/internal/srp"
)

type kind uint8

const (
	asking  kind = iota // A probe or a query.
	reading             // Also a flush.
	writing
	managing
)

// A Task is anything that is sent and awaits a response.
type Task struct {
	owner    Owner
	kind     kind
	lun      descriptors.LUN
	unit     *Unit // Nil for a probe.
	send     *send
	exposed  buffers.Buffer
	tag      descriptors.Tag
	sentAt   time.Duration
	deadline time.Duration

	attends      bool // The target answers it with a unit attention, if there is one.
	abortRefused bool
	beforeReset  bool
	endedByReset bool
}

// Tag names the latest send. Later ones have higher tags.
func (t *Task) Tag() descriptors.Tag { return t.tag }

// BeforeReset reports whether the LUN has been reset since the task was sent.
func (t *Task) BeforeReset() bool { return t.beforeReset }

// Unit is that of the latest send.
func (t *Task) Unit() *Unit { return t.unit }

// LUN implements descriptors.Request.
func (t *Task) LUN() descriptors.LUN { return t.lun }

// SentAt is when the task was last sent.
func (t *Task) SentAt() time.Duration { return t.sentAt }

// An Owner hears exactly one of Answered and Unanswered for each send.
type Owner interface {
	Answered(ch *Channel, m *srp.Message)
	// Unanswered runs once no response can matter and the task's memory is safe to use. fenced
	// says that a LUN reset has ended the task.
	Unanswered(ch *Channel, fenced bool)
	// Overdue runs at every tick past the deadline.
	Overdue(ch *Channel)
	// Quarantine gives up, for the life of the channel, memory that the target may still touch.
	// If it cannot, the channel must die instead.
	Quarantine(ch *Channel) bool
}

// NoBuffer is the Quarantine of tasks that lend the target no memory.
type NoBuffer struct{}

// Quarantine implements Owner.
func (NoBuffer) Quarantine(*Channel) bool { return true }

// A Command is a SCSI command with its data, if it has any.
type Command struct {
	CDB     scsi.CDB
	Data    buffers.Buffer
	Out     bool // The data goes to the target.
	Timeout time.Duration
}

// Send spends a credit on a command. An error means that its memory cannot be registered.
func (ch *Channel) Send(t *Task, o Owner, u *Unit, c *Command) error {
	kind := reading
	if c.Out {
		kind = writing
	}
	if c.Data.None() {
		ch.beginCommand(t, o, u, kind, &c.CDB, c.Timeout)
		return nil
	}
	addr, key, err := c.Data.Expose(ch)
	if err == nil {
		srp.PutDirect(ch.beginCommand(t, o, u, kind, &c.CDB, c.Timeout), c.Out, addr, key, int(c.Data.Len()))
		t.exposed = c.Data
		ch.exposedBytes += c.Data.Len()
		u.exposedBytes += c.Data.Len()
	}
	return err
}

func (ch *Channel) beginCommand(t *Task, o Owner, u *Unit, k kind, cdb *scsi.CDB, timeout time.Duration) []byte {
	iu := ch.begin(t, o, u, k, timeout)
	srp.PutCommand(iu, t.tag, t.lun, cdb)
	t.attends = k != asking || *cdb == scsi.TestUnitReady()
	return iu
}

// begin spends a credit on t, and returns the IU for the caller to fill at once.
func (ch *Channel) begin(t *Task, o Owner, u *Unit, k kind, timeout time.Duration) []byte {
	*ch.config.LastTag++
	s, now := ch.sends.Get(), ch.now()
	*t = Task{owner: o, kind: k, lun: t.lun, unit: u, send: s, tag: *ch.config.LastTag, sentAt: now, deadline: now + timeout}
	ch.credits--
	ch.inFlight++
	if u != nil {
		t.lun = u.lun
		u.inFlight++
	}
	s.Build(t.tag, t)
	ch.batch = append(ch.batch, s)
	ch.post.Soon()
	return s.IU
}

// retire frees the descriptor of a task that has left the sent list.
func (ch *Channel) retire(s *send) *Task {
	t := s.Request
	if t.send = nil; t.tag <= ch.received {
		ch.sends.Put(s)
	} else {
		s.Request, ch.unconfirmed = nil, append(ch.unconfirmed, s)
	}
	t.exposed.Withdraw()
	ch.inFlight--
	if u := t.unit; u != nil {
		u.inFlight--
		u.took = ch.now() - t.sentAt
		ch.exposedBytes -= t.exposed.Len()
		u.exposedBytes -= t.exposed.Len()
		u.owner.Wake()
	}
	return t
}

// confirm notes that the target has received a task, and so all before it.
func (ch *Channel) confirm(tag descriptors.Tag) {
	if tag <= ch.received || tag > *ch.config.LastTag {
		return
	}
	ch.received = tag
	ch.unconfirmed = slices.DeleteFunc(ch.unconfirmed, func(s *send) bool {
		if s.Tag <= tag {
			ch.sends.Put(s)
		}
		return s.Tag <= tag
	})
}

// abandon gives up on a task that has left the sent list with no response, while the queue pair
// lives on.
func (ch *Channel) abandon(s *send, fenced bool) {
	if s == nil {
		return
	}
	t := s.Request
	if !t.owner.Quarantine(ch) {
		ch.sent.Add(s)
		ch.Fail(errors.New("too much memory of aborted commands is in quarantine"))
		return
	}
	if t.unit != nil && t.kind != managing {
		t.unit.owner.ResponseLost()
	}
	ch.retire(s).owner.Unanswered(ch, fenced)
}

// AnsweredBetween reports whether every command to the unit that was sent between two tags has come back.
func (ch *Channel) AnsweredBetween(u *Unit, after, before descriptors.Tag) bool {
	return ch.sent.First(func(t *Task) bool { return t.unit == u && after < t.tag && t.tag < before && t.kind != managing }) == nil
}

// Oldest is how long the unit's oldest task has been in flight, on any channel.
func (g *Group) Oldest(u *Unit) (age time.Duration) {
	for _, u := range [...]*Unit{u, u.flush} {
		if ch := g.For(u); u.inFlight > 0 {
			if s := ch.sent.First(func(t *Task) bool { return t.unit == u }); s != nil {
				age = max(age, ch.now()-s.Request.sentAt)
			}
		}
	}
	return age
}

// Quarantine takes over one holder of a buffer, until the queue pair is dead.
func (ch *Channel) Quarantine(b buffers.Buffer) {
	b.Quarantine()
	ch.quarantined = append(ch.quarantined, b)
}

// Result reads a command's outcome. A response code means that the target did not like the IU.
func Result(m *srp.Message) scsi.Result {
	if m.HasCode && m.Code != 0 {
		return scsi.Result{Status: scsi.TaskAborted}
	}
	return scsi.Result{Status: scsi.Status(m.Status), Sense: scsi.ParseSense(m.Sense)}
}
