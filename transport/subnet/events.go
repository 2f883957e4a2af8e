package subnet

/*
#cgo LDFLAGS: -libverbs
#include <infiniband/verbs.h>

// next_event returns the port whose place in the subnet changed, 0 if the whole adapter failed,
// -2 for any other event, or -1 with errno.
static int next_event(struct ibv_context *context)
{
	struct ibv_async_event event;
	int port = -2;

	if (ibv_get_async_event(context, &event))
		return -1;
	switch (event.event_type) {
	case IBV_EVENT_PORT_ACTIVE:
	case IBV_EVENT_PORT_ERR:
	case IBV_EVENT_LID_CHANGE:
	case IBV_EVENT_PKEY_CHANGE:
	case IBV_EVENT_SM_CHANGE:
	case IBV_EVENT_CLIENT_REREGISTER:
		port = event.element.port_num;
		break;
	case IBV_EVENT_DEVICE_FATAL:
		port = 0;
		break;
	default:
		break;
	}
	ibv_ack_async_event(&event);
	return port;
}
*/
import "C"

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"
	"unsafe"

	"srpd/transport"
)

// WatchPort calls changed whenever the port's state, LID, partitions or subnet manager change, or
// a restarted manager asks its clients to register again, which sysfs does not show. It returns
// when ctx ends or the adapter fails or is being removed.
func WatchPort(ctx context.Context, port transport.PortName, changed func()) error {
	device, err := openDevice(port.Device)
	if err != nil {
		return err
	}
	defer C.ibv_close_device(device)
	poll, err := pollable(int(device.async_fd))
	if err != nil {
		return err
	}
	defer func() { _ = poll.Close() }()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go cancelAtRemoval(ctx, cancel, int(device.cmd_fd))
	defer context.AfterFunc(ctx, func() { _ = poll.Close() })()
	raw, err := poll.SyscallConn()
	if err != nil {
		return err
	}
	waitErr := raw.Read(func(uintptr) bool {
		for {
			switch n, errno := C.next_event(device); {
			case int(n) == port.Number:
				changed()
			case n == 0:
				changed()
				err = errors.New("the adapter failed")
				return true
			case n == -1 && errors.Is(errno, syscall.EAGAIN):
				return false
			case n == -1 && !errors.Is(errno, syscall.EINTR):
				err = cmp.Or(errno, error(syscall.EIO))
				return true
			}
		}
	})
	return fmt.Errorf("read the events of %s: %w", port.Device, cmp.Or(context.Cause(ctx), waitErr, err))
}

// cancelAtRemoval is for drivers that cannot revoke an open adapter. Their removal sends no event: it
// deletes the device node, and waits for every program to close it.
func cancelAtRemoval(ctx context.Context, cancel context.CancelCauseFunc, fd int) {
	for tick := time.Tick(time.Second); ; {
		select {
		case <-ctx.Done():
			return
		case <-tick:
		}
		var node syscall.Stat_t
		if syscall.Fstat(fd, &node) == nil && node.Nlink == 0 {
			cancel(transport.ErrNoDevice)
		}
	}
}

func openDevice(name string) (*C.struct_ibv_context, error) {
	var count C.int
	list, errno := C.ibv_get_device_list(&count)
	if list == nil {
		return nil, fmt.Errorf("list RDMA devices: %w", errno)
	}
	defer C.ibv_free_device_list(list)
	for _, d := range unsafe.Slice(list, count) {
		if C.GoString(C.ibv_get_device_name(d)) != name {
			continue
		}
		device, errno := C.ibv_open_device(d)
		if device == nil {
			return nil, fmt.Errorf("open %s: %w", name, errno)
		}
		return device, nil
	}
	return nil, fmt.Errorf("open %s: %w", name, transport.ErrNoDevice)
}
