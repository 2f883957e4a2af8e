package path

import (
	"errors"
	"fmt"
	"time"

	"srpd/initiator/internal/env"
)

// complainEvery bounds how often a disk logs its failed and delayed requests.
const complainEvery = 5 * time.Second

// complaints are those that have yet to be logged.
type complaints struct {
	count      int
	latest     error
	quietUntil time.Duration
}

// Logf logs a line about the disk.
func (g *Group) Logf(level env.Level, format string, args ...any) {
	g.log(level, fmt.Sprintf(format, args...))
}

// OpError adds the operation and the block to an error that lacks them.
func (g *Group) OpError(op env.Op, offset int64, cause error) error {
	if _, placed := errors.AsType[*env.OpError](cause); placed {
		return cause
	}
	return &env.OpError{Op: op, Block: offset / int64(g.Info.BlockBytes), Cause: cause}
}

// Complain logs an error, or counts it if another has just been logged.
func (g *Group) Complain(err error) {
	if !g.Closed {
		g.complaints.count++
		g.complaints.latest = err
		g.logComplaints(g.Now())
	}
}

func (g *Group) logComplaints(now time.Duration) {
	c := &g.complaints
	if c.count == 0 || now < c.quietUntil {
		return
	}
	more := ""
	if c.count > 1 {
		more = fmt.Sprintf(" (and %d more since the last such line)", c.count-1)
	}
	c.count, c.quietUntil = 0, now+complainEvery
	g.Logf(env.Warn, "%v%s", c.latest, more)
}
