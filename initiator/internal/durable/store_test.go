package durable_test

import (
	"errors"
	"slices"
	"testing"
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/durable"
	"srpd/initiator/internal/env"
	"srpd/initiator/internal/parttest"
	"srpd/initiator/internal/path"
	"srpd/initiator/internal/policy"
	"srpd/initiator/internal/queue"
	"srpd/internal/testing/simtarget"
)

type keys struct{ keptOut bool }

func (*keys) Preempted() bool           { return false }
func (*keys) KeysAreFresh() bool        { return true }
func (k *keys) KeptOut() bool           { return k.keptOut }
func (*keys) OthersRegistered() bool    { return false }
func (*keys) AwaitsReset() bool         { return false }
func (*keys) ResetDone(descriptors.Tag) {}

type rig struct {
	*parttest.Rig
	keys
	queue *queue.Queue
	store *durable.Store
}

// newRig runs the fence and the flush, but no replay.
func newRig(t *testing.T, left durable.Leftovers) *rig {
	r := &rig{Rig: parttest.New(t, 1, policy.Settings{})}
	g := r.Group
	r.store = durable.New(durable.Config{Group: g, Keys: &r.keys, File: &durable.Heap{}, Budget: &durable.Budget{}}, func(s queue.Store) *queue.Queue {
		r.queue = queue.New(g, parttest.Neighbours{}, s, parttest.Neighbours{}, 32<<20)
		return r.queue
	})
	r.store.Resume(left)
	r.OnInterrupt = r.store.Interrupted
	r.Step = func() {
		r.store.Settle()
		if g.Phase == path.Settling || g.Phase == path.Serving && r.store.RecoveryPending() {
			if next := r.store.Fence.Settle(); next != g.Phase {
				g.SetPhase(next)
			}
		}
		if g.Phase == path.Serving {
			r.store.StartFlush()
			r.queue.Dispatch()
		}
	}
	return r
}

var clean = durable.Leftovers{Fenced: true, Tracked: true}

func TestWritesWaitForOneFlushThatFollowsThem(t *testing.T) {
	r := newRig(t, clean)
	r.Fault = func(c simtarget.Command) simtarget.Fault {
		return simtarget.Fault{Stuck: c.Op == simtarget.OpSyncCache}
	}
	var writes []*parttest.IO
	for i := range int64(8) {
		writes = append(writes, parttest.Start(r.queue, env.Write, i*512, 512))
	}
	r.Run(time.Second)
	if slices.ContainsFunc(writes, (*parttest.IO).OK) {
		t.Fatal("a write is answered before its flush")
	}
	r.Fault = nil
	r.Target.Unstick()
	r.Run(time.Second)
	if st := r.store.Status(); st.FlushWait.Requests != 8 || st.Flushes.Requests > 2 || !st.Stored {
		t.Errorf("%d writes were stored by %d flushes", st.FlushWait.Requests, st.Flushes.Requests)
	}
}

func TestALossFailsEveryFlushUntilItIsAcknowledged(t *testing.T) {
	r := newRig(t, durable.Leftovers{Fenced: true, Tracked: true, Kept: true})
	for _, want := range []error{queue.ErrLost, queue.ErrLost, nil} {
		if want == nil {
			r.store.AcknowledgeLoss()
		}
		flush := parttest.Start(r.queue, env.Flush, 0, 0)
		r.Run(time.Second)
		if !flush.Ended || !errors.Is(flush.Err, want) {
			t.Fatalf("the flush: %+v, want %v", flush, want)
		}
	}
}

func TestAfterACrashOnlyAWriteThatMayBeSentBringsAReset(t *testing.T) {
	r := newRig(t, durable.Leftovers{Tracked: true})
	try := func(op env.Op, wantOK bool, wantResets int) {
		t.Helper()
		io := parttest.Start(r.queue, op, 0, 512)
		r.Run(2 * time.Second)
		if !io.Ended || io.OK() != wantOK || r.LUN.Resets != wantResets {
			t.Fatalf("%+v, after %d resets", io, r.LUN.Resets)
		}
	}
	try(env.Read, true, 0)
	r.keptOut = true
	try(env.Write, false, 0)
	r.keptOut = false
	try(env.Write, true, 1)
	try(env.Write, true, 1)
}
