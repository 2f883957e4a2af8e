package descriptors

import (
	"encoding/binary"
	"fmt"
	"sync"
)

// A List holds descriptors in the order sent. It is the one record of what is in flight.
// Responses come nearly in order, so a walk from the head is short. The zero value is empty.
type List[R Request] struct {
	mu         sync.Mutex
	head, tail *Send[R]
	n          int
}

// Len is the number of descriptors in the list.
func (l *List[R]) Len() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.n
}

// Add appends s at the tail.
func (l *List[R]) Add(s *Send[R]) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.addLocked(s)
}

func (l *List[R]) addLocked(s *Send[R]) {
	if s.listed {
		panic("descriptors: adding a descriptor twice")
	}
	s.listed, s.prev, s.next = true, l.tail, nil
	if l.tail == nil {
		l.head = s
	} else {
		l.tail.next = s
	}
	l.tail = s
	l.n++
}

// Remove takes s out.
func (l *List[R]) Remove(s *Send[R]) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.removeLocked(s)
}

func (l *List[R]) removeLocked(s *Send[R]) {
	if !s.listed {
		panic("descriptors: removing a descriptor that is not in the list")
	}
	if s.prev == nil {
		l.head = s.next
	} else {
		s.prev.next = s.next
	}
	if s.next == nil {
		l.tail = s.prev
	} else {
		s.next.prev = s.prev
	}
	s.listed, s.prev, s.next = false, nil, nil
	l.n--
}

// Post sends a batch in one call, and returns how many went. They join the list before they are
// posted, since a response may overtake the call; those that were not posted leave it again.
func (l *List[R]) Post(c *Connection, batch ...*Send[R]) (int, error) {
	if c.state != connected {
		return 0, ErrNotConnected
	}
	c.batch = c.batch[:0]
	for _, s := range batch {
		n := s.length()
		if n > c.iuBytes {
			return 0, fmt.Errorf("%w: %d bytes, limit %d", ErrTooLarge, n, c.iuBytes)
		}
		s.Work.Length = uint32(n)
		c.batch = append(c.batch, s.Work)
	}
	l.mu.Lock()
	for _, s := range batch {
		l.addLocked(s)
	}
	l.mu.Unlock()
	n, err := c.postBatch()
	for _, s := range batch[n:] {
		l.Remove(s)
	}
	return n, err
}

// FindByTag removes and returns the oldest descriptor whose IU carries tag. Nil is no error: the
// request may have been aborted.
func (l *List[R]) FindByTag(tag Tag) *Send[R] {
	return l.removeFirst(func(s *Send[R]) bool { return Tag(binary.BigEndian.Uint64(s.IU[8:])) == tag })
}

// RemoveLUNHead removes and returns the oldest descriptor whose request is for lun, or nil.
func (l *List[R]) RemoveLUNHead(lun LUN) *Send[R] {
	return l.removeFirst(func(s *Send[R]) bool { return s.Request.LUN() == lun })
}

// RemoveHead removes and returns the oldest descriptor, or nil. It does not touch the IU, so it
// serves after the pool has been destroyed.
func (l *List[R]) RemoveHead() *Send[R] {
	return l.removeFirst(func(*Send[R]) bool { return true })
}

func (l *List[R]) removeFirst(match func(*Send[R]) bool) *Send[R] {
	l.mu.Lock()
	defer l.mu.Unlock()
	s := l.firstLocked(match)
	if s != nil {
		l.removeLocked(s)
	}
	return s
}

// First returns the oldest descriptor whose request matches, or nil, and leaves it in the list.
func (l *List[R]) First(match func(R) bool) *Send[R] {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.firstLocked(func(s *Send[R]) bool { return match(s.Request) })
}

func (l *List[R]) firstLocked(match func(*Send[R]) bool) *Send[R] {
	s := l.head
	for s != nil && !match(s) {
		s = s.next
	}
	return s
}

// AppendTo appends the descriptors to all, oldest first.
func (l *List[R]) AppendTo(all []*Send[R]) []*Send[R] {
	l.mu.Lock()
	defer l.mu.Unlock()
	for s := l.head; s != nil; s = s.next {
		all = append(all, s)
	}
	return all
}
