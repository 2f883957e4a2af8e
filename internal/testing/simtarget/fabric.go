// Package simtarget is a fabric of SRP targets inside the process, behind the transport interface.
//
//	f := simtarget.NewFabric(sched)
//	t := f.AddTarget(simtarget.TargetConfig{Ports: 2})
//	t.AddLUN(0, simtarget.LUNConfig{SizeBytes: 64 << 20})
//	initiator.New(sched, f, opts).Connect(t.Spec(0), settings)
//	...
//	err := f.Err()
//
// It shares no wire or SCSI code with the initiator, so that it can judge it: whatever a real
// adapter or target would punish is recorded as a violation. Everything is called on the
// scheduler's loop, which may be a Clock or a real one. It is for tests, and never linked into srpd.
package simtarget

import (
	"errors"
	"fmt"
	"time"

	"srpd/reactor"
	"srpd/transport"
)

// maxViolations bounds the report; the first few are the ones that matter.
const maxViolations = 10

// A Fabric joins one host to any number of targets. It is a transport.Dialer.
type Fabric struct {
	// CloseDelay is how long a queue pair lives on after Close.
	CloseDelay time.Duration
	// MemlockBytes limits registered memory; zero means no limit.
	MemlockBytes int
	// NoDevice makes every Dial fail as on a host with no adapter.
	NoDevice bool
	// Trace, if set, hears every login, command and response.
	Trace func(format string, args ...any)

	sched      reactor.Scheduler
	targets    []*Target
	ports      []*Port
	luns       int
	conns      int // Not yet destroyed.
	dials      int
	attempts   int
	lastKey    uint32
	pinned     int
	violations []error
	spare      []*task
}

// NewFabric returns a fabric with no targets.
func NewFabric(sched reactor.Scheduler) *Fabric { return &Fabric{sched: sched} }

// Err reports the rules that the initiator has broken so far.
func (f *Fabric) Err() error { return errors.Join(f.violations...) }

// Finish is Err for an initiator that has been closed: a connection still open is a leak.
func (f *Fabric) Finish() error {
	if f.conns > 0 {
		f.violate("%d connections were never closed", f.conns)
	}
	return f.Err()
}

// Conns counts connections that have been dialled and not yet destroyed.
func (f *Fabric) Conns() int { return f.conns }

// Dials counts attempts to connect, but not those that have asked for a further channel.
func (f *Fabric) Dials() int { return f.attempts }

// PinnedBytes is the size of all registered regions.
func (f *Fabric) PinnedBytes() int { return f.pinned }

// Dial implements transport.Dialer.
func (f *Fabric) Dial(req transport.DialRequest, h transport.Handler) transport.Conn {
	f.conns++
	f.dials++
	c := &conn{fabric: f, id: f.dials, req: req, handler: h, regions: map[uint32]*region{}}
	c.pumpFunc = c.pump
	if req.SendDepth < 1 || req.RecvDepth < 1 || req.Timeout <= 0 {
		f.violate("Dial with queue depths %d and %d and timeout %v", req.SendDepth, req.RecvDepth, req.Timeout)
	}
	f.after(dialTime, c.resolve)
	return c
}

func (f *Fabric) route(a transport.Address) *Port {
	for _, p := range f.ports {
		if a.Native() && a.DGID == p.gid || !a.Native() && a.Dest.Addr() == p.dest.Addr() {
			return p
		}
	}
	return nil
}

func (f *Fabric) violate(format string, args ...any) {
	if len(f.violations) < maxViolations {
		f.violations = append(f.violations, fmt.Errorf("at %v: %s", f.sched.Now(), fmt.Sprintf(format, args...)))
	}
}

// after runs step once d has passed. With no delay it costs neither a system call nor an allocation.
func (f *Fabric) after(d time.Duration, step func()) {
	if d == 0 {
		f.sched.Defer(step)
	} else if clock, ok := f.sched.(*Clock); ok {
		clock.After(d, step)
	} else {
		time.AfterFunc(d, func() { f.sched.Post(step) })
	}
}

// A queue is first in, first out, and reuses its memory.
type queue[T any] struct {
	items []T
	head  int
}

func (q *queue[T]) len() int { return len(q.items) - q.head }

func (q *queue[T]) push(item T) {
	if len(q.items) == cap(q.items) && q.head > len(q.items)/2 {
		q.items, q.head = q.items[:copy(q.items, q.items[q.head:])], 0
	}
	q.items = append(q.items, item)
}

func (q *queue[T]) pop() T {
	q.head++
	return q.items[q.head-1]
}

func (q *queue[T]) reset() { q.items, q.head = q.items[:0], 0 }
