package nbd

// One seed plays a client, a backend and an operator against a Conn that keeps moving between the engine's
// loop and two fronts. Any of them may fall far behind the others.

import (
	"bytes"
	"encoding/binary"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"srpd/reactor"
)

var seeds = flag.Uint64("seeds", 600, "histories that the front loops' simulation plays")

// simData is what requests carry, each from its own offset. It never has the poison byte.
var simData = bytes.ReplaceAll(noise(9, 3<<20), []byte{poison}, []byte{0})

const poison = 0xdd

// A simOp is one request's history. Its cookie and offset are its index.
type simOp struct {
	op     Op
	length int

	started, ended, answered bool
	outcome                  Errno
	endedBeforeAbort         bool
}

type world struct {
	testing.TB
	*rand.Rand
	now    time.Duration
	loops  [3]*simLoop // The engine's is first.
	fronts [3]*reactor.Front
	conn   *Conn
	ops    []simOp

	// The client.
	fd             int
	depth, issued  int
	answered       int
	unsent, unread []byte
	hungUp, sawEnd bool
	saysGoodbye    bool

	// The backend.
	begun    int
	lent     int
	pending  []*simRequest // For buffers, or for their end.
	released [][]byte

	drained, aborted bool
	ending           *Ending
}

func TestFrontLoopsBySeed(t *testing.T) {
	for seed := range *seeds {
		if !t.Run(fmt.Sprint(seed), func(t *testing.T) { newWorld(t, seed).play() }) {
			break
		}
	}
}

func newWorld(t testing.TB, seed uint64) *world {
	w := &world{TB: t, Rand: rand.New(rand.NewPCG(seed, 0)), now: time.Second}
	for i := range w.loops {
		l := newSimLoop(t, &w.now)
		t.Cleanup(l.close)
		if w.loops[i] = l; i > 0 {
			w.fronts[i] = &reactor.Front{Loop: l, Inbox: l.inbox, Engine: w.loops[0].inbox}
		}
	}
	ours, theirs, err := socketPair()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Close(theirs) })
	w.fd, w.depth, w.saysGoodbye = theirs, 1<<w.IntN(8), w.IntN(4) == 0
	_ = unix.SetsockoptInt(ours, unix.SOL_SOCKET, unix.SO_SNDBUF, 4096<<w.IntN(6))
	lengthBits, count := 18, 1+w.IntN(120)
	if w.IntN(3) == 0 {
		w.depth, lengthBits = 1, 12 // Peeking begins.
	} else if w.IntN(20) == 0 {
		lengthBits, count = 22, 20
	}
	for range count {
		o := simOp{op: []Op{OpRead, OpRead, OpWrite, OpWrite, OpFlush}[w.IntN(5)]}
		if o.op != OpFlush {
			o.length = 1 + w.IntN(1<<(lengthBits-1-w.IntN(6)))
		}
		w.ops = append(w.ops, o)
	}
	w.conn = serve(w.loops[0], ours, w, 1<<(12+w.IntN(14)), w.ended)
	return w
}

func (w *world) play() {
	actors := []func() bool{w.loops[0].step, w.loops[1].step, w.loops[2].step, w.clientSends, w.clientReads, w.backendActs}
	steps, moveEvery := w.IntN(40*len(w.ops)), 4<<w.IntN(8)
	stopEarly, lagging := w.tenseMoment(), 0
	for range steps {
		if stopEarly() && w.IntN(8) == 0 {
			break
		}
		w.now += time.Duration(w.IntN(2000)) * time.Microsecond
		if w.IntN(30) == 0 {
			lagging = w.IntN(len(actors))
		}
		if i := w.IntN(len(actors)); i != lagging {
			actors[i]()
		}
		if w.IntN(moveEvery) == 0 {
			w.loops[0].call(func() { w.conn.MoveTo(w.fronts[w.IntN(len(w.fronts))]) })
		}
	}
	for w.IntN(3) > 0 {
		w.interrupt()
		actors[w.IntN(len(actors))]()
	}
	w.settle(actors)
	if !w.hungUp && !w.drained && !w.aborted {
		if w.answered < len(w.ops) {
			w.Fatalf("it hangs with %d of %d requests answered", w.answered, len(w.ops))
		}
		if !w.saysGoodbye {
			w.interrupt()
			w.settle(actors)
		}
	}
	w.judge()
}

// tenseMoment picks a state that chance alone would seldom interrupt.
func (w *world) tenseMoment() func() bool {
	c := w.conn
	return []func() bool{
		func() bool { return false },
		func() bool { return c.relay.receive.lent && c.relay.direct > 0 },
		func() bool {
			return c.relay.send.lent && slices.ContainsFunc(c.replies, func(s *slot) bool { return s.errno != OK })
		},
		func() bool { return c.relay.away() && len(w.pending) > 0 && !w.pending[0].running },
		func() bool { return c.relay.recalling },
	}[w.IntN(5)]
}

// settle runs everybody, in any order, until nobody has anything to do.
func (w *world) settle(actors []func() bool) {
	for rounds, active := 0, true; active; rounds++ {
		if active = false; rounds > 1e6 {
			w.Fatal("it never comes to rest")
		}
		for _, i := range w.Perm(len(actors)) {
			active = actors[i]() || active
		}
	}
}

func (w *world) interrupt() {
	switch w.IntN(3) {
	case 0:
		w.hungUp = true
		// Unlike a close, these leave the replies for judging.
		_ = unix.Shutdown(w.fd, []int{unix.SHUT_WR, unix.SHUT_RDWR}[w.IntN(2)])
	case 1:
		w.drained = true
		w.loops[0].call(w.conn.Drain)
	case 2:
		w.loops[0].call(func() {
			w.conn.Abort()
			w.aborted = true
		})
	}
}

func (w *world) ended(e Ending) {
	if w.ending != nil || w.lent > 0 {
		w.Fatalf("it ended twice, or with %d requests in hand", w.lent)
	}
	for _, front := range w.loops[1:] {
		if front.handlers[w.conn.fd] != nil {
			w.Fatal("it ended while a front was watching its descriptor")
		}
	}
	w.ending = &e
}

func (w *world) judge() {
	if w.ending == nil || !w.sawEnd {
		w.Fatalf("it never ended, and watches for %#x", w.conn.watching)
	}
	if w.ending.Err != nil && !w.hungUp {
		w.Fatal(w.ending.Err)
	}
	for _, b := range w.released {
		if bytes.Count(b, []byte{poison}) != len(b) {
			w.Fatal("a buffer was written after its release")
		}
	}
	for id, o := range w.ops {
		if o.answered {
			continue
		}
		if o.started && !w.hungUp && !w.aborted {
			w.Fatalf("request %d was started, but not answered before an orderly end", id)
		}
		if o.outcome != OK && o.started && !w.ending.Unreported {
			w.Fatalf("the failure of request %d is forgotten", id)
		}
	}
}

func (w *world) data(id int) []byte { return simData[id:][:w.ops[id].length] }

func (w *world) clientSends() bool {
	for w.issued < len(w.ops) && w.issued-w.answered < w.depth && (len(w.unsent) == 0 || w.IntN(4) > 0) {
		id, o := uint64(w.issued), w.ops[w.issued]
		if w.unsent = append(w.unsent, header(o.op, 0, id, id, o.length)...); o.op == OpWrite {
			w.unsent = append(w.unsent, w.data(w.issued)...)
		}
		if w.issued++; w.issued == len(w.ops) && w.saysGoodbye {
			w.unsent = append(w.unsent, header(opDisconnect, 0, 0, 0, 0)...)
		}
	}
	if len(w.unsent) == 0 {
		return false
	}
	n, err := unix.SendmsgN(w.fd, w.unsent[:min(len(w.unsent), 1+w.IntN(1<<w.IntN(21)))], nil, nil, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
	if err == nil {
		w.unsent = w.unsent[n:]
	}
	return err == nil
}

var simScratch = make([]byte, 1<<20)

func (w *world) clientReads() bool {
	n, _, err := unix.Recvfrom(w.fd, simScratch[:1+w.IntN(1<<w.IntN(21))], unix.MSG_DONTWAIT)
	if err != nil {
		return err != unix.EAGAIN // A reset comes once, and before what is queued.
	}
	w.sawEnd = n == 0
	for w.unread = append(w.unread, simScratch[:n]...); len(w.unread) >= replyBytes; {
		be := binary.BigEndian
		errno, id := Errno(be.Uint32(w.unread[4:])), int(be.Uint64(w.unread[8:]))
		if be.Uint32(w.unread) != replyMagic || id >= w.issued {
			w.Fatalf("a reply begins % x", w.unread[:replyBytes])
		}
		o := &w.ops[id]
		if !o.ended || o.answered || errno != o.outcome {
			w.Fatalf("request %d is answered with %d, but is %+v", id, errno, *o)
		}
		var want []byte
		if o.op == OpRead && errno == OK {
			want = w.data(id)
		}
		got := w.unread[replyBytes:min(len(w.unread), replyBytes+len(want))]
		if !bytes.HasPrefix(want, got) {
			w.Fatalf("read %d has wrong bytes", id)
		}
		if len(got) < len(want) {
			break
		}
		w.unread, o.answered = w.unread[replyBytes+len(want):], true
		w.answered++
	}
	return n > 0
}

type simRequest struct {
	*world
	waiter  Waiter
	id      int
	buffer  []byte
	running bool
}

func (w *world) NewRequest(waiter Waiter) Request { return &simRequest{world: w, waiter: waiter} }

func (r *simRequest) Begin(op Op, offset, length int64, _ bool) (bool, Errno) {
	r.id = r.begun
	if r.begun++; r.id >= r.issued || offset != int64(r.id) || op != r.ops[r.id].op || length != int64(r.ops[r.id].length) {
		r.Fatalf("request %d arrived as operation %d of %d bytes at %d", r.id, op, length, offset)
	}
	if r.IntN(20) == 0 {
		r.end(EINVAL)
		return false, EINVAL
	}
	r.buffer = bytes.Repeat([]byte{poison}, int(length))
	r.lent++
	if r.IntN(6) == 0 {
		r.pending = append(r.pending, r)
		return false, OK
	}
	return true, OK
}

func (r *simRequest) end(outcome Errno) {
	o := &r.ops[r.id]
	o.ended, o.outcome, o.endedBeforeAbort = true, outcome, !r.aborted
}

func (r *simRequest) Buffers() [][]byte {
	return slices.Collect(slices.Chunk(r.buffer, 300<<r.IntN(12)))
}

func (r *simRequest) Start() {
	o := &r.ops[r.id]
	if o.started || r.aborted {
		r.Fatalf("request %d was started twice, or after Abort", r.id)
	}
	if o.op == OpWrite && !bytes.Equal(r.buffer, r.data(r.id)) {
		r.Fatalf("write %d has wrong bytes", r.id)
	}
	o.started, r.running, r.pending = true, true, append(r.pending, r)
}

func (r *simRequest) Release() {
	if r.running {
		r.Fatalf("request %d was released in flight", r.id)
	}
	copy(r.buffer, bytes.Repeat([]byte{poison}, len(r.buffer)))
	r.released = append(r.released, r.buffer)
	r.pending = slices.DeleteFunc(r.pending, func(o *simRequest) bool { return o == r })
	r.lent--
}

func (w *world) backendActs() bool {
	if len(w.pending) == 0 {
		return false
	}
	w.loops[0].call(func() {
		for n := 1 + w.IntN(len(w.pending)); n > 0 && len(w.pending) > 0; n-- {
			i := w.IntN(len(w.pending))
			r := w.pending[i]
			w.pending = slices.Delete(w.pending, i, i+1)
			r.advance()
		}
	})
	return true
}

func (r *simRequest) advance() {
	o, outcome := &r.ops[r.id], OK
	if r.IntN(12) == 0 || o.op == OpFlush && r.IntN(2) == 0 {
		outcome = EIO
	} else if !r.running {
		r.waiter.Ready()
		return
	} else if o.op == OpRead {
		copy(r.buffer, r.data(r.id))
	}
	r.running = false
	r.end(outcome)
	r.waiter.Done(outcome)
}
