package verbs

// librdmacm is never left to find a path. It would ask ibacm, which answers for a partition of its own
// choosing, keeps old LIDs, and is waited for without limit under a lock for the whole process.

// #include "glue.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"time"
	"unsafe"

	"srpd/transport"
	"srpd/transport/subnet"
)

const (
	addressTimeout = 2 * time.Second
	routeTimeout   = 5 * time.Second // A subnet administrator can be slow.
)

func (c *conn) resolveAddress(ctx context.Context, src, dst sockaddr) error {
	err := c.resolveStep(ctx, C.RDMA_CM_EVENT_ADDR_RESOLVED, addressTimeout, func() (C.int, error) {
		rc, errno := C.rdma_resolve_addr(c.id, src.c(), dst.c(), C.int(addressTimeout.Milliseconds()))
		return rc, errno
	})
	if err != nil {
		return fmt.Errorf("%w: no RDMA port of this host reaches that address: %w", transport.ErrNoRoute, err)
	}
	return c.readEndpoint()
}

func (c *conn) resolveRoute(ctx context.Context, a transport.Address, r resends) error {
	var unasked error
	if local, _ := c.dialer.sysfs.Find(c.local.Port); local.InfiniBand {
		route := c.route(a)
		record, err := c.dialer.resolver.Resolve(ctx, local, route)
		switch {
		case err == nil:
			return c.setPath(ctx, record.WithPacketLifetime(r.packetLifetime()))
		case errors.Is(err, subnet.ErrNoRecord):
			return fmt.Errorf("%w: the subnet manager knows no path to it with P_Key %v", transport.ErrNoRoute, route.PKey)
		}
		// The kernel needs no ib_umad, and can reach the administrator from a virtual function.
		unasked = err
	}
	c.setAckTimeout(r.packetLifetime() + 1) // On RoCE the kernel makes the path's lifetime one less than this.
	err := c.resolveStep(ctx, C.RDMA_CM_EVENT_ROUTE_RESOLVED, routeTimeout, func() (C.int, error) {
		rc, errno := C.srpd_resolve_route_in_kernel(c.id, C.int(routeTimeout.Milliseconds()))
		return rc, errno
	})
	switch {
	case err == nil:
		return nil
	case errors.Is(unasked, subnet.ErrNoManager):
		err = unasked
	}
	return fmt.Errorf("%w: the fabric gave no path to it: %w", transport.ErrNoRoute, err)
}

// route is the question that the kernel would ask.
func (c *conn) route(a transport.Address) subnet.Route {
	if a.Native() {
		return subnet.Route{From: c.local.GID, To: a.DGID, PKey: a.PKey, Service: a.ServiceID}
	}
	overIPoIB := C.srpd_ib_addr(c.id)
	return subnet.Route{
		From: transport.GID(overIPoIB.sgid), To: transport.GID(overIPoIB.dgid), PKey: transport.PKey(C.srpd_address_pkey(c.id)),
		Service: transport.ServiceID(C.RDMA_PS_TCP)<<16 | transport.ServiceID(a.Dest.Port()),
	}
}

func (c *conn) setPath(ctx context.Context, record subnet.PathRecord) error {
	err := c.resolveStep(ctx, C.RDMA_CM_EVENT_ROUTE_RESOLVED, routeTimeout, func() (C.int, error) {
		rc, errno := C.srpd_set_path(c.id, unsafe.Pointer(&record[0]))
		return rc, errno
	})
	if err != nil {
		return fmt.Errorf("%w: the kernel refused the path: %w", transport.ErrNoRoute, err)
	}
	return nil
}

// resolveStep makes a call, and waits for the event that ends it.
func (c *conn) resolveStep(ctx context.Context, want C.enum_rdma_cm_event_type, timeout time.Duration, call func() (C.int, error)) error {
	end := takeTurn()
	rc, errno := call()
	end()
	if rc != 0 {
		return errno
	}
	e, err := c.await(ctx, timeout+time.Second)
	if err == nil && e.kind != want {
		return e.asError()
	}
	return err
}

// setAckTimeout is refused by kernels before 5.1, which keep the fabric's.
func (c *conn) setAckTimeout(n uint8) { C.srpd_set_ack_timeout(c.id, C.uint8_t(n)) }
