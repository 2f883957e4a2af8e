// Package wake lets any goroutine, the I/O loop too, ask a worker for another round.
package wake

import (
	"slices"
	"sync"
)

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

// A Table wakes the goroutines that wait for a change of one key. Its zero value is ready for use.
type Table[Key comparable] struct {
	mu      sync.Mutex
	waiting map[Key][]Signal
}

// Watch gives a signal that follows each Raise of the key, until stop. Take it before looking at what may change.
func (t *Table[Key]) Watch(key Key) (_ Signal, stop func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.waiting == nil {
		t.waiting = map[Key][]Signal{}
	}
	s := New()
	t.waiting[key] = append(t.waiting[key], s)
	return s, func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.waiting[key] = slices.DeleteFunc(t.waiting[key], func(o Signal) bool { return o == s })
		if len(t.waiting[key]) == 0 {
			delete(t.waiting, key)
		}
	}
}

// Raise never blocks for long.
func (t *Table[Key]) Raise(key Key) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, s := range t.waiting[key] {
		s.Raise()
	}
}
