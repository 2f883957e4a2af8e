package verbs

import (
	"testing"
	"time"
)

func TestAckTimeout(t *testing.T) {
	for wait, want := range map[time.Duration]uint8{0: 16, time.Second: 16, time.Millisecond: 12, time.Hour: 19} {
		if got := ackTimeout(wait); got != want {
			t.Errorf("for %v: got %d, want %d", wait, got, want)
		}
	}
	for wait := 60 * time.Millisecond; wait < 15*time.Second; wait += wait / 10 {
		if resend := 4096 * time.Nanosecond << ackTimeout(wait); 3*resend > wait || 8*resend < wait {
			t.Errorf("in a wait of %v the adapter resends every %v", wait, resend)
		}
	}
}
