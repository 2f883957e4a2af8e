package queue

import (
	"fmt"
	"math/bits"
	"time"

	"srpd/initiator/internal/env"
)

// LatencyBuckets is the number of bounded latency classes.
const LatencyBuckets = 22

// LatencyBound is the upper limit of a latency class: 16 µs for the first, doubling with each.
func LatencyBound(bucket int) time.Duration { return 16 * time.Microsecond << bucket }

// OpStats counts a disk's finished requests of one kind.
type OpStats struct {
	Requests, Bytes, Errors uint64
	Time                    time.Duration
	// Latency counts requests by class; the last entry has no upper limit.
	Latency [LatencyBuckets + 1]uint64
	// Retries counts commands that were sent again, and Delayed the requests for which that went on for 2 s.
	Retries, Delayed uint64
}

// Stats is indexed by operation.
func (q *Queue) Stats() [env.Zero + 1]OpStats { return q.stats }

// Add counts one that has finished.
func (st *OpStats) Add(took time.Duration) {
	st.Requests++
	st.Time += took
	st.Latency[min(bits.Len64(uint64(max(took-1, 0)/LatencyBound(0))), LatencyBuckets)]++
}

func (q *Queue) count(r *Request, err error) {
	st := &q.stats[r.op]
	st.Add(q.g.Now() - r.began)
	if err == nil {
		st.Bytes += uint64(r.length)
		return
	}
	st.Errors++
	q.g.Complain(q.g.OpError(r.op, r.offset, err))
}

func (q *Queue) countRefusal(op env.Op, offset int64, err error) {
	if op <= env.Zero {
		q.stats[op].Requests++
		q.stats[op].Errors++
		q.g.Complain(q.g.OpError(op, offset, err))
	}
}

func (q *Queue) countDelay(c *Command, cause error) {
	if r := c.request; r == nil || !r.delayed {
		q.stats[c.Op].Delayed++
		if r != nil {
			r.delayed = true
		}
		q.g.Complain(fmt.Errorf("still retrying after %v: %w", longRetry, q.g.OpError(c.Op, c.Offset+c.done, cause)))
	}
}
