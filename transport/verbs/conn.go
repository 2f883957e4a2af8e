package verbs

// #include "glue.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"srpd/reactor"
	"srpd/transport"
)

const (
	// batch is the most work requests or completions in one call.
	batch = C.SRPD_BATCH
	// After so many polls in vain, a connection waits for its wake-up even though the loop is busy.
	idlePolls = 1024
)

// scratch lives in C memory.
type scratch C.struct_srpd_queues

func (s *scratch) address() C.uintptr_t { return C.uintptr_t(uintptr(unsafe.Pointer(s))) }

// A notice is the state of the completion queue's one-shot wake-up.
type notice uint8

const (
	unarmed   notice = iota // Poll in every turn.
	justArmed               // Poll once more, for what came before the arming.
	armed                   // No need to poll until the wake-up.
)

type conn struct {
	dialer  *Dialer
	handler transport.Handler
	cancel  context.CancelFunc
	dialled chan struct{}
	delayed func(error) // DialRequest.CloseDelayed, until it has been called.

	// Calls that the loop has handed to other goroutines.
	registering, querying sync.WaitGroup

	// Owned in turn by the dialling goroutine, the loop, and the destroying goroutine.
	attempt

	// Owned by the loop.
	over         bool // The handler hears no more.
	removePoller func()
	notice       notice
	emptyPolls   int
	done         [batch]transport.Completion
}

// An attempt is all that is made to connect from one port.
type attempt struct {
	channel     *C.struct_rdma_event_channel
	id          *C.struct_rdma_cm_id
	hasAdapter  bool
	files       *adapterFiles
	pd          *C.struct_ibv_pd
	completions *C.struct_ibv_comp_channel
	cq          *C.struct_ibv_cq
	scratch     *scratch
	regions     map[transport.LKey]*C.struct_ibv_mr
	local       transport.Endpoint
	inlineBytes uint32
	established bool
	peerLeft    bool
}

// start takes the connection over from the dialling goroutine.
func (c *conn) start(reply []byte, err error) {
	if c.over {
		return
	}
	if err == nil {
		loop := c.dialer.loop
		c.scratch.qp, c.scratch.cq = c.id.qp, c.cq
		c.regions = map[transport.LKey]*C.struct_ibv_mr{}
		c.removePoller = loop.AddPoller(c)
		err = errors.Join(
			watch(loop, c.completions.fd, c.wake),
			watch(loop, c.channel.fd, c.connectionEvent),
			c.dialer.attach(c))
	}
	if err != nil {
		c.fail(err)
		return
	}
	c.handler.Connected(c.local, reply)
}

func (c *conn) fail(err error) {
	if !c.over {
		c.stop()
		c.handler.Failed(c.local, err)
	}
}

func (c *conn) stop() {
	c.over = true
	if c.removePoller != nil {
		c.removePoller()
		c.removePoller = nil
		c.dialer.loop.Forget(int(c.completions.fd))
		c.dialer.loop.Forget(int(c.channel.fd))
		c.dialer.detach(c)
	}
}

func (c *conn) Close(done func()) {
	c.stop()
	c.cancel()
	go func() {
		<-c.dialled
		c.destroy()
		c.dialer.loop.Post(done)
	}()
}

func (c *conn) connectionEvent(reactor.Events) {
	e, err := c.takeEvent()
	if transient(err) {
		return
	}
	if err == nil {
		c.peerLeft, err = e.kind == C.RDMA_CM_EVENT_DISCONNECTED, e.asError()
	}
	// Responses that arrived before the end still count, and a target's logout says why.
	c.notice = unarmed
	c.Poll()
	c.fail(err)
}

func (c *conn) wake(reactor.Events) {
	c.notice, c.emptyPolls = unarmed, 0
	if rc, errno := C.srpd_take_cq_event(c.completions); rc != 0 && !transient(errno) {
		c.fail(errAdapterGone)
	}
}

// Arm implements reactor.Poller.
func (c *conn) Arm() {
	if c.over || c.notice != unarmed {
		return
	}
	c.notice = justArmed
	if C.srpd_arm(c.cq) != 0 {
		c.fail(errAdapterGone)
	}
}

// Poll implements reactor.Poller.
func (c *conn) Poll() bool {
	if c.over || c.notice == armed {
		return false
	}
	n := int(C.srpd_poll(c.scratch.address()))
	if n < 0 {
		c.fail(errAdapterGone)
		return true
	}
	if c.notice == justArmed && n < batch {
		c.notice = armed
	}
	if n == 0 {
		if c.emptyPolls++; c.emptyPolls >= idlePolls {
			c.Arm()
		}
		return false
	}
	c.emptyPolls = 0
	var err error
	done := c.done[:0]
	for i := range n {
		wc := &c.scratch.wcs[i]
		if wc.status != C.IBV_WC_SUCCESS {
			err = fmt.Errorf("the connection broke: %s", C.GoString(C.ibv_wc_status_str(wc.status)))
			break
		}
		op := transport.OpSend
		if wc.opcode == C.IBV_WC_RECV {
			op = transport.OpRecv
		}
		done = append(done, transport.Completion{ID: transport.WorkID(wc.wr_id), Length: uint32(wc.byte_len), Opcode: op})
	}
	if len(done) > 0 {
		c.handler.Completed(done)
	}
	if err != nil {
		c.fail(err)
	}
	return true
}

func (c *conn) PostSend(work []transport.Work) (int, error) { return c.post(work, transport.OpSend) }
func (c *conn) PostRecv(work []transport.Work) (int, error) { return c.post(work, transport.OpRecv) }

func (c *conn) post(work []transport.Work, op transport.Opcode) (posted int, err error) {
	s := c.scratch
	for posted < len(work) {
		n := min(len(work)-posted, batch)
		for i, w := range work[posted:][:n] {
			s.sges[i] = C.struct_ibv_sge{addr: C.uint64_t(w.Addr), length: C.uint32_t(w.Length), lkey: C.uint32_t(w.LKey)}
			if op == transport.OpRecv {
				s.recvs[i].wr_id = C.uint64_t(w.ID)
				continue
			}
			wr := &s.sends[i]
			wr.wr_id, wr.send_flags = C.uint64_t(w.ID), 0
			if w.Signalled {
				wr.send_flags |= C.IBV_SEND_SIGNALED
			}
			if w.Length <= c.inlineBytes {
				wr.send_flags |= C.IBV_SEND_INLINE
			}
		}
		if op == transport.OpRecv {
			posted += int(C.srpd_post_recv(s.address(), C.int(n)))
		} else {
			posted += int(C.srpd_post_send(s.address(), C.int(n)))
		}
		if s.err != 0 {
			// Providers disagree on the sign.
			return posted, fmt.Errorf("post work: %w", unix.Errno(max(s.err, -s.err)))
		}
	}
	return posted, nil
}
