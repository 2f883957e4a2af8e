package verbs

// #include "glue.h"
import "C"

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"srpd/transport"
)

const (
	// inlineBytes lets a command with one data descriptor travel inside its work request.
	inlineBytes = 64
)

// dial connects from whichever port will do.
func (c *conn) dial(ctx context.Context, req transport.DialRequest) (reply []byte, err error) {
	c.local, err = c.dialer.chooser.dial(ctx, req.Address, c.dialer.sysfs, func(a transport.Address) (_ transport.Endpoint, err error) {
		c.destroy() // The attempt from the port before.
		c.attempt, req.Address = attempt{}, a
		reply, err = c.connect(ctx, req)
		return c.local, err
	})
	return reply, err
}

// connect returns the peer's private data. Whatever it made, destroy frees.
func (c *conn) connect(ctx context.Context, req transport.DialRequest) ([]byte, error) {
	src, dst, err := c.begin(req.Address)
	if err != nil {
		return nil, err
	}
	if err := c.resolveAddress(ctx, src, dst); err != nil {
		return nil, err
	}
	resends := resendsFor(req.AckWait)
	if err := c.resolveRoute(ctx, req.Address, resends); err != nil {
		return nil, err
	}
	c.setAckTimeout(resends.timeout)
	login := req.PrivateData(c.local)
	if err := c.createQueuePair(req.SendDepth, req.RecvDepth); err != nil {
		return nil, err
	}
	retries := cmp.Or(req.Address.RetryCount, resends.count)
	if rc, errno := C.srpd_connect(c.id, unsafe.Pointer(&login[0]), C.int(len(login)), C.int(retries)); rc != 0 {
		return nil, failed("connect", errno)
	}
	// The connection manager would try for over a minute.
	e, err := c.await(ctx, req.Timeout)
	switch {
	case err != nil:
		return nil, err
	case e.kind != C.RDMA_CM_EVENT_ESTABLISHED:
		return nil, e.asError()
	}
	c.established = true
	return e.data, nil
}

func (c *conn) begin(a transport.Address) (src, dst sockaddr, err error) {
	defer takeTurn()()
	if src, dst, err = sockaddrs(a, c.dialer.sysfs); err != nil {
		return nil, nil, err
	}
	if err := checkSource(a.Src.Addr()); err != nil {
		return nil, nil, err
	}
	if err := checkMemlock(); err != nil {
		return nil, nil, err
	}
	return src, dst, c.createID(a.Native())
}

func (c *conn) createID(native bool) error {
	var errno error
	if c.channel, errno = C.rdma_create_event_channel(); c.channel == nil {
		if errors.Is(errno, os.ErrPermission) {
			return fmt.Errorf("open /dev/infiniband/rdma_cm: %w; run as root", errno)
		}
		return fmt.Errorf("%w is usable from user space (%w): run 'modprobe rdma_ucm', and install the "+
			"adapter's libibverbs provider (ibverbs-providers)", transport.ErrNoDevice, errno)
	}
	if err := unix.SetNonblock(int(c.channel.fd), true); err != nil {
		return failed("create an event channel", err)
	}
	space := C.enum_rdma_port_space(C.RDMA_PS_TCP)
	if native {
		space = C.RDMA_PS_IB
	}
	var id *C.struct_rdma_cm_id
	if rc, errno := C.rdma_create_id(c.channel, &id, nil, space); rc != 0 {
		return failed("create a connection", errno)
	}
	c.id = id
	return nil
}

func (b sockaddr) c() *C.struct_sockaddr {
	return (*C.struct_sockaddr)(unsafe.Pointer(unsafe.SliceData(b)))
}

func (c *conn) readEndpoint() error {
	device := c.id.verbs.device
	var gid C.union_ibv_gid
	if rc, errno := C.ibv_query_gid(c.id.verbs, c.id.port_num, 0, &gid); rc != 0 {
		return failed("read the local port's GID", errno)
	}
	node := binary.NativeEndian.AppendUint64(nil, uint64(C.ibv_get_device_guid(device)))
	// libibverbs keeps the name that the adapter had when it was opened.
	name, _ := os.ReadFile(C.GoString(&device.dev_path[0]) + "/ibdev")
	c.local = transport.Endpoint{
		Port:     transport.PortName{Device: cmp.Or(strings.TrimSpace(string(name)), C.GoString(C.ibv_get_device_name(device))), Number: int(c.id.port_num)},
		GID:      transport.GID(gid),
		NodeGUID: transport.GUID(binary.BigEndian.Uint64(node)),
		IP:       sockaddr(C.GoBytes(unsafe.Pointer(C.srpd_local_addr(c.id)), unix.SizeofSockaddrInet6)).ip(),
	}
	return nil
}

func (c *conn) createQueuePair(sendDepth, recvDepth int) error {
	defer takeTurn()()
	var errno error
	// A protection domain of its own keeps this connection's keys useless on any other.
	if c.pd, errno = C.ibv_alloc_pd(c.id.verbs); c.pd == nil {
		return failed("create a protection domain", errno)
	}
	if c.completions, errno = C.ibv_create_comp_channel(c.id.verbs); c.completions == nil {
		return failed("create a completion channel", errno)
	}
	if c.cq, errno = C.ibv_create_cq(c.id.verbs, C.int(sendDepth+recvDepth), nil, c.completions, 0); c.cq == nil {
		return failed("create a completion queue", errno)
	}
	for _, inline := range []C.uint32_t{inlineBytes, 0} {
		attr := C.struct_ibv_qp_init_attr{send_cq: c.cq, recv_cq: c.cq, qp_type: C.IBV_QPT_RC}
		attr.cap = C.struct_ibv_qp_cap{
			max_send_wr: C.uint32_t(sendDepth), max_recv_wr: C.uint32_t(recvDepth),
			max_send_sge: 1, max_recv_sge: 1, max_inline_data: inline,
		}
		var rc C.int
		if rc, errno = C.rdma_create_qp(c.id, c.pd, &attr); rc == 0 {
			c.inlineBytes = uint32(inline)
			c.scratch = (*scratch)(C.calloc(1, C.size_t(unsafe.Sizeof(scratch{}))))
			if c.scratch == nil {
				return failed("create a queue pair", unix.ENOMEM)
			}
			return nil
		}
	}
	return failed("create a queue pair", errno)
}

// An event is a connection manager event, copied out and acknowledged.
type event struct {
	kind   C.enum_rdma_cm_event_type
	status int
	data   []byte
}

func (c *conn) takeEvent() (event, error) {
	raw, err := c.getEvent()
	// A bond has failed over. The connection may well survive that, and if not its probes will tell.
	for err == nil && raw.event == C.RDMA_CM_EVENT_ADDR_CHANGE {
		C.rdma_ack_cm_event(raw)
		raw, err = c.getEvent()
	}
	if err != nil {
		return event{}, err
	}
	defer C.rdma_ack_cm_event(raw)
	e := event{kind: raw.event, status: int(raw.status)}
	if p := C.srpd_event_param(raw); p.private_data != nil {
		e.data = C.GoBytes(p.private_data, C.int(p.private_data_len))
	}
	return e, nil
}

// await waits for the next event in Go's poller, so that a waiting attempt holds no thread.
func (c *conn) await(ctx context.Context, timeout time.Duration) (e event, err error) {
	fd, err := unix.FcntlInt(uintptr(c.channel.fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return e, failed("wait for a connection event", err)
	}
	file := os.NewFile(uintptr(fd), "rdma_cm")
	defer func() { _ = file.Close() }()
	raw, err := file.SyscallConn()
	if err = errors.Join(err, file.SetReadDeadline(time.Now().Add(timeout))); err != nil {
		return e, failed("wait for a connection event", err)
	}
	defer context.AfterFunc(ctx, func() { _ = file.SetReadDeadline(time.Now()) })()
	if raw.Read(func(uintptr) bool { e, err = c.takeEvent(); return !transient(err) }) != nil {
		return e, transport.ErrTimeout
	}
	return e, err
}

func (e event) asError() error {
	switch e.kind {
	case C.RDMA_CM_EVENT_REJECTED:
		reason := transport.RejectReason(e.status)
		if e.status < 0 { // iWARP gives an errno.
			if reason = transport.RejectNoListener; len(e.data) > 0 {
				reason = transport.RejectByConsumer
			}
		}
		return &transport.RejectError{Reason: reason, PrivateData: e.data}
	case C.RDMA_CM_EVENT_UNREACHABLE:
		return transport.ErrTimeout
	case C.RDMA_CM_EVENT_DISCONNECTED:
		return transport.ErrDisconnected
	case C.RDMA_CM_EVENT_DEVICE_REMOVAL:
		return errAdapterGone
	}
	if e.status < 0 {
		return unix.Errno(-e.status)
	}
	return fmt.Errorf("unexpected %s, status %d", C.GoString(C.rdma_event_str(e.kind)), e.status)
}
