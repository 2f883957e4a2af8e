package channel

import (
	"fmt"
	"time"

	"srpd/initiator/internal/scsi"
	"srpd/initiator/internal/srp"
)

// TraceLength is how many messages a Trace holds.
const TraceLength = 128

// A Trace is a ring of a session's latest messages, without their data.
type Trace struct {
	entries [TraceLength]Traced
	count   uint64
}

// A Traced is one message.
type Traced struct {
	At      time.Duration
	header  srp.Header  // Of one that was sent.
	message srp.Message // Of one that was received, without its Sense.
	sense   scsi.Sense
}

func (t *Trace) next(now time.Duration) *Traced {
	e := &t.entries[t.count%TraceLength]
	t.count, e.At = t.count+1, now
	return e
}

func (t *Trace) sent(now time.Duration, iu []byte) {
	e := t.next(now)
	e.header, e.message.Kind = srp.Header(iu), 0
}

func (t *Trace) received(now time.Duration, m *srp.Message) {
	e := t.next(now)
	if e.message, e.sense = *m, (scsi.Sense{}); len(m.Sense) > 0 {
		e.message.Sense, e.sense = nil, scsi.ParseSense(m.Sense)
	}
}

// Latest copies out at most n messages, oldest first.
func (t *Trace) Latest(n uint64) (all []Traced) {
	for i := t.count - min(t.count, n, TraceLength); i < t.count; i++ {
		all = append(all, t.entries[i%TraceLength])
	}
	return all
}

// String begins with > for a message to the target, and < for one from it.
func (e Traced) String() string {
	switch m := e.message; m.Kind {
	case 0:
		return fmt.Sprintf("> tag %d, LUN %d: %s", e.header.Tag(), scsi.SwapLUN(uint64(e.header.LUN())), describeRequest(&e.header))
	case srp.Logout:
		return "< logout: " + srp.LogoutReason(m.Reason)
	case srp.CreditRequest:
		return fmt.Sprintf("< credits %+d", m.Credits)
	case srp.AsyncEvent:
		return fmt.Sprintf("< event, LUN %d: %v; credits %+d", scsi.SwapLUN(uint64(m.LUN)), e.sense, m.Credits)
	default:
		return fmt.Sprintf("< tag %d: %s; credits %+d", m.Tag, e.outcome(), m.Credits)
	}
}

func describeRequest(h *srp.Header) string {
	if cdb, ok := h.Command(); ok {
		return scsi.Describe(cdb)
	}
	if f, victim := h.Management(); f == srp.AbortTask {
		return fmt.Sprintf("ABORT TASK %d", victim)
	}
	return "LUN RESET"
}

func (e Traced) outcome() string {
	switch m := e.message; {
	case m.HasCode:
		return fmt.Sprintf("response code %d", m.Code)
	case scsi.Status(m.Status) != scsi.Good:
		return scsi.Result{Status: scsi.Status(m.Status), Sense: e.sense}.Error()
	case m.Overflow:
		return "good, with an overflow"
	case m.ResidualBytes > 0:
		return fmt.Sprintf("good, %d bytes short", m.ResidualBytes)
	}
	return "good"
}
