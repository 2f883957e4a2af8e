package socket

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/zap"

	"srpd/initiator"
	"srpd/internal/engine"
	"srpd/internal/export"
	sim "srpd/internal/testing/simtarget"
	"srpd/nbd"
	"srpd/reactor"
	"srpd/transport"
)

const blockBytes = 4096

// A site is a simulated disk on a socket.
type site struct {
	*testing.T
	export.Export
	driver Driver
	disk   *engine.Disk
	target *sim.Target
	socket string
}

func (s *site) must(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

func newSite(t *testing.T) *site {
	s := &site{T: t}
	dir, err := os.MkdirTemp("", "srpd") // The names of t.TempDir are too long for a socket.
	s.must(err)
	t.Cleanup(func() { s.must(os.RemoveAll(dir)) })
	s.driver = Driver{Dir: filepath.Join(dir, "a b+c"), Log: zap.NewNop()}

	var fabric *sim.Fabric
	e, err := engine.Start(engine.Options{Log: zap.NewNop(), Threads: 1, NewDialer: func(loop *reactor.Loop) transport.Dialer {
		fabric = sim.NewFabric(loop)
		loop.Call(func() {
			s.target = fabric.AddTarget(sim.TargetConfig{})
			s.target.AddLUN(0, sim.LUNConfig{BlockBytes: blockBytes, WriteCache: true})
		})
		return fabric
	}})
	s.must(err)
	t.Cleanup(func() {
		e.Close(func(map[initiator.DiskID]engine.Remains) {})
		s.must(fabric.Finish())
	})
	s.must(e.Do(engine.Connect(1, "target", s.target.Spec(0), initiator.Settings{})))
	s.must((<-e.AwaitLogins([]engine.SessionID{1})).Err)
	s.disk, err = e.Disk(e.Snapshot().Disks[0].ID)
	s.must(err)
	s.attach(export.Settings{SocketGroup: -1})
	return s
}

// attach finds the socket as a client would, by the URI.
func (s *site) attach(settings export.Settings) {
	s.Helper()
	var err error
	s.Export, err = s.driver.Attach(s.disk, export.Request{Settings: settings})
	s.must(err)
	uri, err := url.Parse(s.Path())
	s.must(err)
	s.socket = uri.Query().Get("socket")
}

// dial makes the shortest handshake.
func (s *site) dial(path string) (net.Conn, error) {
	conn, err := net.Dial("unix", path)
	if err != nil {
		return nil, err
	}
	s.Cleanup(func() { conn.Close() })
	s.must(conn.SetDeadline(time.Now().Add(time.Minute)))
	if _, err = io.ReadFull(conn, make([]byte, 18)); err != nil {
		return nil, err
	}
	_, err = conn.Write([]byte("\x00\x00\x00\x03IHAVEOPT\x00\x00\x00\x01\x00\x00\x00\x00"))
	s.must(err)
	_, err = io.ReadFull(conn, make([]byte, 10))
	return conn, err
}

func (s *site) connect() net.Conn {
	s.Helper()
	conn, err := s.dial(s.socket)
	s.must(err)
	return conn
}

// do reads or writes the first block.
func (s *site) do(conn net.Conn, op nbd.Op, block []byte) {
	s.Helper()
	s.send(conn, op, block)
	reply := make([]byte, 16)
	_, err := io.ReadFull(conn, reply)
	s.must(err)
	if errno := binary.BigEndian.Uint32(reply[4:]); errno != 0 {
		s.Fatalf("errno %d", errno)
	}
	if op == nbd.OpRead {
		_, err = io.ReadFull(conn, block)
		s.must(err)
	}
}

func (s *site) send(conn net.Conn, op nbd.Op, block []byte) {
	s.Helper()
	be := binary.BigEndian
	request := be.AppendUint32(be.AppendUint32(nil, 0x25609513), uint32(op))
	request = be.AppendUint32(append(request, make([]byte, 16)...), blockBytes)
	if op == nbd.OpWrite {
		request = append(request, block...)
	}
	_, err := conn.Write(request)
	s.must(err)
}

func (s *site) inUse() bool {
	s.Helper()
	inUse, err := s.InUse(s.Context())
	s.must(err)
	return inUse
}

func (s *site) await(what string, holds func() bool) {
	s.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			s.Fatal("gave up waiting for " + what)
		}
	}
}

func (s *site) wantMode(want os.FileMode) {
	s.Helper()
	info, err := os.Stat(s.socket)
	s.must(err)
	if got := info.Mode().Perm(); got != want {
		s.Errorf("the socket's mode is %v, want %v", got, want)
	}
}

func TestClientsShareTheDisk(t *testing.T) {
	s := newSite(t)
	written, read := bytes.Repeat([]byte("data"), blockBytes/4), make([]byte, blockBytes)
	s.do(s.connect(), nbd.OpWrite, written)
	s.do(s.connect(), nbd.OpRead, read)
	if !bytes.Equal(read, written) {
		t.Errorf("the second client read %.8q", read)
	}
}

// A failed flush has every write that waits for it sent again, in any order.
func TestWriteOfAKilledClientNeverLandsOnANewerOne(t *testing.T) {
	s := newSite(t)
	var flushes atomic.Int32
	s.disk.Loop().Call(func() {
		s.target.Intercept = func(c sim.Command) (f sim.Fault) {
			if c.Op == sim.OpSyncCache && flushes.Add(1) == 1 {
				f.Reply, f.Sense = time.Second, sim.SenseWriteError
			}
			return f
		}
	})
	killed := s.connect()
	s.send(killed, nbd.OpWrite, bytes.Repeat([]byte{1}, blockBytes))
	s.await("the flush", func() bool { return flushes.Load() == 1 })
	s.must(killed.Close())

	next, block := s.connect(), bytes.Repeat([]byte{2}, blockBytes)
	s.do(next, nbd.OpWrite, block)
	s.must(next.Close())
	s.await("all requests to end", func() bool { return !s.inUse() })
	if s.do(s.connect(), nbd.OpRead, block); block[0] != 2 {
		t.Errorf("WRONG BYTES: wrote 2, and read %d", block[0])
	}
}

func TestClaimNeedsNoClientAndKeepsNewOnesAway(t *testing.T) {
	s := newSite(t)
	if s.inUse() {
		t.Error("it is in use before any client")
	}
	client := s.connect()
	_, err := s.Claim(t.Context())
	if _, busy := errors.AsType[*export.BusyError](err); !busy || !s.inUse() {
		t.Errorf("with a client, a claim gives %v", err)
	}
	s.must(client.Close())
	s.await("the client to be missed", func() bool { return !s.inUse() })

	release, err := s.Claim(t.Context())
	s.must(err)
	if _, err := s.dial(s.socket); err == nil {
		t.Error("a client came in past the claim")
	}
	release()
	s.connect()
}

func TestClientsAreLimited(t *testing.T) {
	s := newSite(t)
	first := s.connect()
	for range MaxClients - 1 {
		s.connect()
	}
	if _, err := s.dial(s.socket); err == nil {
		t.Fatal("one client too many came in")
	}
	s.must(first.Close())
	s.await("room for another", func() bool { _, err := s.dial(s.socket); return err == nil })
}

func TestGroupAndAliasFollowTheSettings(t *testing.T) {
	s := newSite(t)
	s.wantMode(0o600)
	link := func(alias string) string { return filepath.Join(s.driver.Dir, aliasDir, alias) }
	s.must(s.Configure(export.Settings{SocketGroup: os.Getgid(), Alias: "old"}))
	s.wantMode(0o660)
	if warning := s.Health().Warning; !strings.Contains(warning, "cannot enter "+filepath.Dir(s.driver.Dir)) {
		t.Errorf("under a private folder the warning is %q", warning)
	}

	s.must(s.Configure(export.Settings{SocketGroup: -1, Alias: "new"}))
	s.wantMode(0o600)
	_, err := s.dial(link("new"))
	s.must(err)
	if _, err := os.Lstat(link("old")); err == nil || s.Health() != (export.Health{}) {
		t.Errorf("the old alias gives %v, and the health is %+v", err, s.Health())
	}

	s.must(os.Remove(s.socket))
	if warning := s.Health().Warning; !strings.Contains(warning, "deleted") {
		t.Errorf("with no socket the warning is %q", warning)
	}
}

func TestEndingLeavesNoClientAndNoFile(t *testing.T) {
	s := newSite(t)
	wantEnded := func(client net.Conn) {
		t.Helper()
		if _, err := client.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
			t.Errorf("the client got %v", err)
		}
		if _, err := os.Lstat(s.socket); err == nil {
			t.Error("the socket is still there")
		}
	}
	client, before := s.connect(), s.socket
	s.do(client, nbd.OpRead, make([]byte, blockBytes))
	s.Drain(t.Context())
	wantEnded(client)

	// The next daemon uses the same name, even if a dead one has left a file there.
	s.must(os.WriteFile(before, nil, 0o666))
	s.attach(export.Settings{SocketGroup: -1, Alias: "db"})
	client, err := s.dial(before)
	s.must(err)
	s.must(s.Remove())
	wantEnded(client)
	if links, _ := os.ReadDir(filepath.Join(s.driver.Dir, aliasDir)); len(links) > 0 {
		t.Errorf("links are left: %v", links)
	}
}

func TestLongFolderIsRefusedWithTheCause(t *testing.T) {
	s := newSite(t)
	s.driver.Dir = filepath.Join(s.driver.Dir, strings.Repeat("x", 100))
	if _, err := s.driver.Attach(s.disk, export.Request{}); err == nil || !strings.Contains(err.Error(), "too long for a socket") {
		t.Errorf("got %v", err)
	}
}
