package verbs

import (
	"testing"
	"time"
)

func TestResends(t *testing.T) {
	for wait, want := range map[time.Duration]resends{0: {16, 6}, time.Second: {16, 6}, time.Millisecond: {12, 6}, time.Hour: {19, 7}} {
		if got := resendsFor(wait); got != want {
			t.Errorf("for %v: got %+v, want %+v", wait, got, want)
		}
	}
	for wait := 60 * time.Millisecond; wait < 15*time.Second; wait += wait / 10 {
		r := resendsFor(wait)
		resend := 4096 * time.Nanosecond << r.timeout
		if end := time.Duration(r.count+1) * resend; 3*resend > wait || end < wait || end > 3*wait {
			t.Errorf("in a wait of %v the adapter resends every %v, and gives up after %v", wait, resend, end)
		}
	}
}
