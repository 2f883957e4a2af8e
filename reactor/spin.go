package reactor

import (
	"time"

	"golang.org/x/sys/unix"
)

// Limits are counted in system calls, not in time, so that they keep pace with the machine.
const (
	maxSpins     = 200
	callsPerSpin = 10
	// A yield this long has gone to a task that does not sleep. Behind such a task a spinner waits a
	// whole time slice, where a sleeper would be woken at once.
	longYieldCalls = 3000

	crowdedLimit = 4 * crowdedStep
	crowdedStep  = 4
	crowdedRest  = time.Second
)

// A spinner has the loop look for work a little longer before it sleeps, for as long as that pays.
// Between looks it yields the processor, since whoever brings the next work may be waiting for it.
type spinner struct {
	budget, spins int
	began         time.Duration // Of the present run of spins.
	call          time.Duration // What a system call costs.
	crowded       int
	restUntil     time.Duration
}

// next reports whether to look again without sleeping.
func (s *spinner) next(now time.Duration) bool {
	if s.spins == 0 {
		s.began = now
	}
	if s.spins >= max(s.budget, 1) || now < s.restUntil {
		return false
	}
	s.spins++
	return true
}

// calibrate notes how long a system call took.
func (s *spinner) calibrate(took time.Duration) {
	if s.call += s.call/64 + 1; s.call == 1 || took < s.call {
		s.call = took
	}
}

// yielded notes how long a yield took.
func (s *spinner) yielded(now, took time.Duration) {
	if s.call == 0 || took < longYieldCalls*s.call {
		return
	}
	if s.crowded += crowdedStep + 1; s.crowded >= crowdedLimit {
		s.crowded, s.restUntil = 0, now+crowdedRest
	}
}

// found ends a wait. The budget is whole if it sufficed, or if a whole one would have.
func (s *spinner) found(now time.Duration) {
	if s.spins == 0 {
		return
	}
	if s.spins < s.budget || now-s.began <= maxSpins*callsPerSpin*s.call {
		s.budget = maxSpins
	} else {
		s.budget /= 2
	}
	s.spins, s.crowded = 0, max(s.crowded-1, 0)
}

func yield() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }
