// Package wake lets any goroutine, the I/O loop too, ask a worker for another round.
package wake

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
