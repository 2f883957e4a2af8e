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
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"srpd/transport"
)

const (
	addressTimeout = 2 * time.Second
	routeTimeout   = 5 * time.Second // A subnet administrator can be slow.
	// goodbyeTimeout is how long a disconnect waits for the peer. Once the peer has answered, no
	// command of this connection is still on its way to it.
	goodbyeTimeout = 100 * time.Millisecond
	// inlineBytes lets a command with one data descriptor travel inside its work request.
	inlineBytes = 64
	// releaseEvery is how often an adapter that refuses to free something is asked again.
	releaseEvery = 250 * time.Millisecond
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
	if err := c.resolve(ctx, src, dst); err != nil {
		return nil, err
	}
	if err := c.checkPartition(req.Address); err != nil {
		return nil, err
	}
	// Set before the route, it would shorten the target's timeout too. Kernels before 5.1 refuse it,
	// and keep the fabric's.
	C.srpd_set_ack_timeout(c.id, C.uint8_t(ackTimeout(req.AckWait)))
	login := req.PrivateData(c.local)
	if err := c.createQueuePair(req.SendDepth, req.RecvDepth); err != nil {
		return nil, err
	}
	retries := cmp.Or(req.Address.RetryCount, 7)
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
	if err := checkMemlock(); err != nil {
		return nil, nil, err
	}
	return src, dst, c.createID(a.Native())
}

// ackTimeout gives n for a resend after 4.096 µs × 2^n. The fabric's own is often 2 s, longer than the
// caller waits. At most a third of the wait leaves room for an adapter's coarse timer; over a sixth
// keeps the adapter's eight tries from running out first.
func ackTimeout(wait time.Duration) (n uint8) {
	const unit, least, most = 4096 * time.Nanosecond, 12, 19 // 17 ms to 2.1 s.
	wait = cmp.Or(wait, time.Second)
	for n = most; n > least && unit<<n > wait/3; {
		n--
	}
	return n
}

// checkPartition is for ibacm, which librdmacm asks for the path without naming a partition. The
// login would go in whichever one it answered for.
func (c *conn) checkPartition(a transport.Address) error {
	const partition = 0x7fff // Without the membership bit.
	want, got := a.PKey, transport.PKey(C.srpd_path_pkey(c.id))
	if !a.Native() {
		want = transport.PKey(C.srpd_address_pkey(c.id))
	}
	// Ethernet has no partitions.
	if want&partition == 0 || got&partition == 0 || want&partition == got&partition {
		return nil
	}
	return fmt.Errorf("the path to the target was resolved in partition %s, not %s; stop ibacm and its socket, "+
		"so that the kernel resolves it", got, want)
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

func (c *conn) resolve(ctx context.Context, src, dst sockaddr) error {
	step := func(what string, rc C.int, err error, want C.enum_rdma_cm_event_type, timeout time.Duration) error {
		if rc == 0 {
			var e event
			if e, err = c.await(ctx, timeout+time.Second); err == nil && e.kind != want {
				err = e.asError()
			}
		}
		if err != nil {
			return fmt.Errorf("%w: %s: %w", transport.ErrNoRoute, what, err)
		}
		return nil
	}
	end := takeTurn()
	rc, errno := C.rdma_resolve_addr(c.id, src.c(), dst.c(), C.int(addressTimeout.Milliseconds()))
	end()
	if err := step("no RDMA port of this host reaches that address", rc, errno, C.RDMA_CM_EVENT_ADDR_RESOLVED, addressTimeout); err != nil {
		return err
	}
	if err := c.readEndpoint(); err != nil {
		return err
	}
	end = takeTurn()
	rc, errno = C.rdma_resolve_route(c.id, C.int(routeTimeout.Milliseconds()))
	end()
	return step("the fabric gave no path to it", rc, errno, C.RDMA_CM_EVENT_ROUTE_RESOLVED, routeTimeout)
}

func (c *conn) readEndpoint() error {
	device := c.id.verbs.device
	var gid C.union_ibv_gid
	if rc, errno := C.ibv_query_gid(c.id.verbs, c.id.port_num, 0, &gid); rc != 0 {
		return failed("read the local port's GID", errno)
	}
	node := binary.NativeEndian.AppendUint64(nil, uint64(C.ibv_get_device_guid(device)))
	c.local = transport.Endpoint{
		Port:     transport.PortName{Device: C.GoString(C.ibv_get_device_name(device)), Number: int(c.id.port_num)},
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

// destroy frees everything, the queue pair first.
func (c *conn) destroy() {
	if c.channel == nil {
		return // It is made first.
	}
	if c.established && C.rdma_disconnect(c.id) == 0 && !c.peerLeft {
		_, _ = c.await(context.Background(), goodbyeTimeout)
	}
	// The caller reuses the memory as soon as we return. An adapter that is being reset refuses to
	// let go of it, and some drivers then claim to have destroyed a queue pair that they have not.
	for err := c.release(); err != nil; err = c.release() {
		if delayed := c.delayed; delayed != nil {
			c.delayed = nil
			c.dialer.loop.Post(func() { delayed(err) })
		}
		time.Sleep(releaseEvery)
	}
	defer takeTurn()()
	if c.cq != nil {
		C.ibv_destroy_cq(c.cq)
	}
	if c.completions != nil {
		C.ibv_destroy_comp_channel(c.completions)
	}
	if c.pd != nil {
		C.ibv_dealloc_pd(c.pd)
	}
	if c.id != nil {
		c.destroyID()
	}
	C.rdma_destroy_event_channel(c.channel)
	C.free(unsafe.Pointer(c.scratch))
}

// release frees what it can of the queue pair and the regions, and reports one that is left.
func (c *conn) release() (err error) {
	defer takeTurn()()
	freed := func(what string, rc C.int) bool {
		errno := unix.Errno(max(rc, -rc))
		if errno == 0 || errno == unix.EIO { // EIO: the adapter is gone.
			return true
		}
		err = fmt.Errorf("%s on %s: %w", what, c.local.Port, errno)
		return false
	}
	// rdma_destroy_qp would hide a failure.
	if c.id != nil && c.id.qp != nil && freed("destroy the queue pair", C.ibv_destroy_qp(c.id.qp)) {
		c.id.qp = nil
	}
	for key, mr := range c.regions {
		if freed("deregister memory", C.ibv_dereg_mr(mr)) {
			delete(c.regions, key)
		}
	}
	return err
}

// An event is a connection manager event, copied out and acknowledged.
type event struct {
	kind   C.enum_rdma_cm_event_type
	status int
	data   []byte
}

func (c *conn) takeEvent() (event, error) {
	raw, err := c.getEvent()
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
	case C.RDMA_CM_EVENT_ADDR_CHANGE:
		return errors.New("the local address moved to another port")
	}
	if e.status < 0 {
		return unix.Errno(-e.status)
	}
	return fmt.Errorf("unexpected %s, status %d", C.GoString(C.rdma_event_str(e.kind)), e.status)
}
