package descriptors

import (
	"encoding/binary"
	"errors"
	"slices"
	"testing"

	"srpd/transport"
)

var errInjected = errors.New("injected")

// fakeConn records what reaches the adapter.
type fakeConn struct {
	registered    []transport.Access
	sizes         []int
	sends, recvs  []transport.Work
	registerFails bool
	postLimit     int // Posts after this many fail; 0 means no limit.
	onPost        func()
	closes        int
	dead          func()
}

func (f *fakeConn) Register(mem []byte, a transport.Access) (transport.Region, error) {
	if f.registerFails {
		return transport.Region{}, errInjected
	}
	f.registered, f.sizes = append(f.registered, a), append(f.sizes, len(mem))
	return transport.Region{Addr: 0x10000, LKey: 7}, nil
}

func (f *fakeConn) Deregister(transport.Region) error { return errors.New("only Close may deregister") }

func (f *fakeConn) post(to *[]transport.Work, work []transport.Work) (int, error) {
	if f.onPost != nil {
		f.onPost()
	}
	for i, w := range work {
		if f.postLimit > 0 && len(*to) == f.postLimit {
			return i, errInjected
		}
		*to = append(*to, w)
	}
	return len(work), nil
}

func (f *fakeConn) PostSend(w []transport.Work) (int, error) { return f.post(&f.sends, w) }
func (f *fakeConn) PostRecv(w []transport.Work) (int, error) { return f.post(&f.recvs, w) }
func (f *fakeConn) Close(done func())                        { f.closes++; f.dead = done }

type request struct{ lun LUN }

func (r *request) LUN() LUN { return r.lun }

type bench struct {
	fake *fakeConn
	conn *Connection
	pool Pool[*request]
	list List[*request]
}

func newBench(t *testing.T, iuBytes int) *bench {
	b := &bench{fake: &fakeConn{}}
	b.conn = NewConnection(b.fake, 64)
	b.conn.Established(iuBytes)
	if err := b.pool.SetUp(b.conn, 80); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { b.pool.Destroy(); b.fake.dead() })
	return b
}

func (b *bench) command(tag Tag, lun LUN) *Send[*request] {
	s := b.pool.Get()
	s.Build(tag, &request{lun})
	s.IU[0] = opCommand
	binary.BigEndian.PutUint64(s.IU[8:], uint64(tag))
	return s
}

func (b *bench) wantTags(t *testing.T, want ...Tag) {
	t.Helper()
	var got []Tag
	for _, s := range b.list.AppendTo(nil) {
		got = append(got, s.Tag)
	}
	if !slices.Equal(got, want) || b.list.Len() != len(want) {
		t.Fatalf("list holds %v (length %d), want %v", got, b.list.Len(), want)
	}
}

func TestRingPostsEverySegmentOfOneLocalRegistration(t *testing.T) {
	f := &fakeConn{}
	var r Ring
	if err := r.SetUp(NewConnection(f, 4), 3, 256); err != nil {
		t.Fatal(err)
	}
	if !slices.Equal(f.registered, []transport.Access{transport.LocalWrite}) || f.sizes[0] != 768 {
		t.Fatalf("registered %v of %v bytes", f.registered, f.sizes)
	}
	want := []transport.Work{
		{ID: 0, Addr: 0x10000, Length: 256, LKey: 7, Opcode: transport.OpRecv},
		{ID: 1, Addr: 0x10100, Length: 256, LKey: 7, Opcode: transport.OpRecv},
		{ID: 2, Addr: 0x10200, Length: 256, LKey: 7, Opcode: transport.OpRecv},
	}
	r.mem[256] = 0xc1
	if iu := r.Take(transport.Completion{ID: 1, Length: 36}); len(iu) != 36 || iu[0] != 0xc1 {
		t.Fatalf("took % x", iu)
	}
	if err := r.Repost(); err != nil || !slices.Equal(f.recvs, append(want, want[1])) {
		t.Fatalf("posted %v, %v", f.recvs, err)
	}
}

func TestRingFailureUndoesEverything(t *testing.T) {
	for _, f := range []*fakeConn{{registerFails: true}, {postLimit: 2}} {
		var r Ring
		if err := r.SetUp(NewConnection(f, 4), 3, 256); !errors.Is(err, errInjected) {
			t.Fatalf("got %v", err)
		}
		if r.mem != nil || f.closes != len(f.registered) {
			t.Fatalf("memory kept: %v; %d registrations but %d closes", r.mem != nil, len(f.registered), f.closes)
		}
	}
}

func TestRingOutlivesItsQueuePairAndIsDestroyedOnce(t *testing.T) {
	f := &fakeConn{}
	var r Ring
	r.Destroy()
	if err := r.SetUp(NewConnection(f, 4), 3, 256); err != nil {
		t.Fatal(err)
	}
	mem := r.mem
	r.Destroy()
	r.Destroy()
	mem[0] = 1 // A receive that lands before the queue pair is dead would fault if this were unmapped.
	if f.closes != 1 {
		t.Fatalf("%d closes", f.closes)
	}
	f.dead()
}

func TestListKeepsSendOrder(t *testing.T) {
	b := newBench(t, 276)
	var all []*Send[*request]
	for tag := range Tag(4) {
		all = append(all, b.command(tag, 0))
		b.list.Add(all[tag])
	}
	b.list.Remove(all[1])
	b.wantTags(t, 0, 2, 3)
	b.list.Remove(all[3])
	b.list.Remove(all[0])
	b.list.Add(all[1])
	b.wantTags(t, 2, 1)
}

func TestBuildClearsAllButTheIU(t *testing.T) {
	b := newBench(t, 276)
	b.pool.Get()
	s, r := b.pool.Get(), &request{}
	s.IU[100], s.Work = 0xaa, transport.Work{Length: 1, Signalled: true}
	s.Build(9, r)
	want := transport.Work{ID: 1, Addr: 0x10000 + 320, Length: 276, LKey: 7, Opcode: transport.OpSend}
	if s.Work != want || s.Tag != 9 || s.Request != r || s.IU[100] != 0xaa {
		t.Fatalf("built %+v", s)
	}
	b.conn.SignalNext()
	if s.Build(10, r); !s.Work.Signalled {
		t.Fatal("not signalled though the connection asked")
	}
}

func TestPostNeedsAConnectedConnection(t *testing.T) {
	b := newBench(t, 276)
	s := b.command(1, 0)
	b.conn.Close(func() {})
	for _, c := range []*Connection{NewConnection(b.fake, 4), b.conn} {
		if n, err := b.list.Post(c, s); n != 0 || !errors.Is(err, ErrNotConnected) || len(b.fake.sends) != 0 {
			t.Fatalf("posted %d, %v", n, err)
		}
		b.wantTags(t)
	}
}

func TestPostLengths(t *testing.T) {
	for name, c := range map[string]struct {
		bytes map[int]byte
		want  uint32 // 0 means too large.
	}{
		"no data":          {nil, 48},
		"direct in":        {map[int]byte{5: 0x01}, 64},
		"direct, long CDB": {map[int]byte{5: 0x10, 31: 16}, 80},
		"indirect":         {map[int]byte{5: 0x02, 7: 3}, 116},
		"longest":          {map[int]byte{5: 0x02, 7: 13}, 276},
		"too long":         {map[int]byte{5: 0x02, 7: 14}, 0},
		"task management":  {map[int]byte{0: 0x01, 5: 0x01}, 48},
	} {
		b := newBench(t, 276)
		s := b.command(1, 0)
		for at, v := range c.bytes {
			s.IU[at] = v
		}
		_, err := b.list.Post(b.conn, s)
		if c.want == 0 {
			if !errors.Is(err, ErrTooLarge) || b.list.Len() != 0 {
				t.Errorf("%s: got %v", name, err)
			}
		} else if err != nil || b.fake.sends[0].Length != c.want {
			t.Errorf("%s: sent %v, %v", name, b.fake.sends, err)
		}
	}
	b := newBench(t, 40)
	if _, err := b.list.Post(b.conn, b.command(1, 0)); !errors.Is(err, ErrTooLarge) {
		t.Errorf("48 bytes in an IU of 40: %v", err)
	}
}

func TestPostListsFirstAndRemovesExactlyTheUnposted(t *testing.T) {
	b := newBench(t, 276)
	b.fake.postLimit = 2
	b.fake.onPost = func() { b.wantTags(t, 1, 2, 3, 4) }
	n, err := b.list.Post(b.conn, b.command(1, 0), b.command(2, 0), b.command(3, 0), b.command(4, 0))
	if n != 2 || !errors.Is(err, errInjected) {
		t.Fatalf("posted %d, %v", n, err)
	}
	b.wantTags(t, 1, 2)
}

func TestFindByTagReadsTheIU(t *testing.T) {
	b := newBench(t, 276)
	for tag := range Tag(3) {
		s := b.command(tag, 0)
		s.IU[15] = byte(min(tag, 1) + 50) // 50, 51, 51.
		b.list.Add(s)
	}
	if s := b.list.FindByTag(1); s != nil {
		t.Fatalf("found %d", s.Tag)
	}
	if s := b.list.FindByTag(51); s.Tag != 1 {
		t.Fatalf("found %d", s.Tag)
	}
	b.wantTags(t, 0, 2)
}

func TestRemoveLUNHeadTakesTheOldest(t *testing.T) {
	b := newBench(t, 276)
	for tag, lun := range []LUN{5, 6, 5, 6} {
		b.list.Add(b.command(Tag(tag), lun))
	}
	if x, y, z := b.list.RemoveLUNHead(6), b.list.RemoveLUNHead(6), b.list.RemoveLUNHead(6); x.Tag != 1 || y.Tag != 3 || z != nil {
		t.Fatalf("removed %v, %v, %v", x, y, z)
	}
	b.wantTags(t, 0, 2)
}

func TestReplyBypassesTheList(t *testing.T) {
	b := newBench(t, 276)
	if err := b.command(1, 0).PostReply(); err != nil || b.fake.sends[0].Length != 16 || !b.fake.sends[0].Signalled {
		t.Fatalf("sent %v, %v", b.fake.sends, err)
	}
	b.wantTags(t)
}

func TestOneCompletionRetiresTheUnsignalledSendsBeforeIt(t *testing.T) {
	b := newBench(t, 276)
	for tag := range Tag(64) {
		if _, err := b.list.Post(b.conn, b.command(tag, 0)); err != nil {
			t.Fatal(err)
		}
		if want := tag%32 == 31; b.fake.sends[tag].Signalled != want {
			t.Fatalf("send %d: signalled is not %v", tag, want)
		}
	}
	if _, err := b.list.Post(b.conn, b.command(64, 0)); !errors.Is(err, ErrQueueFull) {
		t.Fatalf("got %v", err)
	}
	if b.conn.SendCompleted(); b.conn.Room() != 32 {
		t.Fatalf("room for %d", b.conn.Room())
	}
}
