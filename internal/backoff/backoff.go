// Package backoff says how long to pause before trying again. It reads no clock, so that code on a
// simulated one can use it.
package backoff

import "time"

// A Schedule begins at First, and doubles up to Limit.
type Schedule struct{ First, Limit time.Duration }

// After gives the pause that follows so many failures in a row. There is none before the first.
func (s Schedule) After(failures int) time.Duration {
	if failures <= 0 {
		return 0
	}
	if s.First > s.Limit>>(failures-1) {
		return s.Limit
	}
	return s.First << (failures - 1)
}
