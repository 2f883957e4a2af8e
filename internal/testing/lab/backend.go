//go:build lab

package lab

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"

	"github.com/mdlayher/genetlink"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

const (
	backendIndex = 100 // Far from the devices that srpd is given.
	backendBytes = 16 << 20
)

// A Backend is a disk behind the target that shows what reaches it and can sit on a write. It is
// an NBD device served by the test, with a write cache. It shares no code with srpd.
type Backend struct {
	socket *os.File

	mu            sync.Mutex
	cache, medium []byte
	holdNext      bool
	held          func() // Lands and answers the write that is being sat on.
}

// AddBackend gives a Local target a LUN on a new Backend.
func (l *Lab) AddBackend(lun int) *Backend {
	l.Helper()
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	l.Must(err)
	b := &Backend{
		socket: os.NewFile(uintptr(pair[0]), "backend"),
		cache:  make([]byte, backendBytes),
		medium: make([]byte, backendBytes),
	}
	go b.serve()
	l.Must(callNBD(1, backendIndex, func(a *netlink.AttributeEncoder) {
		a.Uint64(2, backendBytes)
		a.Uint64(3, 512)
		a.Uint64(4, 0)     // No timeout.
		a.Uint64(5, 1|4|8) // It takes FLUSH, and claims FUA falsely, as LIO does for some disks.
		a.Uint64(6, 1)     // The device goes when it is disconnected.
		a.Nested(7, func(list *netlink.AttributeEncoder) error {
			list.Nested(1, func(item *netlink.AttributeEncoder) error { item.Uint32(1, uint32(pair[1])); return nil })
			return nil
		})
	}))
	l.Must(unix.Close(pair[1]))
	l.Cleanup(func() {
		b.Release()
		if !l.Failed() {
			l.LogOutAndStop()
			l.Target("target unlun $1", lun)
		}
		l.Must(disconnectNBD(backendIndex))
	})
	l.Target("target disk $1 $2", lun, fmt.Sprint("/dev/nbd", backendIndex))
	return b
}

func disconnectNBD(index uint32) error { return callNBD(2, index, func(*netlink.AttributeEncoder) {}) }

// callNBD sends a command of linux/nbd-netlink.h.
func callNBD(command uint8, index uint32, attributes func(*netlink.AttributeEncoder)) error {
	conn, err := genetlink.Dial(nil)
	if err != nil {
		return err
	}
	defer conn.Close()
	encoder := netlink.NewAttributeEncoder()
	encoder.Uint32(1, index)
	attributes(encoder)
	data, encodeErr := encoder.Encode()
	family, err := conn.GetFamily("nbd")
	if err := errors.Join(encodeErr, err); err != nil {
		return err
	}
	message := genetlink.Message{Header: genetlink.Header{Command: command, Version: 1}, Data: data}
	_, err = conn.Execute(message, family.ID, netlink.Request|netlink.Acknowledge)
	return err
}

func (b *Backend) serve() {
	defer b.socket.Close()
	for {
		var request struct {
			Magic          uint32
			Flags, Type    uint16
			Cookie, Offset uint64
			Length         uint32
		}
		if binary.Read(b.socket, binary.BigEndian, &request) != nil {
			return
		}
		reply := func(data []byte) {
			header := binary.BigEndian.AppendUint64([]byte{0x67, 0x44, 0x66, 0x98, 0, 0, 0, 0}, request.Cookie)
			_, _ = b.socket.Write(append(header, data...)) // A dead socket also ends the next read.
		}
		data := make([]byte, request.Length)
		if request.Type == 1 {
			if _, err := io.ReadFull(b.socket, data); err != nil {
				return
			}
		}
		b.mu.Lock()
		switch request.Type {
		case 0:
			reply(b.cache[request.Offset:][:request.Length])
		case 1:
			land := func() {
				copy(b.cache[request.Offset:], data)
				reply(nil)
			}
			if b.holdNext {
				b.holdNext, b.held = false, land
			} else {
				land()
			}
		case 3:
			copy(b.medium, b.cache)
			reply(nil)
		}
		b.mu.Unlock()
	}
}

// HoldNextWrite makes the next write wait for Release. Later ones overtake it.
func (b *Backend) HoldNextWrite() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.holdNext = true
}

// Holding says whether a write is waiting.
func (b *Backend) Holding() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.held != nil
}

// Release lets the waiting write land.
func (b *Backend) Release() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.held != nil {
		b.held()
		b.held = nil
	}
}

// Durable returns the block at an offset as a power cut would leave it.
func (b *Backend) Durable(offset int64) []byte {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clone(b.medium[offset:][:Block])
}
