package session

import (
	"fmt"
	"strings"
	"time"

	"srpd/initiator/internal/channel"
	"srpd/initiator/internal/env"
)

const (
	// A lost connection logs its last loggedMessages, unless another has within logTraceEvery.
	loggedMessages = 16
	logTraceEvery  = time.Minute
)

type trace struct {
	ring  channel.Trace
	logAt time.Duration // Not before.
}

// A Message is one that was sent or received. It holds no user data. Its String decodes it, on any goroutine.
type Message struct {
	Age time.Duration
	fmt.Stringer
}

// Trace gives the session's latest messages, oldest first, over all its connections.
func (s *Session) Trace() (all []Message) {
	for _, e := range s.trace.ring.Latest(channel.TraceLength) {
		all = append(all, Message{s.env.Now() - e.At, e})
	}
	return all
}

func (s *Session) logTrace() {
	now := s.env.Now()
	if now < s.trace.logAt {
		return
	}
	s.trace.logAt = now + logTraceEvery
	var lines []string
	for _, e := range s.trace.ring.Latest(loggedMessages) {
		lines = append(lines, fmt.Sprintf("%v %v", (e.At-now).Round(time.Millisecond), e))
	}
	s.Logf(env.Info, "its last messages: %s", strings.Join(lines, " | "))
}
