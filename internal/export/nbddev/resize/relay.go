package resize

import (
	"context"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"srpd/nbd"
)

// A Relay passes a device's requests to a socket that is served like the kernel's own. It hangs that up
// when the resize has ended. The kernel resends on its next socket whatever is unanswered then.
type Relay struct {
	// Socket is the caller's to serve and to close.
	Socket int

	wire   wire
	server *os.File
	done   chan struct{}
}

// startRelay takes the wire over.
func startRelay(pending context.Context, w wire) (*Relay, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		w.close()
		return nil, err
	}
	r := &Relay{Socket: pair[0], wire: w, server: os.NewFile(uintptr(pair[1]), "relay"), done: make(chan struct{})}
	go func() {
		defer close(r.done)
		w.answerAll(pending, r.ask)
		w.close()
		_ = r.server.Close()
	}()
	return r, nil
}

func (r *Relay) ask(req request) ([]byte, error) {
	if _, err := r.server.Write(req); err != nil {
		return nil, err
	}
	reply := make([]byte, replyBytes)
	_, err := io.ReadFull(r.server, reply)
	if err == nil && req.op() == nbd.OpRead && nbd.Errno(be.Uint32(reply[4:])) == nbd.OK {
		reply = append(reply, make([]byte, req.length())...)
		_, err = io.ReadFull(r.server, reply[replyBytes:])
	}
	return reply, err
}

// Stop leaves the rest to the next relay. It does nothing to nil.
func (r *Relay) Stop() {
	if r == nil {
		return
	}
	_ = r.server.SetDeadline(time.Now())
	_ = r.wire.socket.SetDeadline(time.Now())
	<-r.done
}
