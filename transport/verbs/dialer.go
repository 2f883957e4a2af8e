// Package verbs implements package transport with librdmacm and libibverbs.
//
// Making and destroying a connection block in the kernel, so each runs on a goroutine of its own.
// In between, the connection belongs to the event loop.
package verbs

/*
#cgo LDFLAGS: -lrdmacm -libverbs
#include "glue.h"
*/
import "C"

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"srpd/reactor"
	"srpd/transport"
	"srpd/transport/ports"
	"srpd/transport/subnet"
)

// A Dialer makes connections that run on one loop.
type Dialer struct {
	loop     *reactor.Loop
	sysfs    ports.Sysfs
	chooser  portChooser
	resolver *subnet.Resolver

	// Owned by the loop.
	adapters map[*C.struct_ibv_context]*adapter
	hung     map[*C.struct_ibv_context]bool
}

// NewDialer returns a dialer that looks local ports up in sysfs.
func NewDialer(loop *reactor.Loop, sysfs ports.Sysfs) *Dialer {
	return &Dialer{
		loop: loop, sysfs: sysfs, resolver: subnet.NewResolver(sysfs),
		adapters: map[*C.struct_ibv_context]*adapter{}, hung: map[*C.struct_ibv_context]bool{},
	}
}

// Dial implements transport.Dialer.
func (d *Dialer) Dial(req transport.DialRequest, h transport.Handler) transport.Conn {
	ctx, cancel := context.WithCancel(context.Background())
	c := &conn{dialer: d, handler: h, cancel: cancel, dialled: make(chan struct{}), delayed: req.CloseDelayed}
	go func() {
		defer close(c.dialled)
		reply, err := c.dial(ctx, req)
		d.loop.Post(func() { c.start(reply, err) })
	}()
	return c
}

// An adapter follows the events of one RDMA device while it has connections. A queue pair's own
// faults need no event, since they flush its posted receives.
type adapter struct {
	loop    *reactor.Loop
	context *C.struct_ibv_context
	conns   []*conn
	stop    func()
}

func (d *Dialer) attach(c *conn) error {
	a := d.adapters[c.id.verbs]
	if a == nil {
		a = &adapter{loop: d.loop, context: c.id.verbs, stop: func() {}}
		if err := watch(d.loop, a.context.async_fd, a.takeEvent); err != nil {
			return err
		}
		if files := c.files; files != nil {
			a.stop = d.loop.Every(sweepEvery, func() { a.checkPresence(files) })
		}
		d.adapters[a.context] = a
	}
	a.conns = append(a.conns, c)
	return nil
}

func (d *Dialer) detach(c *conn) {
	a := d.adapters[c.id.verbs]
	if a == nil {
		return
	}
	if a.conns = slices.DeleteFunc(a.conns, func(o *conn) bool { return o == c }); len(a.conns) == 0 {
		a.stop()
		d.loop.Forget(int(a.context.async_fd))
		delete(d.adapters, a.context)
	}
}

var errAdapterGone = errors.New("the RDMA adapter failed or was removed")

func (a *adapter) takeEvent(reactor.Events) {
	var port C.int
	event, errno := C.srpd_take_async_event(a.context, &port)
	switch {
	case event == C.IBV_EVENT_DEVICE_FATAL || event < 0 && !transient(errno):
		failAll(slices.Clone(a.conns), errAdapterGone)
	case event == C.IBV_EVENT_PORT_ERR:
		a.checkPort(port)
	}
}

// checkPort asks how the port is now, since the event may be older than the connections. The answer can
// be slow.
func (a *adapter) checkPort(port C.int) {
	conns := slices.DeleteFunc(slices.Clone(a.conns), func(c *conn) bool { return c.local.Port.Number != int(port) })
	if len(conns) == 0 {
		return
	}
	down := fmt.Errorf("local port %s went down", conns[0].local.Port)
	conns[0].querying.Go(func() { // Its ID keeps the adapter open.
		if C.srpd_port_is_down(a.context, port) != 0 {
			a.loop.Post(func() { failAll(conns, down) })
		}
	})
}

// checkPresence is for drivers whose removal may wait for us before it sends any event.
func (a *adapter) checkPresence(files *adapterFiles) {
	if _, removed := files.look(); removed {
		failAll(slices.Clone(a.conns), errAdapterGone)
	}
}

func failAll(conns []*conn, err error) {
	for _, c := range conns {
		c.fail(err)
	}
}

func transient(errno error) bool {
	return errors.Is(errno, unix.EAGAIN) || errors.Is(errno, unix.EINTR)
}

func watch(loop *reactor.Loop, fd C.int, handler func(reactor.Events)) error {
	if err := unix.SetNonblock(int(fd), true); err != nil {
		return fmt.Errorf("watch RDMA events: %w", err)
	}
	return loop.Watch(int(fd), reactor.Readable, handler)
}
