package backoff

import (
	"math"
	"testing"
	"time"
)

func TestAPauseDoublesUpToItsLimitAndNeverOverflows(t *testing.T) {
	s := Schedule{First: time.Second, Limit: 5 * time.Second}
	for failures, seconds := range map[int]time.Duration{-1: 0, 0: 0, 1: 1, 2: 2, 3: 4, 4: 5, 35: 5, 64: 5, math.MaxInt: 5} {
		if got := s.After(failures); got != seconds*time.Second {
			t.Errorf("after %d failures: %v, want %v", failures, got, seconds*time.Second)
		}
	}
}
