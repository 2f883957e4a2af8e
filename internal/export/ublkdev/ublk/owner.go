package ublk

// The kernel takes a device's commands only from the thread that first asked for its requests. That thread
// fetches, copies and commits, which is most of a request's cost. If it is a front loop, each step between it
// and the engine's loop is a message.

import (
	"srpd/initiator"
	"srpd/reactor"
)

// An Owner is the loop that makes a device's system calls.
type Owner struct {
	Loop  *reactor.Loop
	Front *reactor.Front // Nil if that is the engine's.
}

// messages are one tag's. Each is sent again only in reply to the other.
type messages struct {
	arrival, answer reactor.Message
	descriptor      descriptor
	result          int32
}

func (q *Queue) bindMessages() {
	k := q.kernel
	q.messages = new([Depth]messages)
	for t := range tag(Depth) {
		l := &q.messages[t]
		l.arrival.Deliver = func() { q.arrived(t, l.descriptor) }
		l.answer.Deliver = func() { k.answer(t, l.result) }
	}
}

// fetched runs on the owner's loop, and so does fetchesEnded.
func (q *Queue) fetched(t tag, d descriptor) {
	if front := q.owner.Front; front == nil {
		q.arrived(t, d)
	} else {
		q.messages[t].descriptor = d
		front.Engine.Send(&q.messages[t].arrival)
	}
}

func (q *Queue) fetchesEnded() {
	if front := q.owner.Front; front == nil {
		q.deviceGone()
	} else {
		front.Engine.Send(&reactor.Message{Deliver: q.deviceGone})
	}
}

func (q *Queue) answer(t tag, result int32) {
	if front := q.owner.Front; front == nil {
		q.kernel.answer(t, result)
	} else {
		q.messages[t].result = result
		front.Inbox.Send(&q.messages[t].answer)
	}
}

// answerNow returns when the kernel has every answer that has been given.
func (q *Queue) answerNow() {
	k, front := q.kernel, q.owner.Front
	if front == nil {
		k.answerNow()
		return
	}
	q.owner.Loop.Call(func() {
		front.Inbox.Poll()
		k.answerNow()
	})
}

// A transfer is the copy of a request's data. The buffers and the tag are the owner's until it has ended.
type transfer struct {
	there, back reactor.Message
	kernel      kernel
	buffers     [][]byte
	ok          bool
}

func (s *slot) copy() {
	q, x := s.queue, &s.transfer
	x.kernel, x.buffers = q.kernel, s.request.Buffers()
	front := q.owner.Front
	if front == nil {
		s.makeCopy()
		s.copied(x.ok)
		return
	}
	if x.there.Deliver == nil {
		x.there.Deliver = func() {
			s.makeCopy()
			front.Engine.Send(&x.back)
		}
		x.back.Deliver = func() {
			q.copying--
			s.copied(x.ok)
		}
	}
	s.stage = copying
	q.copying++
	front.Inbox.Send(&x.there)
}

// makeCopy also answers a read, which so need not wait for two more messages.
func (s *slot) makeCopy() {
	x, read := &s.transfer, s.op == initiator.OpRead
	if x.ok = x.kernel.copy(s.tag, x.buffers, read); x.ok && read {
		x.kernel.answer(s.tag, s.payload)
	}
}
