package resize

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"srpd/nbd"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// newKernel gives the kernel's end of a device's socket, and a wire on the other.
func newKernel(t *testing.T) (*os.File, wire) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	must(t, err)
	outbox, err := unix.MemfdCreate("outbox", unix.MFD_CLOEXEC)
	must(t, err)
	kernel, w := os.NewFile(uintptr(pair[0]), "kernel"), wire{os.NewFile(uintptr(pair[1]), "socket"), os.NewFile(uintptr(outbox), "outbox")}
	t.Cleanup(func() { kernel.Close(); w.close() })
	must(t, kernel.SetDeadline(time.Now().Add(time.Minute)))
	return kernel, w
}

func newRequest(op nbd.Op, cookie uint64, offset, length int) request {
	r := be.AppendUint32(be.AppendUint32(nil, 0x25609513), uint32(op))
	r = be.AppendUint32(be.AppendUint64(be.AppendUint64(r, cookie), uint64(offset)), uint32(length))
	if op == nbd.OpWrite {
		r = append(r, bytes.Repeat([]byte{byte(offset)}, length)...)
	}
	return r
}

// replyTo makes a read's data depend on its offset, and fails a write whose data does not.
func replyTo(r request) ([]byte, error) {
	data := bytes.Repeat([]byte{byte(be.Uint64(r[16:]))}, r.length())
	if r.op() == nbd.OpWrite && !bytes.Equal(r[requestBytes:], data) {
		return refuse(r)
	}
	reply := be.AppendUint64(be.AppendUint64(nil, replyMagic<<32), r.cookie())
	if r.op() == nbd.OpRead {
		reply = append(reply, data...)
	}
	return reply, nil
}

func expect(kernel io.Reader, want []byte) error {
	got := make([]byte, len(want))
	if _, err := io.ReadFull(kernel, got); err != nil || bytes.Equal(got, want) {
		return err
	}
	return fmt.Errorf("the kernel got %x..., want %x...", got[:replyBytes], want[:replyBytes])
}

const childVariable = "RESIZE_TEST_CHILD"

func TestMain(m *testing.M) {
	if os.Getenv(childVariable) != "" {
		wire{os.NewFile(3, "socket"), os.NewFile(4, "outbox")}.answerAll(context.Background(), replyTo)
		os.Exit(1)
	}
	os.Exit(m.Run())
}

// The replies are larger than the socket, so many kills fall in the middle of one. Every request has the
// same cookie, as two in a row can under an I/O scheduler.
func TestEachRequestIsAnsweredOnceWheneverItsServerIsKilled(t *testing.T) {
	kernel, w := newKernel(t)
	random := rand.New(rand.NewPCG(1, 2))
	stop, ended, progress := make(chan struct{}), make(chan error, 1), make(chan struct{})
	go func() {
		for n := 0; ; n++ {
			batch := []request{newRequest(nbd.OpWrite, 7, n, 4096), newRequest(nbd.OpRead, 7, n+1, 512<<(n%11)), newRequest(nbd.OpFlush, 7, 0, 0)}
			_, err := kernel.Write(slices.Concat(batch...))
			for _, r := range batch {
				want, _ := replyTo(r)
				if err == nil {
					err = expect(kernel, want)
				}
			}
			select {
			case <-stop:
			case progress <- struct{}{}:
				if err == nil {
					continue
				}
			default:
				if err == nil {
					continue
				}
			}
			ended <- err
			return
		}
	}()
	for range 100 {
		child := exec.Command(os.Args[0])
		child.Env, child.ExtraFiles = append(os.Environ(), childVariable+"=1"), []*os.File{w.socket, w.outbox}
		must(t, child.Start())
		var err error
		select {
		case <-progress:
			time.Sleep(time.Duration(random.IntN(2000)) * time.Microsecond)
		case err = <-ended:
		}
		_ = child.Process.Kill()
		_ = child.Wait()
		must(t, err)
	}
	close(stop)
	go w.answerAll(t.Context(), replyTo)
	must(t, <-ended)
}

func TestRelayPassesRequestsOnAndLeavesTheRestToTheNext(t *testing.T) {
	kernel, w := newKernel(t)
	lent, err := w.lend()
	must(t, err)
	pending, finish := context.WithCancel(t.Context())
	start := func() (*Relay, *os.File) {
		own, err := lent.borrow()
		must(t, err)
		r, err := startRelay(pending, own)
		must(t, err)
		server := os.NewFile(uintptr(r.Socket), "server")
		t.Cleanup(func() { server.Close() })
		return r, server
	}
	read, write := newRequest(nbd.OpRead, 1, 3, 512), newRequest(nbd.OpWrite, 2, 4, 512)
	_, err = kernel.Write(slices.Concat(read, write))
	must(t, err)

	// The first server sends only half of its reply.
	first, server := start()
	must(t, expect(server, read))
	reply, _ := replyTo(read)
	_, err = server.Write(reply[:100])
	must(t, err)
	first.Stop()

	_, server = start()
	for _, r := range []request{read, write} {
		must(t, expect(server, r))
		reply, _ := replyTo(r)
		_, err = server.Write(reply)
		must(t, errors.Join(err, expect(kernel, reply)))
	}
	finish()
	if _, err := server.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
		t.Errorf("after the resize the server got %v", err)
	}

	w.close()
	if !lent.Socket.ended() {
		t.Error("a closed socket is still lent")
	}
}
