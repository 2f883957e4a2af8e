package reactor

import (
	"testing"
	"time"
)

// await plays one wait for work that comes after gap, and counts the spins.
func (s *spinner) await(now *time.Duration, gap, yieldTakes time.Duration) (spins int) {
	end := *now + gap
	for ; *now < end && s.next(*now); spins++ {
		*now += yieldTakes
		s.calibrate(250 * time.Nanosecond)
		s.yielded(*now, yieldTakes)
	}
	*now = max(*now, end)
	s.found(*now)
	return spins
}

func TestSpinningStopsWhenItDoesNotPayAndComesBack(t *testing.T) {
	var s spinner
	now := time.Second
	for _, phase := range []struct {
		gap, yieldTakes time.Duration
		want            int
	}{
		{50 * time.Microsecond, time.Microsecond, 50},
		{5 * time.Millisecond, time.Microsecond, 1}, // A slow disk.
		{50 * time.Microsecond, time.Microsecond, 50},
		{50 * time.Microsecond, 3 * time.Millisecond, 0}, // A busy neighbour.
		{100 * time.Millisecond, time.Microsecond, 1},
		{50 * time.Microsecond, time.Microsecond, 50},
	} {
		spins := 0
		for range 20 {
			spins = s.await(&now, phase.gap, phase.yieldTakes)
		}
		if spins != phase.want {
			t.Fatalf("%+v: %d spins", phase, spins)
		}
	}
}
