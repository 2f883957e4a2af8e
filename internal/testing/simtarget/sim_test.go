package simtarget

import (
	"bytes"
	"errors"
	"strings"
	"testing"
	"time"

	"srpd/reactor"
	"srpd/transport"
)

// A host is the least of an initiator: enough to break each rule by hand.
type host struct {
	conn           transport.Conn
	ius, data      []byte
	iuKey, dataKey transport.Region
	tag            uint64
	up             bool
	err            error
	acks, answers  int
	last           []byte
	work           [1]transport.Work
	answered       func()
}

const (
	slotBytes = 256
	slots     = 8
)

func dial(f *Fabric, t *Target) *host {
	h := &host{ius: make([]byte, 2*slots*slotBytes+9000), data: make([]byte, 4096)}
	spec := t.Spec(0)
	h.conn = f.Dial(transport.DialRequest{
		Address: spec.Address, SendDepth: slots, RecvDepth: slots, Timeout: time.Second,
		PrivateData: func(local transport.Endpoint) []byte {
			from, to := spec.InitiatorID(local), spec.TargetID()
			req := append([]byte{0, 0, 0, 0, 0, 0, 0, 0, 0, 6, 0, 0, 0, 0, 1, 0}, from[:]...)
			return append(append(req, to[:]...), 0, 0, 0, 0, 0, 0, 0, 0)
		},
	}, h)
	return h
}

func (h *host) Connected(transport.Endpoint, []byte) {
	h.up = true
	h.iuKey, _ = h.conn.Register(h.ius, transport.LocalWrite)
	h.dataKey, _ = h.conn.Register(h.data, transport.RemoteReadWrite)
	for i := range slots {
		h.postRecv(transport.WorkID(i))
	}
}

func (h *host) Failed(_ transport.Endpoint, err error) { h.err = err }

func (h *host) Completed(done []transport.Completion) {
	for _, c := range done {
		if c.Opcode == transport.OpSend {
			h.acks++
			continue
		}
		h.answers++
		h.last = h.ius[c.ID*slotBytes:][:c.Length]
		h.postRecv(c.ID)
		if h.answered != nil {
			h.answered()
		}
	}
}

func (h *host) postRecv(id transport.WorkID) {
	h.work[0] = transport.Work{ID: id, Addr: h.iuKey.Addr + uint64(id)*slotBytes, Length: slotBytes, LKey: h.iuKey.LKey, Opcode: transport.OpRecv}
	_, _ = h.conn.PostRecv(h.work[:])
}

// build prepares an IU for one block at LBA 0, which send then posts.
func (h *host) build(op Op) []byte {
	h.tag++
	at := (slots + h.tag%slots) * slotBytes
	h.work[0] = transport.Work{Addr: h.iuKey.Addr + at, Length: 64, LKey: h.iuKey.LKey, Opcode: transport.OpSend, Signalled: true}
	iu := h.ius[at:][:64]
	clear(iu)
	be.PutUint64(iu[8:], h.tag)
	if op.IsManagement() {
		iu[0], iu[30] = iuTaskManagement, byte(op)
		be.PutUint64(iu[32:], h.tag-1)
		return iu
	}
	iu[0], iu[32] = iuCommand, byte(op)
	if op.IsRead() || op.IsWrite() {
		if iu[5], iu[40] = 0x01, 1; op.IsWrite() {
			iu[5] = 0x10
		}
		be.PutUint64(iu[48:], h.dataKey.Addr)
		be.PutUint32(iu[56:], uint32(h.dataKey.RKey))
		be.PutUint32(iu[60:], 512)
	}
	return iu
}

func (h *host) send()    { _, _ = h.conn.PostSend(h.work[:]) }
func (h *host) do(op Op) { h.build(op); h.send() }

type bench struct {
	*Clock
	fabric *Fabric
	target *Target
	lun    *LUN
}

func newBench(config TargetConfig) (*bench, *host) {
	b := &bench{Clock: NewClock()}
	b.fabric = NewFabric(b.Clock)
	b.target = b.fabric.AddTarget(config)
	b.lun = b.target.AddLUN(0, LUNConfig{SizeBytes: 4096, WriteCache: true})
	return b, b.login()
}

func (b *bench) login() *host {
	h := dial(b.fabric, b.target)
	b.Run(time.Millisecond)
	return h
}

func (b *bench) firstByte(peek func([]byte, int64)) byte {
	var p [1]byte
	peek(p[:], 0)
	return p[0]
}

func TestEachBrokenRuleIsReported(t *testing.T) {
	for want, misuse := range map[string]func(*bench, *host){
		"with 1 credits in hand": func(_ *bench, h *host) {
			for range 12 {
				h.do(OpTestUnitReady)
				h.conn.(*conn).sendsHeld = 0
			}
		},
		"was used twice": func(b *bench, h *host) { h.do(OpRead10); b.Run(time.Second); h.tag--; h.do(OpRead10) },
		"wrong key":      func(_ *bench, h *host) { h.dataKey.RKey = transport.RKey(h.dataKey.LKey); h.do(OpRead10) },
		"wrong key or":   func(_ *bench, h *host) { h.dataKey = h.iuKey; h.do(OpRead10) },
		"has a wrong key or leaves": func(b *bench, h *host) {
			next := b.login()
			next.dataKey = h.dataKey
			next.do(OpRead10)
		},
		"leaves its region": func(_ *bench, h *host) { h.dataKey.Addr += 3585; h.do(OpRead10) },
		"target can reach":  func(_ *bench, h *host) { h.iuKey = h.dataKey; h.do(OpTestUnitReady) },
		"send queue": func(_ *bench, h *host) {
			for range slots + 1 {
				h.do(OpTestUnitReady)
			}
		},
		"receive queue":       func(_ *bench, h *host) { h.postRecv(0) },
		"an IU of 9000 bytes": func(_ *bench, h *host) { h.build(OpTestUnitReady); h.work[0].Length = 9000; h.send() },
		"that is dialling":    func(b *bench, _ *host) { dial(b.fabric, b.target).postRecv(0) },
		"that is failed":      func(b *bench, h *host) { b.target.Stop(); b.Run(time.Second); h.do(OpRead10) },
		"called twice":        func(_ *bench, h *host) { h.conn.Close(nil); h.conn.Close(nil) },
		"has work posted":     func(_ *bench, h *host) { _ = h.conn.Deregister(h.iuKey) },
		"disagree":            func(_ *bench, h *host) { h.build(OpWrite10)[40] = 2; h.send() },
		"never closed":        func(*bench, *host) {},
	} {
		b, h := newBench(TargetConfig{Credits: 12})
		if err := b.fabric.Err(); err != nil || !h.up {
			t.Fatalf("login: %v, %v", h.err, err)
		}
		misuse(b, h)
		b.Run(time.Second)
		if err := b.fabric.Finish(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("want a violation with %q, got %v", want, err)
		}
	}
}

func TestCacheIsVolatileUntilFlushed(t *testing.T) {
	b, h := newBench(TargetConfig{})
	for _, op := range []Op{OpWrite10, OpSyncCache, OpWrite10} {
		h.data[0]++
		h.do(op)
		b.Run(time.Second)
	}
	if now, medium := b.firstByte(b.lun.Peek), b.firstByte(b.lun.PeekMedium); now != 3 || medium != 1 {
		t.Fatalf("the cache has %d and the medium %d, want 3 and 1", now, medium)
	}
	b.target.Restart()
	b.Run(time.Second)
	if got := b.firstByte(b.lun.Peek); got != 1 || !errors.Is(h.err, transport.ErrDisconnected) {
		t.Fatalf("after a restart: byte %d, error %v", got, h.err)
	}
}

func TestOldWriteOutlivesLoginAndHoldsUpReset(t *testing.T) {
	b, old := newBench(TargetConfig{})
	b.target.Intercept = func(c Command) Fault { return Fault{Stuck: c.Op.IsWrite()} }
	old.data[0] = 7
	old.do(OpWrite10)
	b.Run(time.Second)
	h := b.login()
	h.do(OpLUNReset)
	b.Run(time.Minute)
	if !h.up || old.err == nil || h.answers != 0 || h.acks != 1 {
		t.Fatalf("up %v, old error %v, %d answers, %d acks", h.up, old.err, h.answers, h.acks)
	}
	b.target.Unstick()
	b.Run(time.Second)
	if h.answers != 1 || h.last[39] != 0 || b.firstByte(b.lun.Peek) != 7 {
		t.Fatalf("%d answers, the last % x", h.answers, h.last)
	}
}

func TestAbortedReadStillMovesDataOnlyOnIllumos(t *testing.T) {
	for kind, want := range map[Kind]byte{LIO: 0, Illumos: 9} {
		b, h := newBench(TargetConfig{Kind: kind})
		b.lun.Poke(bytes.Repeat([]byte{9}, 512), 0)
		b.target.Intercept = func(Command) Fault { return Fault{Fetch: time.Minute} }
		h.do(OpRead10)
		h.do(OpAbortTask)
		b.Run(time.Hour)
		if h.answers != 1 || h.last[39] != 0 || h.data[0] != want {
			t.Errorf("kind %d: %d answers, the last % x, buffer %d", kind, h.answers, h.last, h.data[0])
		}
	}
}

func TestSilentWireWithholdsEverythingUntilItReturns(t *testing.T) {
	b, h := newBench(TargetConfig{})
	b.target.Port(0).SetWire(Silent)
	h.do(OpRead10)
	b.Run(time.Minute)
	if h.acks+h.answers != 0 || h.err != nil {
		t.Fatalf("%d acks, %d answers, error %v", h.acks, h.answers, h.err)
	}
	late := b.login()
	b.Run(time.Minute)
	b.target.Port(0).SetWire(Open)
	b.Run(time.Second)
	if h.acks != 1 || h.answers != 1 || !errors.Is(late.err, transport.ErrTimeout) {
		t.Fatalf("%d acks, %d answers, login error %v", h.acks, h.answers, late.err)
	}
}

func TestSparseLUNSpansExtents(t *testing.T) {
	lun := NewFabric(NewClock()).NewLUN(LUNConfig{SizeBytes: 3 << 40})
	want, got := bytes.Repeat([]byte{1, 2, 3, 4}, 1024), make([]byte, 8192)
	lun.Poke(want, 2<<40-2048)
	lun.Peek(got, 2<<40-4096)
	if !bytes.Equal(got[2048:6144], want) || got[2047]|got[6144] != 0 {
		t.Fatal("bytes differ across an extent's edge")
	}
}

func TestTransfersDoNotAllocate(t *testing.T) {
	b, h := newBench(TargetConfig{})
	allocs := testing.AllocsPerRun(1000, func() { h.do(OpWrite10); h.do(OpRead10); b.Run(0) })
	if allocs != 0 || h.answers != 2002 || b.fabric.Err() != nil {
		t.Fatalf("%v allocations, %d answers, %v", allocs, h.answers, b.fabric.Err())
	}
}

func runOnLoop(tb testing.TB, reads int) {
	loop, err := reactor.Start()
	if err != nil {
		tb.Fatal(err)
	}
	defer loop.Close()
	f := NewFabric(loop)
	target := f.AddTarget(TargetConfig{})
	target.AddLUN(0, LUNConfig{SizeBytes: 4096})
	done := make(chan error)
	loop.Call(func() {
		h, started := dial(f, target), false
		h.answered = func() {
			if h.answers < reads {
				h.do(OpRead10)
			} else {
				h.conn.Close(func() { done <- f.Finish() })
			}
		}
		loop.Every(time.Millisecond, func() {
			if h.up && !started {
				started = true
				h.do(OpRead10)
			}
		})
	})
	if err := <-done; err != nil {
		tb.Fatal(err)
	}
}

func TestRunsOnARealLoop(t *testing.T) { runOnLoop(t, 1000) }

func BenchmarkReadOnARealLoop(b *testing.B) {
	b.ReportAllocs()
	runOnLoop(b, b.N)
}
