package verbs

// Registering memory is a command to the adapter's firmware, which can hang for a minute. The loop
// serves every adapter, so it hands the call to a goroutine and waits only so long.

// #include "glue.h"
import "C"

import (
	"errors"
	"fmt"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"srpd/transport"
)

// commandLimit is how long a hung adapter can hold up the loop.
const commandLimit = time.Second

var errAdapterHung = errors.New("the RDMA adapter does not answer")

func (c *conn) Register(mem []byte, access transport.Access) (transport.Region, error) {
	flags := C.int(C.IBV_ACCESS_LOCAL_WRITE)
	if access == transport.RemoteReadWrite {
		flags |= C.IBV_ACCESS_REMOTE_READ | C.IBV_ACCESS_REMOTE_WRITE
	}
	// A wait for free pages is not the adapter's. Kernels before 5.14 refuse this.
	_ = unix.Madvise(mem, unix.MADV_POPULATE_WRITE)
	var region transport.Region
	err := c.command(func() error {
		start := unsafe.Pointer(unsafe.SliceData(mem))
		mr, errno := C.srpd_reg_mr(c.pd, start, C.size_t(len(mem)), flags)
		if mr == nil {
			return failed("register memory", errno)
		}
		region = transport.Region{Addr: uint64(uintptr(start)), LKey: transport.LKey(mr.lkey), RKey: transport.RKey(mr.rkey)}
		c.regions[region.LKey] = mr
		return nil
	})
	if err != nil {
		return transport.Region{}, err
	}
	return region, nil
}

func (c *conn) Deregister(r transport.Region) error {
	return c.command(func() error {
		mr, ok := c.regions[r.LKey]
		if !ok {
			panic("verbs: deregistering memory that is not registered")
		}
		if rc := C.ibv_dereg_mr(mr); rc != 0 {
			return fmt.Errorf("deregister memory: %w", unix.Errno(rc))
		}
		delete(c.regions, r.LKey)
		return nil
	})
}

// command runs a call that may touch c.regions. While one is overdue, its adapter gets no other.
func (c *conn) command(call func() error) error {
	d, context := c.dialer, c.id.verbs
	if d.hung[context] {
		return errAdapterHung
	}
	outcome := make(chan error, 1)
	c.registering.Go(func() { outcome <- call() })
	// In steps, so that a pause of the whole process or machine counts as one of them.
	const steps = 10
	for range steps {
		select {
		case err := <-outcome:
			return err
		case <-time.After(commandLimit / steps):
		}
	}
	d.hung[context] = true
	go func() {
		c.registering.Wait()
		d.loop.Post(func() { delete(d.hung, context) })
	}()
	return errAdapterHung
}
