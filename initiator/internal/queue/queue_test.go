package queue_test

import (
	"errors"
	"testing"
	"time"

	"srpd/initiator/internal/env"
	"srpd/initiator/internal/parttest"
	"srpd/initiator/internal/path"
	"srpd/initiator/internal/policy"
	"srpd/initiator/internal/queue"
	"srpd/internal/testing/simtarget"
)

// store takes every write for stored.
type store struct {
	unfenced bool
	unknown  int
}

func (*store) RecoveryPending() bool            { return false }
func (*store) Suspect() bool                    { return false }
func (s *store) Fenced() bool                   { return !s.unfenced }
func (*store) Writing(*queue.Command)           {}
func (s *store) OutcomeUnknown(*path.Path)      { s.unknown++ }
func (*store) Written(*queue.Command, int64)    {}
func (*store) AwaitCommit(*queue.Command)       {}
func (*store) AwaitFlush(r *queue.FlushRequest) { r.Finish(nil) }
func (*store) Committing() bool                 { return false }
func (*store) Flushing() bool                   { return false }
func (*store) Losses() uint64                   { return 0 }

func newQueue(t *testing.T, ports int) (*parttest.Rig, *queue.Queue, *store) {
	r, s := parttest.New(t, ports, policy.Settings{Hold: time.Minute}), &store{}
	q := queue.New(r.Group, parttest.Neighbours{}, s, parttest.Neighbours{}, 32<<20)
	r.Step = func() { q.Lend(); q.Dispatch() }
	r.Tick = func(now time.Duration) { q.WatchHold(now); q.Fail(now-time.Minute, queue.ErrHoldOver) }
	return r, q, s
}

func TestAWriteWaitsForAnOverlappingOneAndReadsDoNot(t *testing.T) {
	r, q, _ := newQueue(t, 1)
	r.Fault = func(c simtarget.Command) simtarget.Fault { return simtarget.Fault{Stuck: c.Op.IsWrite() && c.LBA == 0} }
	first, second := parttest.Start(q, env.Write, 0, 1024), parttest.Start(q, env.Write, 512, 512)
	read := parttest.Start(q, env.Read, 0, 512)
	r.Run(time.Second)
	if n := r.Count(simtarget.Op.IsWrite); n != 1 || !read.OK() {
		t.Fatalf("%d writes are sent; the read: %+v", n, read)
	}
	r.Target.Unstick()
	r.Run(time.Second)
	if !first.OK() || !second.OK() {
		t.Errorf("the writes: %+v and %+v", first, second)
	}
}

func TestTheStoreHearsOfAnUnknownOutcomeAndCanHoldWrites(t *testing.T) {
	r, q, s := newQueue(t, 1)
	r.Fault = func(c simtarget.Command) simtarget.Fault { return simtarget.Fault{Drop: c.Op.IsWrite()} }
	write := parttest.Start(q, env.Write, 0, 512)
	r.Run(10 * time.Millisecond)
	r.Fault, s.unfenced = nil, true
	r.Target.Port(0).Cut()
	r.Run(5 * time.Second)
	if s.unknown != 1 || write.Ended {
		t.Fatalf("%d unknown outcomes; the write: %+v", s.unknown, write)
	}
	s.unfenced = false
	r.Run(time.Second)
	if !write.OK() {
		t.Errorf("the write: %+v", write)
	}
}

func TestAnErrorIsTheDisksOnlyIfEveryPathGivesIt(t *testing.T) {
	for failing, wantOK := range map[int]bool{1: true, 2: false} {
		r, q, _ := newQueue(t, 2)
		r.Fault = func(c simtarget.Command) (f simtarget.Fault) {
			if c.Op.IsRead() && c.Port.Index() < failing {
				f.Sense = simtarget.SenseHardwareError
			}
			return f
		}
		reads := []*parttest.IO{parttest.Start(q, env.Read, 0, 512), parttest.Start(q, env.Read, 512, 512)}
		r.Run(3 * time.Second)
		for _, read := range reads {
			if !read.Ended || read.OK() != wantOK {
				t.Errorf("with %d failing paths: %+v", failing, read)
			}
		}
	}
}

func TestRequestsFailWhenTheHoldIsOver(t *testing.T) {
	r, q, _ := newQueue(t, 1)
	r.Target.Port(0).SetWire(simtarget.Unplugged)
	r.Target.Port(0).Cut()
	read := parttest.Start(q, env.Read, 0, 512)
	r.Run(59 * time.Second)
	early := read.Ended
	r.Run(2 * time.Second)
	if next := parttest.Start(q, env.Read, 0, 512); early || !errors.Is(read.Err, queue.ErrHoldOver) || !errors.Is(next.Err, queue.ErrHoldOver) {
		t.Errorf("ended early: %v; the read: %v; the next: %v", early, read.Err, next.Err)
	}
}
