package resize

import (
	"bytes"
	"context"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"srpd/nbd"
)

// An end is the test's side of a socket, where it plays the kernel or a daemon.
type end struct {
	t *testing.T
	net.Conn
}

func pair(t *testing.T) (end, net.Conn) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	must(t, err)
	var conns [2]net.Conn
	for i, fd := range fds {
		file := os.NewFile(uintptr(fd), "")
		conns[i], err = net.FileConn(file)
		must(t, err)
		must(t, file.Close())
		t.Cleanup(func() { _ = conns[i].Close() })
	}
	must(t, conns[0].SetDeadline(time.Now().Add(time.Minute)))
	return end{t, conns[0]}, conns[1]
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (e end) send(messages ...[]byte) {
	e.t.Helper()
	_, err := e.Write(bytes.Join(messages, nil))
	must(e.t, err)
}

func (e end) expect(messages ...[]byte) {
	e.t.Helper()
	want := bytes.Join(messages, nil)
	got := make([]byte, len(want))
	if _, err := io.ReadFull(e, got); err != nil || !bytes.Equal(got, want) {
		e.t.Fatalf("got %q, %v; want %q", got, err, want)
	}
}

func ask(op nbd.Op, cookie, length byte, payload string) []byte {
	return append([]byte{0x25, 0x60, 0x95, 0x13, 7: byte(op), 15: cookie, 27: length}, payload...)
}

func answer(cookie byte, errno nbd.Errno, payload string) []byte {
	return append([]byte{0x67, 0x44, 0x66, 0x98, 7: byte(errno), 15: cookie}, payload...)
}

type bed struct {
	kernel, daemon end
	later          chan io.ReadWriteCloser
	resized, done  chan struct{}
	abandon        func()
}

func newBed(t *testing.T) *bed {
	b := &bed{later: make(chan io.ReadWriteCloser), resized: make(chan struct{}), done: make(chan struct{})}
	var kernel, daemon net.Conn
	b.kernel, kernel = pair(t)
	b.daemon, daemon = pair(t)
	var ctx context.Context
	ctx, b.abandon = context.WithCancel(context.Background())
	go func() {
		defer close(b.done)
		newRelay(kernel, b.resized).run(ctx, daemon, b.later)
		_ = kernel.Close()
	}()
	return b
}

func (b *bed) wantEnd(t *testing.T) {
	t.Helper()
	if rest, err := io.ReadAll(b.kernel); len(rest) > 0 || err != nil {
		t.Fatalf("the kernel also got %q, %v", rest, err)
	}
	<-b.done
}

func TestNextDaemonGetsWhatTheLastLeftUnanswered(t *testing.T) {
	read, write, flush := ask(nbd.OpRead, 1, 4, ""), ask(nbd.OpWrite, 2, 5, "write"), ask(nbd.OpFlush, 3, 0, "")
	failed, trim := ask(nbd.OpRead, 4, 9, ""), ask(nbd.OpTrim, 5, 200, "")
	dying := answer(1, nbd.OK, "lies")
	for cut := range len(dying) { // The daemon dies after so much of a reply.
		b := newBed(t)
		b.kernel.send(read, write, flush, failed)
		b.daemon.expect(read, write, flush, failed)
		b.daemon.send(answer(4, nbd.EIO, ""), answer(3, nbd.OK, ""), dying[:cut])
		must(t, b.daemon.Close())
		b.kernel.expect(answer(4, nbd.EIO, ""), answer(3, nbd.OK, ""))
		b.kernel.send(trim)

		next, theirs := pair(t)
		b.later <- theirs
		next.expect(read, write, trim)
		next.send(answer(2, nbd.OK, ""), answer(1, nbd.OK, "true"))
		b.kernel.expect(answer(2, nbd.OK, ""), answer(1, nbd.OK, "true"))

		// What the daemon has in hand at the end is still answered.
		close(b.resized)
		next.expect(ask(opDisconnect, 0, 0, ""))
		next.send(answer(5, nbd.OK, ""))
		must(t, next.Close())
		b.kernel.expect(answer(5, nbd.OK, ""))
		b.wantEnd(t)
	}
}

func TestReplyToNoRequestCostsTheDaemonItsSocket(t *testing.T) {
	b := newBed(t)
	b.daemon.send(answer(7, nbd.OK, ""))
	if rest, err := io.ReadAll(b.daemon); len(rest) > 0 || err != nil {
		t.Fatalf("got %q, %v", rest, err)
	}
	close(b.resized)
	b.wantEnd(t)
}

func TestAbandonedRelayFailsEveryRequest(t *testing.T) {
	b := newBed(t)
	b.kernel.send(ask(nbd.OpRead, 1, 4, ""))
	b.daemon.expect(ask(nbd.OpRead, 1, 4, ""))
	b.abandon()
	b.kernel.expect(answer(1, nbd.EIO, ""))
	b.kernel.send(ask(nbd.OpWrite, 2, 5, "write"))
	b.kernel.expect(answer(2, nbd.EIO, ""))
	close(b.resized)
	b.wantEnd(t)
}
