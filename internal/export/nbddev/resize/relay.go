package resize

// A relay treats daemons as the kernel would: what one leaves unanswered is sent again, whole, to the
// next. It passes on only whole messages, so a death never leaves half of one in the kernel's socket.

import (
	"context"
	"encoding/binary"
	"io"
	"slices"
	"sync"

	"srpd/nbd"
)

const (
	requestMagic, requestBytes = 0x25609513, 28
	replyMagic, replyBytes     = 0x67446698, 16

	opDisconnect nbd.Op = 2
)

var be = binary.BigEndian

// A request is as on the wire, with any payload.
type request []byte

func (r request) op() nbd.Op     { return nbd.Op(be.Uint16(r[6:])) }
func (r request) cookie() uint64 { return be.Uint64(r[8:]) }
func (r request) length() int    { return int(be.Uint32(r[24:])) }

type relay struct {
	kernel   io.ReadWriter
	requests chan request // From the kernel, which never has more than its queue unanswered.
	resized  <-chan struct{}

	mu         sync.Mutex
	unanswered []request // In the order that they came.
}

func newRelay(kernel io.ReadWriter, resized <-chan struct{}) *relay {
	return &relay{kernel: kernel, requests: make(chan request), resized: resized}
}

// run returns after the resize. The kernel resends on its next socket whatever is unanswered then.
func (r *relay) run(abandoned context.Context, daemon io.ReadWriteCloser, later <-chan io.ReadWriteCloser) {
	go r.readKernel()
	for {
		r.serve(abandoned, daemon)
		select {
		case daemon = <-later:
		case <-r.resized:
			return
		case <-abandoned.Done():
			r.failAll()
			return
		}
	}
}

func (r *relay) readKernel() {
	for {
		req := make(request, requestBytes)
		if _, err := io.ReadFull(r.kernel, req); err != nil || be.Uint32(req) != requestMagic || req.op() == opDisconnect {
			return
		}
		if req.op() == nbd.OpWrite {
			req = append(req, make([]byte, req.length())...)
			if _, err := io.ReadFull(r.kernel, req[requestBytes:]); err != nil {
				return
			}
		}
		select {
		case r.requests <- req:
		case <-r.resized:
			return
		}
	}
}

// serve returns when the daemon has hung up, and all its replies have been passed on.
func (r *relay) serve(abandoned context.Context, daemon io.ReadWriteCloser) {
	hangUp := func() { _ = daemon.Close() }
	defer context.AfterFunc(abandoned, hangUp)()
	backlog := slices.Clone(r.unanswered)
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		defer hangUp()
		for r.passReply(daemon) {
		}
	}()
	// A write fails only if the socket has ended, which passReply finds too.
	for _, req := range backlog {
		_, _ = daemon.Write(req)
	}
	for {
		select {
		case req := <-r.requests:
			r.mu.Lock()
			r.unanswered = append(r.unanswered, req)
			r.mu.Unlock()
			_, _ = daemon.Write(req)
		case <-r.resized:
			goodbye := make(request, requestBytes)
			be.PutUint32(goodbye, requestMagic)
			be.PutUint16(goodbye[6:], uint16(opDisconnect))
			_, _ = daemon.Write(goodbye) // It answers what it has, and hangs up.
			<-ended
			return
		case <-ended:
			return
		}
	}
}

func (r *relay) passReply(daemon io.Reader) (ok bool) {
	reply := make([]byte, replyBytes)
	if _, err := io.ReadFull(daemon, reply); err != nil || be.Uint32(reply) != replyMagic {
		return false
	}
	answered := func(req request) bool { return req.cookie() == be.Uint64(reply[8:]) }
	var req request
	r.mu.Lock()
	if i := slices.IndexFunc(r.unanswered, answered); i >= 0 {
		req = r.unanswered[i]
	}
	r.mu.Unlock()
	if req == nil {
		return false
	}
	if req.op() == nbd.OpRead && nbd.Errno(be.Uint32(reply[4:])) == nbd.OK {
		reply = append(reply, make([]byte, req.length())...)
		if _, err := io.ReadFull(daemon, reply[replyBytes:]); err != nil {
			return false
		}
	}
	r.mu.Lock()
	r.unanswered = slices.DeleteFunc(r.unanswered, answered)
	r.mu.Unlock()
	_, _ = r.kernel.Write(reply) // If the kernel has dropped the socket, it asks again on the next.
	return true
}

func (r *relay) failAll() {
	fail := func(req request) {
		reply := be.AppendUint32(be.AppendUint32(nil, replyMagic), uint32(nbd.EIO))
		_, _ = r.kernel.Write(be.AppendUint64(reply, req.cookie()))
	}
	for _, req := range r.unanswered {
		fail(req)
	}
	for {
		select {
		case req := <-r.requests:
			fail(req)
		case <-r.resized:
			return
		}
	}
}
