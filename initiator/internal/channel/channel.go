// Package channel is the SRP connections of a session: their login, credits, tasks, probes and task management.
// It knows a LUN only as a Unit, and nothing of disks. A channel is thrown away at its first fault.
package channel

import (
	"errors"
	"fmt"
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/buffers"
	"srpd/initiator/internal/deque"
	"srpd/initiator/internal/scsi"
	"srpd/initiator/internal/srp"
	"srpd/initiator/internal/step"
	"srpd/reactor"
	"srpd/transport"
)

const (
	// maxCommands matches the queue of a kernel NBD device, and the credits that targets give.
	maxCommands = 128
	// spareDescriptors serve probes, task management, and requests from the target.
	spareDescriptors = 12
	sendDepth        = 256
	// responseBytes holds any response: 36 bytes, a response code and at most 252 bytes of sense.
	responseBytes = 1024
	// maxCredits keeps a target's arithmetic from overflowing ours.
	maxCredits = 1 << 20
)

// ErrLoggedOut is an SRP_T_LOGOUT.
var ErrLoggedOut = errors.New("the target logged us out")

type send = descriptors.Send[*Task]

// Timeouts are a channel's two clocks.
type Timeouts struct {
	Command time.Duration // For an answer.
	Path    time.Duration // For any sign of life.
}

// Management is how long each rung of error recovery may take.
func (t Timeouts) Management() time.Duration { return t.Command / 6 }

// A Session is what a group needs of its owner, and what it tells it.
type Session interface {
	Timeouts() Timeouts
	// ProbeLUN names a LUN that is likely to answer.
	ProbeLUN() descriptors.LUN

	// Routed names the local port of the attempt.
	Routed(local transport.Endpoint)
	LoggedIn(took time.Duration)
	LoginFailed(err error)
	// Lost runs the moment that a group which was up fails. err is nil if that was asked for.
	Lost(age time.Duration, err error)
	// Dead runs when every queue pair is gone, and every task has come back.
	Dead()
	AsyncEvent(lun descriptors.LUN, sense scsi.Sense)
}

// Config describes each channel of a group.
type Config struct {
	Sched   reactor.Scheduler
	Session Session
	// LastTag is shared by all channels, so that no tag is ever used twice.
	LastTag   *descriptors.Tag
	Trace     *Trace // It outlives the channel.
	Request   srp.LoginRequest
	QueueSize int // The most commands in flight; 0 means as many as the target allows.
}

type state uint8

const (
	dialling state = iota
	up
	failed
)

// A Channel is one connection: its credits, its descriptors and what is in flight on it.
type Channel struct {
	group   *Group
	config  Config
	session Session
	conn    transport.Conn
	queues  *descriptors.Connection
	ring    descriptors.Ring
	sends   descriptors.Pool[*Task]
	sent    descriptors.List[*Task]

	forFlushes bool
	state      state
	since      time.Duration   // When it was dialled, and then when it came up.
	upAfter    descriptors.Tag // The last that any channel had sent by then.
	local      transport.Endpoint

	credits      int
	mostCredits  int // The most that the target has shown it will give.
	inFlight     int
	maxInFlight  int
	exposedBytes int64 // Of the tasks in flight.

	batch   []*send // Built in this turn, and not yet posted.
	post    step.Step
	replies []*send            // Answers to the target's requests, until their sends complete.
	owed    []reply            // Such answers that wait for room.
	starved deque.Deque[*Unit] // Those that wait for room.
	message srp.Message

	// received is the newest task that the target is known to have. The descriptor of a later one that
	// was given up stays unconfirmed: the adapter may yet read it, and would send its next IU twice.
	received    descriptors.Tag
	unconfirmed []*send

	queries
	liveness
	quarantined []buffers.Buffer
}

type reply struct {
	to  srp.Kind
	tag descriptors.Tag
}

// dial starts a login. It sets the depths of req.
func dial(g *Group, req transport.DialRequest, forFlushes bool) *Channel {
	config := g.config
	ch := &Channel{group: g, config: config, session: config.Session, forFlushes: forFlushes, since: config.Sched.Now(), maxInFlight: maxCommands}
	if n := config.QueueSize; n > 0 {
		ch.maxInFlight = min(n, maxCommands)
	}
	ch.post.Bind(config.Sched, ch.postBatch)
	req.SendDepth, req.RecvDepth = sendDepth, ch.maxInFlight+spareDescriptors
	ch.conn = g.dialer.Dial(req, ch)
	ch.queues = descriptors.NewConnection(ch.conn, sendDepth)
	return ch
}

func (ch *Channel) now() time.Duration { return ch.config.Sched.Now() }

// Up reports whether the channel is logged in.
func (ch *Channel) Up() bool { return ch.state == up }

// Register implements buffers.Registrar.
func (ch *Channel) Register(mem []byte) (transport.Region, error) {
	return ch.conn.Register(mem, transport.RemoteReadWrite)
}

// Deregister implements buffers.Registrar.
func (ch *Channel) Deregister(r transport.Region) {
	if err := ch.conn.Deregister(r); err != nil {
		ch.Fail(err)
	}
}

// Connected implements transport.Handler.
func (ch *Channel) Connected(local transport.Endpoint, privateData []byte) {
	first := ch.group.first
	ch.local = local
	granted, err := srp.ParseLoginResponse(privateData)
	if ch == first {
		ch.session.Routed(local)
	} else if local.GID != first.local.GID {
		err = errors.New("the route has moved to another local port") // So the initiator's name differs.
	}
	if err != nil {
		ch.Fail(err)
		return
	}
	ch.queues.Established(min(granted.IUBytes, ch.config.Request.IUBytes))
	n := ch.maxInFlight + spareDescriptors
	if err = ch.sends.SetUp(ch.queues, n); err == nil {
		if err = ch.setUpScratch(); err == nil {
			err = ch.ring.SetUp(ch.queues, n, responseBytes)
		}
	}
	if err != nil {
		ch.Fail(err)
		return
	}
	now, dialled := ch.now(), ch.since
	ch.state, ch.since, ch.upAfter = up, now, *ch.config.LastTag
	ch.heardAt, ch.answeredAt, ch.movedAt = now, now, now
	ch.addCredits(granted.Credits)
	if ch == first {
		ch.session.LoggedIn(now - dialled)
	}
}

// Failed implements transport.Handler.
func (ch *Channel) Failed(local transport.Endpoint, err error) {
	if local != (transport.Endpoint{}) && ch == ch.group.first {
		ch.session.Routed(local)
	}
	ch.Fail(err)
}

// Fail ends the channel's group, unless this is a further channel that never came up.
func (ch *Channel) Fail(err error) {
	switch {
	case ch.state == failed:
	case ch.Up() || ch == ch.group.first:
		ch.group.Fail(err)
	default:
		ch.stop()
		ch.close()
	}
}

// stop leaves tasks where they are until the queue pair is dead, because until then their memory is the target's.
func (ch *Channel) stop() {
	ch.state = failed
	for _, s := range ch.batch {
		ch.sent.Add(s)
	}
	ch.batch = nil
}

func (ch *Channel) close() { ch.queues.Close(ch.dead) }

func (ch *Channel) dead() {
	for s := ch.sent.RemoveHead(); s != nil; s = ch.sent.RemoveHead() {
		t := ch.retire(s)
		t.owner.Unanswered(ch, t.endedByReset && t.abortRefused)
	}
	for _, b := range ch.quarantined {
		b.EndQuarantine()
	}
	ch.quarantined, ch.unconfirmed = nil, nil
	ch.ring.Destroy()
	ch.sends.Destroy()
	ch.freeScratch()
	ch.group.channelDead(ch)
}

// postBatch sends everything that this turn has built, in one call.
func (ch *Channel) postBatch() {
	if !ch.Up() || len(ch.batch) == 0 {
		return
	}
	n, err := ch.sent.Post(ch.queues, ch.batch...)
	for _, s := range ch.batch[:n] {
		ch.config.Trace.sent(ch.now(), s.IU)
	}
	ch.batch = append(ch.batch[:0], ch.batch[n:]...)
	if err != nil {
		ch.Fail(err)
	}
}

// Completed implements transport.Handler.
func (ch *Channel) Completed(done []transport.Completion) {
	ch.heardAt = ch.now()
	ch.group.first.heardAt, ch.group.first.unackedAt = ch.heardAt, 0
	ch.wakeStarved()
	for _, c := range done {
		if c.Opcode == transport.OpRecv {
			ch.receive(ch.ring.Take(c))
		} else {
			ch.queues.SendCompleted()
			if len(ch.replies) > 0 && ch.replies[0].Delivered() {
				ch.sends.Put(ch.replies[0])
				ch.replies = ch.replies[1:]
			}
		}
		if !ch.Up() {
			return
		}
	}
	if err := ch.ring.Repost(); err != nil {
		ch.Fail(err)
		return
	}
	ch.sendReplies()
	ch.sendQueries()
}

func (ch *Channel) receive(iu []byte) {
	m := &ch.message
	if err := m.Parse(iu); err != nil {
		ch.Fail(err)
		return
	}
	ch.config.Trace.received(ch.now(), m)
	ch.addCredits(m.Credits)
	switch m.Kind {
	case srp.Response:
		ch.group.first.answeredAt = ch.heardAt
		ch.confirm(m.Tag)
		if s := ch.sent.FindByTag(m.Tag); s != nil {
			t := ch.retire(s)
			if t.unit != nil {
				ch.movedAt = ch.heardAt
			}
			if m.Status == byte(scsi.CheckCondition) && scsi.ParseSense(m.Sense).Reset() {
				ch.resetReported(t, scsi.ParseSense(m.Sense))
			}
			// Its owner may send t again at once.
			u, clean := t.unit, t.attends && m.Status == byte(scsi.Good) && !m.HasCode
			t.owner.Answered(ch, m)
			if clean && ch.Up() {
				ch.group.reassign(u, m.Tag)
			}
		}
	case srp.Logout:
		ch.Fail(fmt.Errorf("%w: %s", ErrLoggedOut, srp.LogoutReason(m.Reason)))
	case srp.AsyncEvent:
		if sense := scsi.ParseSense(m.Sense); sense.Key != scsi.NoSense {
			ch.session.AsyncEvent(m.LUN, sense)
		}
		fallthrough
	case srp.CreditRequest:
		// The standard allows a target one open request.
		if ch.owed = append(ch.owed, reply{m.Kind, m.Tag}); len(ch.owed) > maxCommands {
			ch.Fail(errors.New("the target sends requests faster than it takes their answers"))
		}
	}
}

func (ch *Channel) sendReplies() {
	for ch.Up() && len(ch.owed) > 0 && ch.sends.Free() > 0 && ch.queues.Room() > len(ch.batch) {
		s := ch.sends.Get()
		s.Build(ch.owed[0].tag, nil)
		srp.PutReply(s.IU, ch.owed[0].to, s.Tag)
		ch.owed = append(ch.owed[:0], ch.owed[1:]...)
		ch.replies = append(ch.replies, s)
		if err := s.PostReply(); err != nil {
			ch.Fail(err)
		}
	}
}
