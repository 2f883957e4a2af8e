package initiator

import (
	"errors"
	"fmt"
	"math/bits"
	"time"
)

// complainEvery bounds how often a disk logs its failed and delayed requests.
const complainEvery = 5 * time.Second

type stats struct {
	ops                [OpZero + 1]OpStats
	flushes, flushWait OpStats

	quietUntil time.Duration
	unsaid     int
	latest     error // The last of those.
}

var opNames = [...]string{OpRead: "read", OpWrite: "write", OpFlush: "flush", OpTrim: "trim", OpZero: "zeroing"}

// An opError says what failed, and where.
type opError struct {
	op    Op
	block int64
	cause error
}

func (d *Disk) opError(op Op, offset int64, cause error) error {
	if _, placed := errors.AsType[*opError](cause); placed {
		return cause
	}
	return &opError{op, offset / int64(d.info.BlockBytes), cause}
}

func (e *opError) Unwrap() error { return e.cause }

func (e *opError) Error() string {
	if e.op == OpFlush {
		return "flush: " + e.cause.Error()
	}
	return fmt.Sprintf("%s at block %d: %v", opNames[e.op], e.block, e.cause)
}

func (st *OpStats) add(took time.Duration) {
	st.Requests++
	st.Time += took
	st.Latency[min(bits.Len64(uint64(max(took-1, 0)/LatencyBound(0))), LatencyBuckets)]++
}

func (d *Disk) count(r *Request, err error) {
	st := &d.stats.ops[r.op]
	st.add(d.in.now() - r.began)
	if err == nil {
		st.Bytes += uint64(r.length)
		return
	}
	st.Errors++
	d.complain(d.opError(r.op, r.offset, err))
}

func (d *Disk) countRefusal(op Op, offset int64, err error) {
	if op <= OpZero {
		d.stats.ops[op].Requests++
		d.stats.ops[op].Errors++
		d.complain(d.opError(op, offset, err))
	}
}

func (d *Disk) countRetry(op Op) { d.stats.ops[op].Retries++ }

func (d *Disk) countDelay(c *command, cause error) {
	if r := c.request; r == nil || !r.delayed {
		d.stats.ops[c.op].Delayed++
		if r != nil {
			r.delayed = true
		}
		d.complain(fmt.Errorf("still retrying after %v: %w", longRetry, d.opError(c.op, c.offset+c.done, cause)))
	}
}

func (d *Disk) complain(err error) {
	if !d.closed {
		d.stats.unsaid, d.stats.latest = d.stats.unsaid+1, err
		d.tickStats(d.in.now())
	}
}

func (d *Disk) tickStats(now time.Duration) {
	s := &d.stats
	if s.unsaid == 0 || now < s.quietUntil {
		return
	}
	more := ""
	if s.unsaid > 1 {
		more = fmt.Sprintf(" (and %d more since the last such line)", s.unsaid-1)
	}
	s.unsaid, s.quietUntil = 0, now+complainEvery
	d.in.logf(LevelWarn, nil, d, "%v%s", s.latest, more)
}
