package initiator_test

import (
	"bytes"
	"context"
	"errors"
	stdio "io"
	"math/rand/v2"
	"sync"
	"testing"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
	"srpd/reactor"
	"srpd/transport"
)

// onLoop is an initiator and a target with one 4Kn LUN, on a real event loop.
func onLoop(t *testing.T) (*reactor.Loop, *sim.Target, *initiator.Initiator) {
	loop, err := reactor.Start()
	if err != nil {
		t.Fatal(err)
	}
	fabric := sim.NewFabric(loop)
	target := fabric.AddTarget(sim.TargetConfig{})
	target.AddLUN(0, sim.LUNConfig{SizeBytes: 4 * mib, BlockBytes: 4096, WriteCache: true})
	in := initiator.New(loop, fabric, initiator.Options{})
	t.Cleanup(func() {
		outcome := make(chan error)
		loop.Post(func() { in.Close(func() { outcome <- fabric.Finish() }) })
		if err := <-outcome; err != nil {
			t.Error(err)
		}
		loop.Close()
	})
	return loop, target, in
}

func openDisk(t *testing.T) (*reactor.Loop, *sim.Target, *initiator.Disk) {
	loop, target, in := onLoop(t)
	_, disks, err := in.Open(t.Context(), target.Spec(0), initiator.Settings{})
	if err != nil || len(disks) != 1 {
		t.Fatalf("%d disks, %v", len(disks), err)
	}
	return loop, target, disks[0]
}

func TestDiskBehavesLikeAFile(t *testing.T) {
	loop, target, d := openDisk(t)
	source := rand.NewChaCha8([32]byte{})
	random, want := rand.New(source), make([]byte, 4*mib)
	for i := range 100 {
		n := random.IntN(1 << random.IntN(22))
		at := random.IntN(len(want) - n + 1)
		_, _ = source.Read(want[at : at+n])
		if written, err := d.WriteAt(want[at:at+n], int64(at)); written != n || err != nil {
			t.Fatalf("wrote %d of %d bytes: %v", written, n, err)
		}
		if i == 50 {
			loop.Call(target.Restart)
		}
	}
	equal(t, "sync", d.Sync(), nil)
	got := make([]byte, len(want))
	n, err := d.ReadAt(got, 7)
	equal(t, "at the end", err, stdio.EOF)
	equal(t, "the bytes match", bytes.Equal(got[:n], want[7:]), true)

	size, _ := d.Size()
	equal(t, "size", size, 4*mib)
	_, err = d.WriteAt(got[:2], size-1)
	equal(t, "past the end", err, initiator.ErrInvalid)
	loop.Call(d.Close)
	equal(t, "closed", d.Sync(), initiator.ErrClosed)
}

func TestWritesToPartsOfOneBlockDoNotUndoEachOther(t *testing.T) {
	_, _, d := openDisk(t)
	var writers sync.WaitGroup
	for i := range int64(64) {
		writers.Go(func() {
			if _, err := d.WriteAt([]byte{1}, i); err != nil {
				t.Error(err)
			}
		})
	}
	writers.Wait()
	got := make([]byte, 64)
	_, err := d.ReadAt(got, 0)
	equal(t, "error", err, nil)
	equal(t, "bytes written", bytes.Count(got, []byte{1}), 64)
}

func TestFailedOpenLeavesNothingBehind(t *testing.T) {
	loop, target, in := onLoop(t)
	wrong := target.Spec(0)
	wrong.IDExt++
	_, _, err := in.Open(t.Context(), wrong, initiator.Settings{})
	var reject *transport.RejectError
	equal(t, "rejected", errors.As(err, &reject), true)

	ctx, cancel := context.WithCancel(t.Context())
	loop.Call(func() {
		target.Intercept = func(sim.Command) sim.Fault { cancel(); return sim.Fault{Drop: true} }
	})
	_, _, err = in.Open(ctx, target.Spec(0), initiator.Settings{})
	equal(t, "cancelled", errors.Is(err, context.Canceled), true)
	loop.Call(func() {
		if n := len(in.Disks()); n != 0 {
			t.Errorf("%d disks are left", n)
		}
	})
}

type counter struct{ done int }

func (*counter) Ready() {}

func (c *counter) Done(err error) {
	if err == nil {
		c.done++
	}
}

func TestRequestsDoNotAllocate(t *testing.T) {
	b := loggedIn(t, setup{target: twoPorts, lun: cached})
	b.target.Intercept = nil
	var c counter
	r := b.disk.NewRequest(&c)
	allocs := testing.AllocsPerRun(200, func() {
		for _, length := range []int64{4 * kib, 64 * kib} {
			for _, op := range []initiator.Op{initiator.OpWrite, initiator.OpRead, initiator.OpFlush} {
				if ready, _ := r.Begin(op, 0, length, false); ready {
					r.Start()
					b.Run(0)
				}
				r.Release()
			}
		}
	})
	equal(t, "requests", c.done, 201*6)
	equal(t, "allocations", allocs, 0)
}
