package verbs

import (
	"cmp"
	"time"
)

// resends say how both adapters deal with a lost packet.
//
// The fabric's own timeout is often 2 s, longer than the caller waits. And the target must give up on a
// silent wire about when we do: until then it keeps fetching the data of writes, and a LUN RESET by
// another path waits for them.
type resends struct {
	timeout uint8 // n, for a resend after 4.096 µs × 2^n.
	count   uint8
}

// resendsFor puts the first resend within a third of the wait, which leaves room for an adapter's coarse
// timer, and the end of the last one after the wait.
func resendsFor(wait time.Duration) resends {
	const unit, least, most = 4096 * time.Nanosecond, 12, 19 // 17 ms to 2.1 s.
	wait = cmp.Or(wait, time.Second)
	r := resends{timeout: most, count: 6} // Soft-RoCE takes 7 to mean for ever.
	for r.timeout > least && unit<<r.timeout > wait/3 {
		r.timeout--
	}
	if time.Duration(r.count+1)*unit<<r.timeout < wait {
		r.count = 7
	}
	return r
}

// packetLifetime is the path's, from which the target takes its timeout. The connection manager doubles
// it for the round trip, and again for an adapter's delay in acknowledging.
func (r resends) packetLifetime() uint8 { return r.timeout - 2 }
