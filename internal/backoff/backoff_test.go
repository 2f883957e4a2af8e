package backoff

import (
	"math"
	"testing"
	"time"
)

func TestAPauseDoublesUpToItsLimitAndNeverOverflows(t *testing.T) {
	s := Schedule{First: time.Second, Limit: 5 * time.Second}
	for failures, seconds := range map[int]float64{-1: 0, 0: 0, 1: 1, 2: 2, 3: 4, 4: 5, 35: 5, 64: 5, math.MaxInt: 5} {
		if got := s.After(failures); got.Seconds() != seconds {
			t.Errorf("after %d failures: %v, want %v s", failures, got, seconds)
		}
	}
}
