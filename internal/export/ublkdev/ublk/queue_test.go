package ublk

import (
	"bytes"
	"sync"
	"testing"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"srpd/initiator"
	"srpd/internal/engine"
	sim "srpd/internal/testing/simtarget"
	"srpd/reactor"
	"srpd/transport"
)

const block = 4096

// A bench joins a Queue to an engine and a simulated target. It plays the kernel.
type bench struct {
	*testing.T
	*Queue
	engine *engine.Engine
	disk   *engine.Disk
	target *sim.Target
	lun    *sim.LUN

	answers chan answer
	data    [Depth][block]byte
	gate    sync.RWMutex // Copies wait while it is locked.
	copies  chan tag     // Hears of each as it begins.
	closed  bool
}

type answer struct {
	tag    tag
	result int32
}

func (b *bench) answer(t tag, result int32) { b.answers <- answer{t, result} }
func (b *bench) answerNow()                 {}
func (b *bench) close()                     { b.closed = true }

func (b *bench) copy(t tag, buffers [][]byte, toKernel bool) bool {
	select {
	case b.copies <- t:
	default:
	}
	b.gate.RLock()
	defer b.gate.RUnlock()
	if toKernel {
		return copy(b.data[t][:], buffers[0]) == block
	}
	return copy(buffers[0], b.data[t][:]) == block
}

func newBench(t *testing.T, withFronts bool) *bench {
	engine.ForceFronts = withFronts
	b := &bench{T: t, answers: make(chan answer, Depth), copies: make(chan tag, 1)}
	var fabric *sim.Fabric
	var err error
	b.engine, err = engine.Start(engine.Options{Log: zap.NewNop(), Threads: 1, NewDialer: func(loop *reactor.Loop) transport.Dialer {
		fabric = sim.NewFabric(loop)
		loop.Call(func() {
			b.target = fabric.AddTarget(sim.TargetConfig{})
			b.lun = b.target.AddLUN(0, sim.LUNConfig{BlockBytes: block, WriteCache: true})
		})
		return fabric
	}})
	b.must(err)
	b.must(b.engine.Do(engine.Connect(1, "target", b.target.Spec(0), initiator.Settings{})))
	b.must((<-b.engine.AwaitLogins([]engine.SessionID{1})).Err)
	b.disk, err = b.engine.Disk(b.engine.Snapshot().Disks[0].ID)
	b.must(err)
	var owner Owner
	b.on(func() { owner.Loop, owner.Front, _ = b.disk.Assign() })
	b.Queue = newQueue(b, owner, b.disk, nil)
	t.Cleanup(func() {
		b.engine.Close(func(map[initiator.DiskID]engine.Remains) {})
		b.must(fabric.Finish())
	})
	return b
}

func (b *bench) must(err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}

func (b *bench) on(f func()) { b.disk.Loop().Call(f) }

const kernelRead, kernelWrite, kernelFlush, kernelWriteSame = 0, 1, 2, 4

// send asks for the block that has the tag's number.
func (b *bench) send(t tag, op uint32) {
	b.owner.Loop.Call(func() {
		b.fetched(t, descriptor{opAndFlags: op, sectors: block / sectorBytes, firstSector: uint64(t) * block / sectorBytes})
	})
}

func (b *bench) want(t tag, result int32) {
	b.Helper()
	if got := <-b.answers; got != (answer{t, result}) {
		b.Fatalf("got %+v, want tag %d to give %d", got, t, result)
	}
}

func (b *bench) wantNoAnswer() {
	b.Helper()
	if b.on(b.Queue.answerNow); len(b.answers) > 0 {
		b.Fatalf("got %+v", <-b.answers)
	}
}

func (b *bench) await(holds func() bool) {
	for done := false; !done; time.Sleep(time.Millisecond) {
		b.on(func() { done = holds() })
	}
}

func (b *bench) awaitIdle() { b.await(func() bool { return b.busy == 0 }) }

func (b *bench) stall(t tag, op uint32) {
	b.on(b.lun.Stall)
	b.send(t, op)
	b.await(func() bool { return b.lun.Commands() > 0 && b.slots[t].stage == running })
}

func onEitherLoop(t *testing.T, test func(*bench)) {
	t.Run("on the engine's loop", func(t *testing.T) { test(newBench(t, false)) })
	t.Run("on a front loop", func(t *testing.T) { test(newBench(t, true)) })
}

const eio = -int32(unix.EIO)

func TestAWholeQueueGoesBothWays(t *testing.T) {
	onEitherLoop(t, func(b *bench) {
		fill := func(t tag) []byte { return bytes.Repeat([]byte{byte(t) + 1}, block) }
		for _, op := range []uint32{kernelWrite, kernelRead} {
			for t := range tag(Depth) {
				if clear(b.data[t][:]); op == kernelWrite {
					copy(b.data[t][:], fill(t))
				}
				b.send(t, op)
			}
			for range Depth {
				if a := <-b.answers; a.result != block || !bytes.Equal(b.data[a.tag][:], fill(a.tag)) {
					b.Fatalf("op %d gave %+v", op, a)
				}
			}
		}
		b.send(0, kernelFlush)
		b.want(0, 0)
		b.send(1, kernelWriteSame)
		b.want(1, eio)
	})
}

func TestDrainAnswersWhatIsInHandAndLeavesTheRest(t *testing.T) {
	onEitherLoop(t, func(b *bench) {
		b.stall(0, kernelWrite)
		idle := make(chan struct{})
		b.on(func() { b.Drain(func() { close(idle) }) })
		b.send(1, kernelRead)
		b.on(func() { b.target.Unstick() })
		<-idle
		b.want(0, block)
		b.wantNoAnswer()
		b.on(b.Fail) // A deletion would wait for it.
		b.want(1, eio)
	})
}

// A flush that has failed must not be sent to the next daemon, which might not fail it.
func TestAbortDeliversTheAnswersThatHaveBeenGiven(t *testing.T) {
	onEitherLoop(t, func(b *bench) {
		b.on(func() {
			b.arrived(0, descriptor{opAndFlags: kernelWriteSame})
			if b.Abort(); len(b.answers) != 1 {
				b.Error("the answer is still on its way")
			}
		})
	})
}

func TestFailAnswersEachRequestOnce(t *testing.T) {
	onEitherLoop(t, func(b *bench) {
		b.stall(0, kernelRead)
		b.on(b.Fail)
		b.want(0, eio)
		b.send(0, kernelWrite) // The tag is the kernel's again, while its old request runs on.
		b.want(0, eio)
		b.on(func() { b.target.Unstick() })
		b.awaitIdle()
		if b.wantNoAnswer(); len(b.copies) > 0 {
			b.Error("the old request's data went to the new one")
		}
	})
}

func TestATagAndTheDescriptorStayWhileAFrontCopies(t *testing.T) {
	b := newBench(t, true)
	b.gate.Lock()
	b.send(0, kernelWrite)
	<-b.copies
	b.on(b.Fail)
	if b.on(b.deviceGone); b.closed || len(b.answers) > 0 {
		t.Error("the descriptor was closed, or the tag given back, under a copy")
	}
	b.gate.Unlock()
	b.await(func() bool { return b.closed && b.Ended() })
	if b.lun.Writes > 0 {
		t.Error("a write began after the device had gone")
	}
}

func TestRequestsAllocateNothing(t *testing.T) { onEitherLoop(t, requestsAllocateNothing) }

func requestsAllocateNothing(b *bench) {
	done := make(chan struct{})
	sendAll := func() {
		for t := range tag(Depth) {
			b.fetched(t, descriptor{opAndFlags: uint32(t % 2), sectors: block / sectorBytes, firstSector: uint64(t) * block / sectorBytes})
		}
		done <- struct{}{}
	}
	round := func() {
		b.owner.Loop.Post(sendAll)
		<-done
		for range Depth {
			<-b.answers
		}
	}
	for range 150 { // Until the log of kept writes has been full, and flushed.
		round()
	}
	if n := testing.AllocsPerRun(100, round); n > 4 { // Post makes one.
		b.Errorf("%v allocations for %d requests", n, Depth)
	}
}

func TestShapeStatesOnlyWhatUblkCan(t *testing.T) {
	s := Shape{SizeBytes: 1 << 30, CanTrim: true, Geometry: initiator.Geometry{
		PhysicalBlockBytes: 4096, MinimumIOBytes: 64 << 10, OptimalIOBytes: 3 * 64 << 10, TrimGranuleBytes: 3 << 20, TrimAlignmentBytes: 4 << 20,
	}}
	s.BlockBytes = 512
	p := s.params()
	if got := [...]uint8{p.logicalShift, p.physicalShift, p.minimumShift, p.optimalShift}; got != [...]uint8{9, 12, 16, 16} {
		t.Errorf("the shifts are %v", got)
	}
	if p.discardGranule != 3<<20 || p.discardAlignment != 1<<20 || p.sectors != 2<<20 || p.length != 64 {
		t.Errorf("got %+v", p)
	}
}
