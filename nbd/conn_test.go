package nbd

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"srpd/reactor"
)

// A memory is a backend whose requests can be kept waiting, for buffers or for their end.
type memory struct {
	loop             *reactor.Loop
	data             []byte
	starve, hold     bool
	starved, started []*memoryRequest
	lent             int
}

type memoryRequest struct {
	*memory
	waiter         Waiter
	op             Op
	offset, length int64
	fua            bool
	buffer         []byte
}

func (m *memory) NewRequest(w Waiter) Request { return &memoryRequest{memory: m, waiter: w} }

func (r *memoryRequest) Begin(op Op, offset, length int64, fua bool) (bool, Errno) {
	if offset > int64(len(r.data))-length {
		return false, EINVAL
	}
	r.op, r.offset, r.length, r.fua, r.buffer = op, offset, length, fua, make([]byte, length)
	r.lent++
	if r.starve {
		r.starved = append(r.starved, r)
	}
	return !r.starve, OK
}

// Buffers cuts at an odd size, to catch any assumption about alignment.
func (r *memoryRequest) Buffers() [][]byte { return slices.Collect(slices.Chunk(r.buffer, 3001)) }
func (r *memoryRequest) Release()          { r.lent-- }

func (r *memoryRequest) Start() {
	if r.hold {
		r.started = append(r.started, r)
	} else {
		r.loop.Defer(r.finish)
	}
}

func (r *memoryRequest) finish() {
	if r.op == OpRead {
		copy(r.buffer, r.data[r.offset:])
	} else {
		copy(r.data[r.offset:], r.buffer)
	}
	r.waiter.Done(OK)
}

type rig struct {
	testing.TB
	*memory
	conn   *Conn
	client net.Conn
	ended  chan Ending
}

func newRig(t testing.TB, size int, heldLimit int64) *rig {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	return newRigOn(t, fds, size, heldLimit)
}

func newRigOn(t testing.TB, fds [2]int, size int, heldLimit int64) *rig {
	loop, err := reactor.Start()
	if err != nil {
		t.Fatal(err)
	}
	file := os.NewFile(uintptr(fds[1]), "client")
	r := &rig{TB: t, memory: &memory{loop: loop, data: make([]byte, size)}, ended: make(chan Ending, 1)}
	if r.client, err = net.FileConn(file); errors.Join(err, file.Close(), r.client.SetDeadline(time.Now().Add(time.Minute))) != nil {
		t.Fatal(err)
	}
	loop.Call(func() { r.conn = Serve(loop, fds[0], r.memory, heldLimit, func(e Ending) { r.ended <- e }) })
	t.Cleanup(func() {
		_ = r.client.Close()
		loop.Call(r.conn.Abort)
		loop.Close()
		if r.lent != 0 {
			t.Errorf("%d requests were never released", r.lent)
		}
	})
	return r
}

func header(op Op, flags uint16, cookie, offset uint64, length int) []byte {
	return pack(uint32(requestMagic), flags, op, cookie, offset, uint32(length))
}

func (r *rig) send(parts ...[]byte) {
	if _, err := r.client.Write(slices.Concat(parts...)); err != nil {
		r.Error(err)
	}
}

func (r *rig) want(cookie uint64, errno Errno, data []byte) {
	r.Helper()
	want := pack(uint32(replyMagic), errno, cookie, data)
	got := make([]byte, len(want))
	if _, err := io.ReadFull(r.client, got); err != nil || !bytes.Equal(got, want) {
		r.Fatalf("reply begins % x, want % x (%v)", got[:replyBytes], want[:replyBytes], err)
	}
}

// until waits for something on the loop.
func (r *rig) until(done func() bool) {
	r.Helper()
	for ok, deadline := false, time.Now().Add(time.Minute); !ok; time.Sleep(time.Millisecond) {
		if r.loop.Call(func() { ok = done() }); time.Now().After(deadline) {
			r.Fatal("gave up waiting")
		}
	}
}

func noise(seed byte, n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(b)
	return b
}

func TestBytesSurviveAnyCutOfTheStream(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	data := noise(1, 6<<20)
	r := newRig(t, len(data), MaxPayloadBytes)
	var stream []byte
	writes := uint64(0)
	for at := 0; at < len(data); writes++ {
		n := min(1+random.IntN(1<<random.IntN(21)), len(data)-at)
		stream = append(append(stream, header(OpWrite, 0, writes, uint64(at), n)...), data[at:at+n]...)
		at += n
	}
	go func() {
		for len(stream) > 0 {
			n := min(1+random.IntN(1<<random.IntN(19)), len(stream))
			r.send(stream[:n])
			stream = stream[n:]
		}
		r.send(header(OpRead, 0, 7, 0, len(data)))
	}()
	for cookie := range writes {
		r.want(cookie, OK, nil)
	}
	r.want(7, OK, data)
}

func TestWholeQueueIsInFlightAndAnsweredOutOfOrder(t *testing.T) {
	r := newRig(t, 4096, MaxPayloadBytes)
	r.loop.Call(func() { r.hold = true })
	for cookie := range uint64(128) {
		r.send(header(OpZero, commandNoHole|uint16(cookie&commandFUA), cookie, 0, 512))
	}
	r.until(func() bool { return len(r.started) == 128 })
	r.loop.Call(func() {
		for i, request := range slices.Backward(r.started) {
			if request.fua != (i%2 == 1) {
				t.Errorf("request %d: FUA is %v", i, request.fua)
			}
			request.finish()
		}
	})
	for cookie := range uint64(128) {
		r.want(127-cookie, OK, nil)
	}
}

func TestRefusedRequestsLeaveTheStreamInStep(t *testing.T) {
	r := newRig(t, 4096, MaxPayloadBytes)
	// The payloads look like requests, which they must never be taken for.
	payload := bytes.Repeat(header(OpFlush, 0, 99, 0, 0), 20000)
	go r.send(
		header(OpWrite, 0, 1, 0, len(payload)), payload,
		header(OpWrite, 0x80, 2, 0, 28), payload[:28],
		header(5, 0, 3, 0, 4096),
		header(OpRead, 0, 4, 1<<63, 512),
		header(OpRead, 0, 5, 0, MaxPayloadBytes+1),
		header(OpRead, 0, 6, 0, 512))
	for cookie := range uint64(5) {
		r.want(cookie+1, EINVAL, nil)
	}
	r.want(6, OK, make([]byte, 512))
}

func TestWriteWaitsForBuffersOrIsSkipped(t *testing.T) {
	data := noise(2, 300_000)
	for _, errno := range []Errno{OK, EIO} {
		r := newRig(t, len(data), MaxPayloadBytes)
		r.loop.Call(func() { r.starve = true })
		go r.send(header(OpWrite, 0, 1, 0, len(data)), data, header(OpRead, 0, 2, 0, len(data)))
		r.until(func() bool { return len(r.starved) == 1 })
		want := data
		r.loop.Call(func() {
			if r.starve = false; errno == OK {
				r.starved[0].waiter.Ready()
			} else {
				want = make([]byte, len(data))
				r.starved[0].waiter.Done(errno)
			}
		})
		r.want(1, errno, nil)
		r.want(2, OK, want)
	}
}

func TestClientThatDoesNotReadHoldsOnlyItsShare(t *testing.T) {
	r := newRig(t, 1<<20, 2<<20)
	for cookie := range uint64(20) {
		r.send(header(OpRead, 0, cookie, 0, 1<<20))
	}
	r.until(func() bool { return r.conn.StalledFor() > 0 })
	r.loop.Call(func() {
		if r.lent != 2 {
			t.Errorf("%d requests hold buffers", r.lent)
		}
	})
	for cookie := range uint64(20) {
		r.want(cookie, OK, make([]byte, 1<<20))
	}
}

func TestGoodbyeComesAfterTheLastReply(t *testing.T) {
	r := newRig(t, 512, MaxPayloadBytes)
	r.send(header(OpWrite, 0, 1, 0, 512), noise(3, 512), header(opDisconnect, 0, 2, 0, 0))
	r.want(1, OK, nil)
	if rest, err := io.ReadAll(r.client); len(rest) > 0 || err != nil || <-r.ended != (Ending{Goodbye: true}) {
		t.Fatalf("then came % x, %v", rest, err)
	}
}

func TestEndWaitsForTheBackendAndOwnsUpToAFailedFlush(t *testing.T) {
	r := newRig(t, 512, MaxPayloadBytes)
	r.loop.Call(func() { r.hold = true })
	r.send(header(OpFlush, 0, 1, 0, 0), header(OpWrite, 0, 2, 0, 512), []byte("half a payload"))
	r.until(func() bool { return r.lent == 2 })
	r.loop.Call(r.conn.Abort)
	r.until(func() bool { return r.lent == 1 })
	if len(r.ended) > 0 || len(r.started) != 1 {
		t.Fatal("it ended with a request in flight, or started half a write")
	}
	r.loop.Call(func() { r.started[0].waiter.Done(EIO) })
	if e := <-r.ended; e != (Ending{Unreported: true}) {
		t.Fatalf("ended with %+v", e)
	}
}

func TestNonsenseEndsTheConnectionAtOnce(t *testing.T) {
	for _, h := range [][]byte{noise(4, requestBytes), header(OpWrite, 0, 1, 0, MaxPayloadBytes+1)} {
		r := newRig(t, 512, MaxPayloadBytes)
		if r.send(h); (<-r.ended).Err == nil {
			t.Errorf("% x was not an error", h)
		}
	}
}

func FuzzRequests(f *testing.F) {
	f.Add(slices.Concat(header(OpWrite, 1, 1, 0, 3), []byte("abc"), header(OpRead, 0, 2, 1, 9), header(OpTrim, 0, 3, 0, 1<<31)))
	f.Add(slices.Concat(header(OpWrite, 0, 1, 1<<40, 99), header(opDisconnect, 0, 0, 0, 0)))
	f.Fuzz(func(t *testing.T, stream []byte) {
		r := newRig(t, 8192, 4096)
		go func() {
			_, _ = r.client.Write(stream)
			_ = r.client.(*net.UnixConn).CloseWrite()
		}()
		replies, _ := io.ReadAll(r.client)
		if <-r.ended; len(replies) >= 4 && binary.BigEndian.Uint32(replies) != replyMagic {
			t.Fatalf("replied % x", replies[:4])
		}
	})
}
