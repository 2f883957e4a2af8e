// Package wake lets any goroutine, the I/O loop too, ask a worker for another round.
package wake

import "sync"

// A Signal wakes the one goroutine that receives from it, and merges the calls made while that is busy.
type Signal chan struct{}

// New returns one that has not been raised.
func New() Signal { return make(Signal, 1) }

// Raise never blocks.
func (s Signal) Raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// A Broadcast wakes every goroutine that waits for a change. Its zero value is ready for use.
type Broadcast struct {
	mu   sync.Mutex
	next chan struct{}
}

// Next closes at the next Raise. Take it before looking at what may change.
func (b *Broadcast) Next() <-chan struct{} {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.next == nil {
		b.next = make(chan struct{})
	}
	return b.next
}

// Raise never blocks for long.
func (b *Broadcast) Raise() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.next != nil {
		close(b.next)
		b.next = nil
	}
}
