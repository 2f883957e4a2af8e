package verbs

// A teardown has two parts. Once the queue pair and the regions are gone the memory is safe, and the
// caller may fail over. The rest goes on behind, since rdma_destroy_id can wait minutes for the
// connection manager's last messages.

// #include "glue.h"
import "C"

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// goodbyeTimeout is how long a disconnect waits for the peer. Once the peer has answered, no
	// command of this connection is still on its way to it.
	goodbyeTimeout = 100 * time.Millisecond
	// releaseEvery is how often an adapter that refuses to free something is asked again.
	releaseEvery = 250 * time.Millisecond
	// withdrawTimeout is how long a failed attempt waits for its ID to go. Until then its login is
	// still being resent, and could evict the next.
	withdrawTimeout = time.Second
	// maxLingering bounds the threads that failed attempts leave waiting in rdma_destroy_id.
	maxLingering = 256
)

var lingering atomic.Int32

// destroy returns when the peer can no longer reach the attempt's memory.
func (c *conn) destroy() {
	if c.channel == nil {
		return // It is made first.
	}
	c.registering.Wait()
	if c.established && C.rdma_disconnect(c.id) == 0 && !c.peerLeft {
		_, _ = c.await(context.Background(), goodbyeTimeout)
	}
	// An adapter that is being reset refuses to let go of memory, and some drivers then claim to have
	// destroyed a queue pair that they have not.
	for err := c.release(); err != nil; err = c.release() {
		if delayed := c.delayed; delayed != nil {
			c.delayed = nil
			c.dialer.loop.Post(func() { delayed(err) })
		}
		time.Sleep(releaseEvery)
	}

	rest, freed := c.attempt, make(chan struct{})
	crowded := lingering.Add(1) > maxLingering
	go func() {
		defer close(freed)
		defer lingering.Add(-1)
		c.querying.Wait()
		rest.free()
	}()
	switch {
	case c.established:
	case crowded:
		<-freed
	default:
		select {
		case <-freed:
		case <-time.After(withdrawTimeout):
		}
	}
}

// release frees what it can of the queue pair and the regions, and reports one that is left.
func (a *attempt) release() (err error) {
	defer takeTurn()()
	freed := func(what string, rc C.int) bool {
		errno := unix.Errno(max(rc, -rc))
		if errno == 0 || errno == unix.EIO { // EIO: the adapter is gone.
			return true
		}
		err = fmt.Errorf("%s on %s: %w", what, a.local.Port, errno)
		return false
	}
	// rdma_destroy_qp would hide a failure.
	if a.id != nil && a.id.qp != nil && freed("destroy the queue pair", C.ibv_destroy_qp(a.id.qp)) {
		a.id.qp = nil
	}
	for key, mr := range a.regions {
		if freed("deregister memory", C.ibv_dereg_mr(mr)) {
			delete(a.regions, key)
		}
	}
	return err
}

// free frees all that release leaves.
func (a *attempt) free() {
	defer takeTurn()()
	if a.cq != nil {
		C.ibv_destroy_cq(a.cq)
	}
	if a.completions != nil {
		C.ibv_destroy_comp_channel(a.completions)
	}
	if a.pd != nil {
		C.ibv_dealloc_pd(a.pd)
	}
	C.free(unsafe.Pointer(a.scratch))
	if a.id != nil {
		C.rdma_destroy_id(a.id)
	}
	if a.files != nil {
		a.files.leave()
	}
	C.rdma_destroy_event_channel(a.channel)
}
