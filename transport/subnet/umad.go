package subnet

/*
#cgo LDFLAGS: -libumad
#include <stdlib.h>
#include <infiniband/umad.h>
*/
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"srpd/transport"
)

// generalQKey opens queue pair 1 of every port.
const generalQKey = 0x80010000

// A umad is a wire through one port's ib_umad file. The kernel resends, times out and joins RMPP
// segments.
type umad struct {
	header int      // Bytes before each MAD.
	poll   *os.File // A duplicate of fd, for Go's poller.

	mu sync.RWMutex // Held for reading while fd is in use.
	fd C.int        // -1 once closed.
}

func openUMAD(port transport.PortName) (*umad, error) {
	name := C.CString(port.Device)
	defer C.free(unsafe.Pointer(name))
	C.umad_init()
	fd, errno := C.umad_open_port(name, C.int(port.Number))
	if fd < 0 {
		if errors.Is(errno, os.ErrPermission) {
			return nil, fmt.Errorf("open /dev/infiniband/umad*, which usually takes root: %w", errno)
		}
		return nil, fmt.Errorf("open the port's /dev/infiniband/umad* file: %w", cmp.Or(errno, error(syscall.Errno(-fd))))
	}
	unix.CloseOnExec(int(fd))
	poll, err := pollable(int(fd))
	if err != nil {
		C.umad_close_port(fd)
		return nil, err
	}
	return &umad{header: int(C.umad_size()), poll: poll, fd: fd}, nil
}

// pollable lets a goroutine wait on a descriptor that a C library owns.
func pollable(fd int) (*os.File, error) {
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, fmt.Errorf("make a device file non-blocking: %w", err)
	}
	dup, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("duplicate a device file: %w", err)
	}
	return os.NewFile(uintptr(dup), "infiniband"), nil
}

func (u *umad) register(c class, reports bool) (agent, error) {
	u.mu.RLock()
	defer u.mu.RUnlock()
	var methods [16 / C.sizeof_long]C.long
	var rmpp C.uint8_t
	if reports {
		methods[0] = 1 << methodReport
	} else if c == classSA {
		rmpp = 1
	}
	id, errno := C.umad_register(u.fd, C.int(c), C.int(c.version()), rmpp, &methods[0])
	if id < 0 {
		return 0, fmt.Errorf("register for MAD class %#x: %w", c, cmp.Or(errno, error(syscall.Errno(-id))))
	}
	return agent(id), nil
}

func (u *umad) send(p packet, timeout time.Duration, retries int) error {
	buf := append(make([]byte, u.header, u.header+len(p.mad)), p.mad...)
	head := unsafe.Pointer(&buf[0])
	C.umad_set_addr(head, C.int(p.lid), C.int(p.qp), C.int(p.sl), generalQKey-1<<32)
	C.umad_set_pkey(head, C.int(p.pkeyIndex))
	u.mu.RLock()
	defer u.mu.RUnlock()
	rc, errno := C.umad_send(u.fd, C.int(p.agent), head, C.int(len(p.mad)), C.int(timeout.Milliseconds()), C.int(retries))
	if rc < 0 {
		return fmt.Errorf("send a MAD: %w", errno)
	}
	return nil
}

func (u *umad) receive() (p packet, err error) {
	raw, err := u.poll.SyscallConn()
	if err != nil {
		return p, err
	}
	waitErr := raw.Read(func(uintptr) bool {
		p, err = u.tryReceive()
		return !errors.Is(err, syscall.EAGAIN)
	})
	return p, cmp.Or(waitErr, err)
}

// tryReceive needs no lock: close waits for it, in closing poll.
func (u *umad) tryReceive() (packet, error) {
	for size := C.int(madBytes); ; {
		buf := make([]byte, u.header+int(size))
		head, length := unsafe.Pointer(&buf[0]), size
		id, errno := C.umad_recv(u.fd, head, &length, 0)
		switch {
		case id >= 0:
			from := buf[unsafe.Offsetof(C.ib_user_mad_t{}.addr):]
			return packet{
				agent: agent(id), qp: be.Uint32(from), lid: LID(be.Uint16(from[8:])), sl: from[10],
				pkeyIndex: int(C.umad_get_pkey(head)),
				timedOut:  C.umad_status(head) != 0,
				mad:       buf[u.header : u.header+int(length)],
			}, nil
		case errors.Is(errno, syscall.ENOSPC) && length > size:
			size = length // A long reply, which stays queued.
		case !errors.Is(errno, syscall.EINTR):
			return packet{}, errno
		}
	}
}

func (u *umad) close() {
	_ = u.poll.Close()
	u.mu.Lock()
	defer u.mu.Unlock()
	C.umad_close_port(u.fd)
	u.fd = -1
}
