package doctor

import (
	"fmt"
	"time"

	"srpd/internal/control"
)

const (
	// stuckAfter is far above a slow disk's latency, and well below the default command_timeout.
	stuckAfter = 10 * time.Second
	// Waits for flushes are worth a warning once there have been enough, and they are this long.
	enoughWaits = 100
	longWait    = time.Millisecond
)

func isStuck(d control.Device) bool { return d.OldestSeconds >= stuckAfter.Seconds() }

// speed goes by the means since the daemon started.
func (e *exam) speed() {
	var slowest control.Device
	for _, d := range e.Status.Devices {
		if isStuck(d) {
			e.add(Warn, "speed", fmt.Sprintf("%s has left a command unanswered for %.0f s", d.Label(), d.OldestSeconds),
				`check the disk behind the LUN; "srpd top" shows whether its paths answer`)
		}
		wait := d.FlushWait
		if wait.Requests >= enoughWaits && wait.Mean() >= longWait && 2*wait.Seconds > d.IO["write"].Seconds && d.UnflushedWrites == "fua" {
			e.add(Warn, "speed", fmt.Sprintf("writes to %s spend most of their time, %v each, waiting for flushes that take %v", d.Label(), wait.Mean(), d.Flushes.Mean()),
				`if no other host ever writes it, set sharing = "exclusive", or repeat the login with --sharing exclusive`)
		}
		if d.Flushes.Mean() > slowest.Flushes.Mean() {
			slowest = d
		}
	}
	if slowest.Flushes.Requests > 0 {
		e.ok("speed", "the slowest flushes are those of %s, at %v", slowest.Label(), slowest.Flushes.Mean())
	}
}
