// Package step batches work within one turn of the event loop.
package step

import "srpd/reactor"

// A Step is a function that runs later in the turn, once, however often it is asked for.
type Step struct {
	sched reactor.Scheduler
	run   func()
	due   bool
}

// Bind sets the function. The Step must not be copied afterwards.
func (s *Step) Bind(sched reactor.Scheduler, f func()) {
	s.sched, s.run = sched, func() { s.due = false; f() }
}

// Soon asks for a run. It does not allocate.
func (s *Step) Soon() {
	if !s.due {
		s.due = true
		s.sched.Defer(s.run)
	}
}
