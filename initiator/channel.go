package initiator

import (
	"errors"
	"fmt"
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/scsi"
	"srpd/initiator/internal/srp"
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

// A task is anything that is sent and awaits a response.
type task struct {
	owner    owner
	lun      descriptors.LUN
	path     *path // Nil for a probe, or a question about the whole target.
	tag      descriptors.Tag
	sentAt   time.Duration
	deadline time.Duration
	aborting bool
}

// LUN implements descriptors.Request.
func (t *task) LUN() descriptors.LUN { return t.lun }

// An owner hears exactly one of answered and unanswered for each send.
type owner interface {
	answered(ch *channel, m *srp.Message)
	// unanswered runs once no response can matter and the task's memory is safe to use. fenced
	// says that a LUN reset has ended the task.
	unanswered(ch *channel, fenced bool)
	// overdue runs at every tick past the deadline.
	overdue(ch *channel)
	// quarantine gives up, for the life of the channel, memory that the target may still touch.
	// If it cannot, the channel must die instead.
	quarantine(ch *channel) bool
}

type send = descriptors.Send[*task]

// A channel is one connection: its credits, its descriptors and what is in flight on it.
type channel struct {
	s       *Session
	request srp.LoginRequest
	conn    transport.Conn
	queues  *descriptors.Connection
	ring    descriptors.Ring
	sends   descriptors.Pool[*task]
	sent    descriptors.List[*task]

	up, failed     bool
	since          time.Duration // When it was dialled, and then when it came up.
	immediateBytes int

	credits     int
	mostCredits int // The most that the target has shown it will give.
	inFlight    int
	maxInFlight int

	batch   []*send // Built in this turn, and not yet posted.
	post    step
	replies []*send      // Answers to the target's requests, until their sends complete.
	owed    []reply      // Such answers that wait for room.
	starved deque[*path] // Paths whose disks wait for room.
	message srp.Message

	queries
	liveness
	quarantined []quarantined
}

type reply struct {
	to  srp.Kind
	tag descriptors.Tag
}

type quarantined struct {
	disk *Disk
	buf  buffer
}

func newChannel(s *Session, request srp.LoginRequest) *channel {
	ch := &channel{s: s, request: request, since: s.in.now(), maxInFlight: maxCommands}
	if n := s.target.QueueSize; n > 0 {
		ch.maxInFlight = min(n, maxCommands)
	}
	ch.post.bind(s.in.sched, ch.postBatch)
	return ch
}

// Connected implements transport.Handler.
func (ch *channel) Connected(local transport.Endpoint, privateData []byte) {
	s := ch.s
	s.local = local
	granted, err := srp.ParseLoginResponse(privateData)
	if err != nil {
		ch.fail(err)
		return
	}
	iuBytes := min(granted.IUBytes, ch.request.IUBytes)
	if granted.Immediate && ch.request.Immediate {
		ch.immediateBytes = iuBytes - srp.ImmediateOffset
	}
	ch.queues.Established(iuBytes, srp.ImmediateOffset)
	n := ch.maxInFlight + spareDescriptors
	if err = ch.sends.SetUp(ch.queues, n); err == nil {
		if err = ch.setUpScratch(); err == nil {
			err = ch.ring.SetUp(ch.queues, n, responseBytes)
		}
	}
	if err != nil {
		ch.fail(err)
		return
	}
	now := s.in.now()
	s.login.took, s.login.timeouts = now-ch.since, 0
	ch.up, ch.since = true, now
	ch.heardAt, ch.answeredAt = now, now
	ch.addCredits(granted.Credits)
	s.connected()
}

// Failed implements transport.Handler.
func (ch *channel) Failed(local transport.Endpoint, err error) {
	if local != (transport.Endpoint{}) {
		ch.s.local = local
	}
	ch.fail(err)
}

// fail ends the channel; err is nil if that was asked for. Tasks stay where they are until the
// queue pair is dead, because until then their memory is the target's.
func (ch *channel) fail(err error) {
	if ch.failed {
		return
	}
	wasUp := ch.up
	ch.up, ch.failed = false, true
	for _, s := range ch.batch {
		ch.sent.Add(s)
	}
	ch.batch = nil
	if wasUp {
		ch.s.lost(ch.s.in.now()-ch.since, err)
	} else if err != nil {
		ch.s.loginFailed(err)
	}
	ch.queues.Close(ch.dead)
}

func (ch *channel) dead() {
	for s := ch.sent.RemoveHead(); s != nil; s = ch.sent.RemoveHead() {
		ch.retire(s).owner.unanswered(ch, false)
	}
	for _, q := range ch.quarantined {
		q.disk.quarantined--
		q.buf.release()
	}
	ch.quarantined = nil
	ch.ring.Destroy()
	ch.sends.Destroy()
	ch.freeScratch()
	ch.s.ch = nil
	ch.s.tick()
}

// A class is a kind of task, by its claim on the last credits.
type class uint8

const (
	management class = iota
	probing
	ordinary
)

// room says how many tasks of a class could be sent now. The last credit is kept for task
// management, and a few before it for probes.
func (ch *channel) room(c class) int {
	if !ch.up {
		return 0
	}
	credits, slots := ch.credits, min(ch.sends.Free(), ch.queues.Room()-len(ch.batch))
	switch c {
	case management:
		slots--
	case probing:
		credits, slots = credits-1, slots-spareDescriptors/2
	case ordinary:
		credits, slots = credits-1, slots-spareDescriptors
		// A target may hold credits back until they run low, so an idle channel keeps none.
		if keep := min(ch.mostCredits/3, 1+ch.mostCredits/32, maxProbes); ch.inFlight > ch.probes {
			credits -= keep
		} else if credits > 0 {
			credits = max(credits-keep, 1)
		}
	}
	return max(min(credits, slots), 0)
}

// begin spends a credit on t, and returns the IU for the caller to fill at once.
func (ch *channel) begin(t *task, timeout time.Duration) []byte {
	in := ch.s.in
	in.lastTag++
	t.tag, t.sentAt, t.aborting = in.lastTag, in.now(), false
	t.deadline = t.sentAt + timeout
	ch.credits--
	ch.inFlight++
	if t.path != nil {
		t.path.inFlight++
	}
	s := ch.sends.Get()
	s.Build(t.tag, t)
	ch.batch = append(ch.batch, s)
	ch.post.soon()
	return s.IU
}

// retire frees the descriptor of a task that has left the sent list.
func (ch *channel) retire(s *send) *task {
	t := s.Request
	ch.sends.Put(s)
	ch.inFlight--
	if t.path != nil {
		t.path.inFlight--
		t.path.wakeDisk()
	}
	return t
}

// postBatch sends everything that this turn has built, in one call.
func (ch *channel) postBatch() {
	if !ch.up || len(ch.batch) == 0 {
		return
	}
	n, err := ch.sent.Post(ch.queues, ch.batch...)
	ch.batch = append(ch.batch[:0], ch.batch[n:]...)
	if err != nil {
		ch.fail(err)
	}
}

// Completed implements transport.Handler.
func (ch *channel) Completed(done []transport.Completion) {
	ch.heardAt, ch.unackedAt = ch.s.in.now(), 0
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
		if !ch.up {
			return
		}
	}
	if err := ch.ring.Repost(); err != nil {
		ch.fail(err)
		return
	}
	ch.sendReplies()
	ch.sendQueries()
}

// wakeStarved lets the disks that went without go first, each in its turn.
func (ch *channel) wakeStarved() {
	if ch.starved.n > 1 {
		ch.starved.pushBack(ch.starved.pop())
	}
	for ch.starved.n > 0 {
		p := ch.starved.pop()
		p.starved = false
		p.wakeDisk()
	}
}

func (ch *channel) addCredits(delta int32) {
	ch.credits = max(min(ch.credits+int(delta), maxCredits), -maxCredits)
	ch.mostCredits = max(ch.mostCredits, ch.credits)
}

func (ch *channel) receive(iu []byte) {
	m := &ch.message
	if err := m.Parse(iu); err != nil {
		ch.fail(err)
		return
	}
	ch.addCredits(m.Credits)
	switch m.Kind {
	case srp.Response:
		ch.answeredAt = ch.heardAt
		if s := ch.sent.FindByTag(m.Tag); s != nil {
			ch.retire(s).owner.answered(ch, m)
		}
	case srp.Logout:
		ch.fail(fmt.Errorf("the target logged us out: %s", srp.LogoutReason(m.Reason)))
	case srp.AsyncEvent:
		if sense := scsi.ParseSense(m.Sense); sense.Key != scsi.NoSense {
			ch.s.asyncEvent(m.LUN, sense)
		}
		fallthrough
	case srp.CreditRequest:
		// The standard allows a target one open request.
		if ch.owed = append(ch.owed, reply{m.Kind, m.Tag}); len(ch.owed) > maxCommands {
			ch.fail(errors.New("the target sends requests faster than it takes their answers"))
		}
	}
}

func (ch *channel) sendReplies() {
	for ch.up && len(ch.owed) > 0 && ch.sends.Free() > 0 && ch.queues.Room() > len(ch.batch) {
		s := ch.sends.Get()
		s.Build(ch.owed[0].tag, nil)
		srp.PutReply(s.IU, ch.owed[0].to, s.Tag)
		ch.owed = append(ch.owed[:0], ch.owed[1:]...)
		ch.replies = append(ch.replies, s)
		if err := s.PostReply(); err != nil {
			ch.fail(err)
		}
	}
}
