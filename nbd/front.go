package nbd

// Copying through the socket is most of a request's cost, so a Conn can have a front loop make its
// socket calls. Nothing else moves: parsing, the requests and their outcomes stay on the engine's loop.
//
// The engine lends the front one receive and one send at a time, each with the memory that it names. The
// front waits for the socket, makes the call, and returns it with the number of bytes moved. Until
// then the engine neither touches nor releases that memory, and a reply does not count as told.
//
// The front judges nothing. On an error, the end of the stream, Drain or Abort, the socket is
// recalled, and the engine carries on as if it had never been away.

import (
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"srpd/reactor"
)

const (
	// A call is kept until it has moved a whole payload or reply, but not beyond maxCallBytes, so that
	// one client cannot keep the front from others,
	maxCallBytes = 1 << 20
	// nor through progress after maxCallTime, so that a slow client is not taken for a stuck one.
	maxCallTime = 10 * time.Millisecond
)

// A socketCall is a receive or a send that can be lent.
type socketCall struct {
	lent         bool // Owned by the engine.
	there, back  reactor.Message
	trap, flags  uintptr
	waitsFor     reactor.Events
	iovecs       []unix.Iovec // This and the rest go with the message.
	enough       int          // Bytes that are worth a return.
	moved        int
	failed       bool
	began, spent time.Duration
}

// A relay is the engine's side of the exchange.
type relay struct {
	at, wanted *reactor.Front // Nil is the engine. The front may read at while it holds a message or a call.
	recalling  bool
	pinned     bool // The socket stays with the engine from now on.

	receive, send    socketCall
	direct, offered  int // Of those two.
	recall, recalled reactor.Message
	remote           remote
}

type direction int

const (
	receiving direction = iota
	sending
)

// A remote is the front's side.
type remote struct {
	conn     *Conn          // Only for its fd, and relay.at.
	held     [2]*socketCall // By direction.
	watching reactor.Events
}

// MoveTo has a front loop make the socket calls from now on, or with nil the Conn's own. No request
// has to end first. The Conn must end before the front does.
func (c *Conn) MoveTo(front *reactor.Front) {
	if c.relay.remote.conn == nil {
		c.bindMessages()
	}
	c.relay.wanted = front
	c.soon()
}

func (c *Conn) bindMessages() {
	r := &c.relay
	r.remote.conn = c
	r.receive = socketCall{trap: unix.SYS_RECVMSG, waitsFor: reactor.Readable}
	r.send = socketCall{trap: unix.SYS_SENDMSG, flags: unix.MSG_NOSIGNAL, waitsFor: reactor.Writable}
	r.receive.there.Deliver = func() { r.remote.take(receiving, &r.receive) }
	r.send.there.Deliver = func() { r.remote.take(sending, &r.send) }
	r.receive.back.Deliver, r.send.back.Deliver = c.receiveReturned, c.sendReturned
	r.recall.Deliver, r.recalled.Deliver = r.remote.giveUp, c.returned
}

func (r *relay) away() bool { return r.at != nil }

// pin brings the socket back for good.
func (r *relay) pin() {
	r.pinned = true
	r.move()
}

// move takes the next step towards where the socket is wanted. The way between fronts is through the engine.
func (r *relay) move() {
	if r.pinned {
		r.wanted = nil
	}
	switch {
	case r.at == r.wanted || r.recalling:
	case r.at == nil:
		r.at = r.wanted
	default:
		r.recalling = true
		r.at.Inbox.Send(&r.recall)
	}
}

// lend sends the front whichever calls are due.
func (c *Conn) lend() {
	r := &c.relay
	if r.recalling {
		return
	}
	if !r.send.lent && len(c.replies) > 0 {
		if r.offered = c.gatherReplies(); !c.blocked {
			c.movedAt = c.loop.Now()
		}
		c.lendCall(&r.send, c.replies[0].replyBytes()-c.sent)
	}
	if !r.receive.lent && c.wantsInput() {
		c.peek.stop()
		r.direct, _ = c.gatherInput()
		c.lendCall(&r.receive, c.peek.bytes+max(r.direct, 1))
	}
}

func (c *Conn) lendCall(k *socketCall, enough int) {
	k.iovecs, c.iovecs = c.iovecs, k.iovecs
	k.lent, k.enough, k.moved, k.failed, k.spent = true, min(enough, maxCallBytes), 0, false, 0
	c.relay.at.Inbox.Send(&k.there)
}

func (c *Conn) takeBack(k *socketCall) {
	k.lent = false
	c.usage.SocketTime += k.spent
	if k.failed {
		c.relay.pin()
	}
	c.soon()
}

func (c *Conn) receiveReturned() {
	r := &c.relay
	c.takeBack(&r.receive)
	if n := c.peek.taken(r.receive.moved); c.draining {
		c.dropIncoming()
	} else if n > 0 {
		c.arrived(n, r.direct)
	}
}

func (c *Conn) sendReturned() {
	r := &c.relay
	c.takeBack(&r.send)
	if c.blocked = r.send.moved < r.offered; r.send.moved > 0 {
		c.movedAt = c.loop.Now()
		c.retire(r.send.moved)
	}
}

// returned follows the return of both calls, since the mailbox keeps their order.
func (c *Conn) returned() {
	c.relay.at, c.relay.recalling = nil, false
	if c.closed {
		c.release()
	}
	c.soon()
}

// The rest runs on the front.

func (r *remote) take(i direction, k *socketCall) {
	r.held[i], k.began = k, r.conn.relay.at.Loop.Now()
	r.try(i)
}

func (r *remote) event(events reactor.Events) {
	for i, k := range &r.held {
		if k != nil && events&(k.waitsFor|reactor.Closed) != 0 {
			r.try(direction(i))
		}
	}
}

// try calls until the socket would block, after which any change is an event.
func (r *remote) try(i direction) {
	k, loop := r.held[i], r.conn.relay.at.Loop
	for {
		began := time.Now()
		n, errno := transfer(k.trap, r.conn.fd, k.iovecs, k.flags)
		k.spent += time.Since(began)
		if errno == unix.EAGAIN {
			if k.failed = r.watch() != nil; !k.failed {
				return
			}
			break
		}
		k.moved, k.failed = k.moved+n, n == 0
		if k.failed || k.moved >= k.enough || loop.Now()-k.began >= maxCallTime {
			break
		}
		k.skip(n)
	}
	r.giveBack(i)
}

// skip takes n bytes off the front of the iovecs, and keeps the array for its next use.
func (k *socketCall) skip(n int) {
	done := 0
	for ; n >= int(k.iovecs[done].Len); done++ {
		n -= int(k.iovecs[done].Len)
	}
	k.iovecs = k.iovecs[:copy(k.iovecs, k.iovecs[done:])]
	v := &k.iovecs[0]
	v.Base = &unsafe.Slice(v.Base, v.Len)[n]
	v.SetLen(int(v.Len) - n)
}

// watch asks for room only while a send waits for it, or every reply that the client takes would
// wake the front.
func (r *remote) watch() error {
	was, loop := r.watching, r.conn.relay.at.Loop
	r.watching = reactor.Readable | reactor.OnChange
	if r.held[sending] != nil {
		r.watching |= reactor.Writable
	}
	switch was {
	case r.watching:
		return nil
	case 0:
		return loop.Watch(r.conn.fd, r.watching, r.event)
	}
	return loop.Rewatch(r.conn.fd, r.watching)
}

func (r *remote) giveBack(i direction) {
	k := r.held[i]
	r.held[i] = nil
	r.conn.relay.at.Engine.Send(&k.back)
}

func (r *remote) giveUp() {
	front := r.conn.relay.at
	for i, k := range &r.held {
		if k != nil {
			r.giveBack(direction(i))
		}
	}
	if r.watching != 0 {
		front.Loop.Forget(r.conn.fd)
		r.watching = 0
	}
	front.Engine.Send(&r.conn.relay.recalled)
}
