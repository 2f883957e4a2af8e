package verbs

import (
	"sync"
	"time"
)

const (
	callsAtOnce = 16
	// turnLimit keeps an adapter that hangs from holding up the connections of the others.
	turnLimit = 100 * time.Millisecond
)

var turns = make(chan struct{}, callsAtOnce)

// takeTurn comes before calls that block in the kernel. Each takes a thread, and thousands of paths that
// dial at once would take more than Go allows.
func takeTurn() (end func()) {
	turns <- struct{}{}
	giveBack := sync.OnceFunc(func() { <-turns })
	limit := time.AfterFunc(turnLimit, giveBack)
	return func() {
		limit.Stop()
		giveBack()
	}
}
