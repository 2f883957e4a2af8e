package nbddev

import (
	"time"

	"srpd/initiator"
)

const (
	// parkAfter is how long requests are held on a live socket, each drawing a kernel log line a second.
	parkAfter = 2 * time.Second
	// reparkAfter replaces it for a socket whose predecessor ended with an unreported failure.
	reparkAfter = time.Hour
	// A resize holds up every device's next socket, so it waits until the requests of any earlier socket
	// have been resent and answered, and until those on this one are prompt.
	resizeAfter  = 3 * time.Second
	promptWithin = 500 * time.Millisecond
)

// An action is what the supervisor does next.
type action string

const (
	rest      action = "rest" // Until something changes.
	wait      action = "wait" // For a moment, since time alone may change the answer.
	park      action = "park" // Swap in a dead socket, on which requests wait in silence.
	reconnect action = "reconnect"
	replace   action = "replace"
	grow      action = "resize"
)

// A situation is all that the choice depends on, as it was in one turn of the loop.
type situation struct {
	disk    diskView
	heldFor time.Duration
	socket  socketState
	kernel  kernelState
	stopped bool
	// unreported says that the last socket ended with a failure that the kernel never heard of.
	unreported bool
	// disowned says that it ended because another program disconnected the device. The kernel has then
	// failed its requests, and shut its filesystem down.
	disowned bool
}

type socketState struct {
	connected     bool // It stays so after it is closed, until its last request has ended.
	age           time.Duration
	oldestRequest time.Duration // 0 if there is none.
}

// A kernelState is what the kernel has been told.
type kernelState struct {
	sizeBytes int64
	parked    bool
}

func (s situation) next() action {
	holding := s.disk.state == initiator.DiskHolding
	grown := s.disk.info.SizeBytes > s.kernel.sizeBytes
	switch {
	case s.stopped || s.disk.state == initiator.DiskClosed:
		return rest
	case s.disowned:
		return replace
	case s.kernel.parked && (s.socket.connected || holding):
		// The old socket's requests must end first, or one could land after its own resent twin.
		return wait
	case !s.socket.connected:
		return reconnect
	case holding && s.worthParking():
		return park
	case holding:
		return wait
	case grown && s.prompt():
		return grow
	case grown:
		return wait
	}
	return rest
}

func (s situation) worthParking() bool {
	// A request that always fails after a long hold would otherwise be resent for ever.
	mustAnswer := s.unreported && s.socket.age <= reparkAfter
	return s.heldFor >= parkAfter && s.socket.oldestRequest > 0 && !mustAnswer
}

func (s situation) prompt() bool {
	return s.disk.state == initiator.DiskServing && s.socket.oldestRequest < promptWithin && s.socket.age >= resizeAfter
}
