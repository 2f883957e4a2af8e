package resize

// A wire answers the kernel's requests one at a time, so that any process can carry on from any point.
// Two counters of the kernel's say how far it has got, and each moves in the call that moves the bytes:
//
//   - The socket's peek offset is how much of the first request has been looked at. The request is taken
//     out of the socket only after its reply has gone in.
//   - The outbox's position is how much of that reply has gone in. Until any has, the request is unanswered.

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"srpd/nbd"
)

const (
	requestBytes           = 28
	replyMagic, replyBytes = 0x67446698, 16
)

var be = binary.BigEndian

// A request is as on the wire, with any payload.
type request []byte

func (r request) op() nbd.Op     { return nbd.Op(be.Uint16(r[6:])) }
func (r request) cookie() uint64 { return be.Uint64(r[8:]) }
func (r request) length() int    { return int(be.Uint32(r[24:])) }

// An answerer gives a whole reply.
type answerer func(request) ([]byte, error)

func refuse(r request) ([]byte, error) {
	reply := be.AppendUint32(be.AppendUint32(nil, replyMagic), uint32(nbd.EIO))
	return be.AppendUint64(reply, r.cookie()), nil
}

type wire struct {
	socket *os.File // The server's end of the device's.
	outbox *os.File // A file in memory.
}

// newWire takes the socket over.
func newWire(socket int) (w wire, err error) {
	err = unix.SetNonblock(socket, true)
	w.socket = os.NewFile(uintptr(socket), "socket")
	// The kernel's end must hold a whole request, and was enlarged by the same privilege.
	if err == nil && unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, nbd.MaxPayloadBytes) != nil {
		err = errors.New("srpd lacks CAP_NET_ADMIN")
	}
	var outbox int
	if err == nil {
		outbox, err = unix.MemfdCreate("srpd-resize", unix.MFD_CLOEXEC)
	}
	if err != nil {
		w.close()
		return wire{}, err
	}
	w.outbox = os.NewFile(uintptr(outbox), "outbox")
	return w, nil
}

// close does not shut the socket down, since another process may need it.
func (w wire) close() {
	_ = w.socket.Close()
	_ = w.outbox.Close()
}

// answerAll returns at the first error, or between two requests once pending has ended.
func (w wire) answerAll(pending context.Context, answer answerer) {
	defer context.AfterFunc(pending, func() { _ = w.socket.SetReadDeadline(time.Now()) })()
	for w.settle() == nil && pending.Err() == nil {
		req, err := w.peekRequest()
		if err != nil {
			return
		}
		reply, err := answer(req)
		if err == nil {
			_, err = w.outbox.WriteAt(reply, 0)
		}
		if err != nil || w.send() != nil {
			return
		}
	}
}

// settle completes an exchange whose reply has begun, and forgets any other.
func (w wire) settle() error {
	sent, err := w.outbox.Seek(0, io.SeekCurrent)
	if err == nil && sent > 0 {
		if err = w.send(); err == nil {
			err = w.dropPeeked()
		}
	}
	if err != nil {
		return err
	}
	if _, err := w.outbox.Seek(0, io.SeekStart); err != nil {
		return err
	}
	if err := w.outbox.Truncate(0); err != nil {
		return err
	}
	return w.control(func(socket int) error { return unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_PEEK_OFF, 0) })
}

func (w wire) peekRequest() (request, error) {
	req := make(request, requestBytes)
	if _, err := io.ReadFull(peeker{w.socket}, req); err != nil || req.op() != nbd.OpWrite {
		return req, err
	}
	if req.length() > nbd.MaxPayloadBytes {
		return nil, fmt.Errorf("a write of %d bytes", req.length())
	}
	req = append(req, make([]byte, req.length())...)
	_, err := io.ReadFull(peeker{w.socket}, req[requestBytes:])
	return req, err
}

type peeker struct{ socket *os.File }

func (p peeker) Read(b []byte) (n int, err error) {
	raw, err := p.socket.SyscallConn()
	if err != nil {
		return 0, err
	}
	waitErr := raw.Read(func(socket uintptr) bool {
		n, _, err = unix.Recvfrom(int(socket), b, unix.MSG_PEEK)
		return !errors.Is(err, unix.EAGAIN)
	})
	if err = errors.Join(waitErr, err); err == nil && n == 0 {
		err = io.EOF
	}
	return max(n, 0), err
}

// send moves the rest of the outbox into the socket.
func (w wire) send() error {
	raw, err := w.socket.SyscallConn()
	if err != nil {
		return err
	}
	waitErr := raw.Write(func(socket uintptr) bool {
		for n := 1; n > 0; {
			n, err = unix.Sendfile(int(socket), int(w.outbox.Fd()), nil, nbd.MaxPayloadBytes)
		}
		return !errors.Is(err, unix.EAGAIN)
	})
	return errors.Join(waitErr, err)
}

// dropPeeked never waits, since what has been peeked is there.
func (w wire) dropPeeked() error {
	return w.control(func(socket int) error {
		for {
			left, err := unix.GetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_PEEK_OFF)
			if err != nil || left <= 0 {
				return err
			}
			if n, err := unix.Read(socket, make([]byte, left)); n <= 0 {
				return errors.Join(io.ErrUnexpectedEOF, err)
			}
		}
	})
}

func (w wire) control(call func(socket int) error) error {
	raw, err := w.socket.SyscallConn()
	if err != nil {
		return err
	}
	controlErr := raw.Control(func(socket uintptr) { err = call(int(socket)) })
	return errors.Join(controlErr, err)
}
