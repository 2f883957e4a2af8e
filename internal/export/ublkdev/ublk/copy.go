package ublk

// Copying is most of a large request's cost, and is the one call that the kernel takes from any thread.
// So a front loop can make it. The request's buffers and its tag are the front's until the letter returns.

import (
	"time"

	"srpd/initiator"
	"srpd/reactor"
)

// A loan is a copy that a front loop makes.
type loan struct {
	there, back reactor.Letter
	// These go with the letters.
	kernel  kernel
	front   *reactor.Front
	buffers [][]byte
	ok      bool
	spent   time.Duration
}

// MoveTo implements engine.Client. Copies that have begun end where they are.
func (q *Queue) MoveTo(front *reactor.Front) { q.front = front }

func (s *slot) copy() {
	q, l := s.queue, &s.loan
	l.kernel, l.front, l.buffers = q.kernel, q.front, s.request.Buffers()
	if l.front == nil {
		s.makeCopy(q.usage.timed)
		s.endCopy()
		return
	}
	if l.there.Deliver == nil {
		l.there.Deliver = func() { s.makeCopy(true); l.front.Home.Send(&l.back) }
		l.back.Deliver = func() { q.copying--; s.endCopy() }
	}
	s.stage = copying
	q.copying++
	l.front.Inbox.Send(&l.there)
}

func (s *slot) makeCopy(timed bool) {
	l := &s.loan
	var began time.Time
	if timed {
		began = time.Now()
	}
	if l.ok, l.spent = l.kernel.copy(s.tag, l.buffers, s.op == initiator.OpRead), 0; timed {
		l.spent = time.Since(began)
	}
}

func (s *slot) endCopy() {
	s.queue.usage.copyTime += s.loan.spent
	s.copied(s.loan.ok)
}
