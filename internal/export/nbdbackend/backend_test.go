package nbdbackend

import (
	"encoding/binary"
	"io"
	"math"
	"os"
	"runtime"
	"testing"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"srpd/initiator"
	"srpd/internal/engine"
	sim "srpd/internal/testing/simtarget"
	"srpd/nbd"
	"srpd/reactor"
	"srpd/transport"
)

const queueDepth = 32

// A stack joins a socket, the NBD server, an engine and a simulated target. It is the disk's frontend.
type stack struct {
	*Conn
	engine *engine.Engine
	target *sim.Target
	id     initiator.DiskID
	client *os.File
}

func (*stack) Path() string { return "test" }
func (*stack) Changed()     {}

func newStack(t testing.TB, withFronts bool) *stack {
	engine.ForceFronts = withFronts
	var fabric *sim.Fabric
	s := &stack{}
	e, err := engine.Start(engine.Options{Log: zap.NewNop(), Threads: 1, NewDialer: func(loop *reactor.Loop) transport.Dialer {
		fabric = sim.NewFabric(loop)
		loop.Call(func() {
			s.target = fabric.AddTarget(sim.TargetConfig{})
			s.target.AddLUN(0, sim.LUNConfig{BlockBytes: 4096, WriteCache: true})
		})
		return fabric
	}})
	must(t, err)
	s.engine = e
	t.Cleanup(func() {
		e.Close(func(map[initiator.DiskID]engine.Remains) {})
		must(t, fabric.Finish())
	})
	must(t, e.Do(engine.Connect(1, "target", s.target.Spec(0), initiator.Settings{})))
	must(t, (<-e.AwaitLogins([]engine.SessionID{1})).Err)
	s.id = e.Snapshot().Disks[0].ID
	disk, err := e.Disk(s.id)
	must(t, err)

	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	must(t, err)
	s.client = os.NewFile(uintptr(fds[1]), "client")
	t.Cleanup(func() { _ = s.client.Close() })
	disk.Loop().Call(func() {
		disk.Bind(s)
		s.Conn = Serve(disk, fds[0], math.MaxInt64, func(nbd.Ending) {})
	})
	return s
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func header(op nbd.Op, cookie, offset uint64, length uint32) []byte {
	h, _ := binary.Append(nil, binary.BigEndian, struct {
		Magic          uint32
		Flags          uint16
		Op             nbd.Op
		Cookie, Offset uint64
		Length         uint32
	}{0x25609513, 0, op, cookie, offset, length})
	return h
}

// rounds gives a function that sends one queue of 4 KiB requests, and takes the replies.
func (s *stack) rounds(t testing.TB, op nbd.Op) (round func()) {
	var requests, replies []byte
	for i := range uint64(queueDepth) {
		requests = append(requests, header(op, i, i*4096, 4096)...)
		if replies = append(replies, make([]byte, 16)...); op == nbd.OpWrite {
			requests = append(requests, make([]byte, 4096)...)
		} else {
			replies = append(replies, make([]byte, 4096)...)
		}
	}
	round = func() {
		if _, err := s.client.Write(requests); err != nil {
			t.Fatal(err)
		}
		if _, err := io.ReadFull(s.client, replies); err != nil || binary.BigEndian.Uint32(replies[4:]) != 0 {
			t.Fatalf("reply % x, %v", replies[:16], err)
		}
	}
	for range 300 { // Until the log of kept writes has been full, and flushed.
		round()
	}
	return round
}

var dataOps = map[string]nbd.Op{"read": nbd.OpRead, "write": nbd.OpWrite}

func onEitherLoop(t *testing.T, test func(*testing.T, *stack)) {
	t.Run("on the engine's loop", func(t *testing.T) { test(t, newStack(t, false)) })
	t.Run("on front loops", func(t *testing.T) {
		s := newStack(t, true)
		test(t, s)
		if loops := s.engine.Loops(); loops[1].Busy+loops[2].Busy == 0 {
			t.Error("the front loops did nothing")
		}
	})
}

func TestRequestsAllocateNothing(t *testing.T) {
	for name, op := range dataOps {
		t.Run(name, func(t *testing.T) {
			onEitherLoop(t, func(t *testing.T, s *stack) {
				const rounds = 1000
				round := s.rounds(t, op)
				// Not AllocsPerRun, which leaves all the loops one processor between them.
				var before, after runtime.MemStats
				runtime.ReadMemStats(&before)
				for range rounds {
					round()
				}
				// This counts every goroutine, and the odd inspection of the LUN does allocate.
				if runtime.ReadMemStats(&after); after.Mallocs-before.Mallocs >= rounds {
					t.Fatalf("%d allocations for %d requests", after.Mallocs-before.Mallocs, rounds*queueDepth)
				}
			})
		})
	}
}

// BenchmarkWholeWay counts one operation for each request.
func BenchmarkWholeWay(b *testing.B) {
	for name, op := range dataOps {
		b.Run(name, func(b *testing.B) {
			round := newStack(b, false).rounds(b, op)
			b.SetBytes(4096)
			b.ReportAllocs()
			b.ResetTimer()
			for i := 0; i < b.N; i += queueDepth {
				round()
			}
		})
	}
}
