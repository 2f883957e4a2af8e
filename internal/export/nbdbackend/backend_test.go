package nbdbackend

import (
	"context"
	"encoding/binary"
	"io"
	"math"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
	"srpd/nbd"
	"srpd/reactor"
)

const queueDepth = 32

// wholeWay joins a socket, the NBD server, the initiator and a simulated target. round sends one
// queue of 4 KiB requests through all of them, and takes the replies.
func wholeWay(t testing.TB, op nbd.Op) (round func()) {
	loop, err := reactor.Start()
	if err != nil {
		t.Fatal(err)
	}
	fabric := sim.NewFabric(loop)
	var spec initiator.Target
	loop.Call(func() {
		target := fabric.AddTarget(sim.TargetConfig{})
		target.AddLUN(0, sim.LUNConfig{BlockBytes: 4096, WriteCache: true})
		spec = target.Spec(0)
	})
	engine := initiator.New(loop, fabric, initiator.Options{})
	_, disks, err := engine.Open(context.Background(), spec, initiator.Settings{})
	if err != nil {
		t.Fatal(err)
	}
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	client := os.NewFile(uintptr(fds[1]), "client")
	loop.Call(func() { nbd.Serve(loop, fds[0], Backend{disks[0]}, math.MaxInt64, func(nbd.Ending) {}) })
	t.Cleanup(func() {
		_ = client.Close()
		closed := make(chan error)
		loop.Post(func() { engine.Close(func() { closed <- fabric.Finish() }) })
		if err := <-closed; err != nil {
			t.Error(err)
		}
		loop.Close()
	})

	var requests, replies []byte
	for i := range uint64(queueDepth) {
		requests, _ = binary.Append(requests, binary.BigEndian, struct {
			Magic          uint32
			Flags          uint16
			Op             nbd.Op
			Cookie, Offset uint64
			Length         uint32
		}{0x25609513, 0, op, i, i * 4096, 4096})
		if replies = append(replies, make([]byte, 16)...); op == nbd.OpWrite {
			requests = append(requests, make([]byte, 4096)...)
		} else {
			replies = append(replies, make([]byte, 4096)...)
		}
	}
	round = func() {
		if _, err := client.Write(requests); err != nil {
			t.Fatal(err)
		}
		if _, err := io.ReadFull(client, replies); err != nil || binary.BigEndian.Uint32(replies[4:]) != 0 {
			t.Fatalf("reply % x, %v", replies[:16], err)
		}
	}
	for range 300 { // Until the log of kept writes has been full, and flushed.
		round()
	}
	return round
}

var dataOps = map[string]nbd.Op{"read": nbd.OpRead, "write": nbd.OpWrite}

func TestRequestsAllocateNothing(t *testing.T) {
	for name, op := range dataOps {
		t.Run(name, func(t *testing.T) {
			// This counts every goroutine, and rounds down: the odd survey of the LUN does allocate.
			if n := testing.AllocsPerRun(1000, wholeWay(t, op)); n > 0 {
				t.Fatalf("%v allocations for each %d requests", n, queueDepth)
			}
		})
	}
}

// BenchmarkWholeWay counts one operation for each request.
func BenchmarkWholeWay(b *testing.B) {
	for name, op := range dataOps {
		b.Run(name, func(b *testing.B) {
			round := wholeWay(b, op)
			b.SetBytes(4096)
			b.ReportAllocs()
			b.ResetTimer()
			for i := 0; i < b.N; i += queueDepth {
				round()
			}
		})
	}
}
