package rig

import (
	"errors"
	"fmt"
	"net"
	"sync"
	"syscall"
	"time"
)

// A simPort is one client of ibsim, speaking its datagram protocol over abstract unix sockets.
type simPort struct {
	id        uint32
	ctl, data *net.UnixConn
	out       *queue

	asking     sync.Mutex // One control request at a time.
	publishing sync.Mutex // One writer of the port's sysfs files at a time.
}

const (
	ctlConnect  = 1
	ctlPortInfo = 8
	ctlSetIsSM  = 9

	simHeader = 32
)

func dialSim(base string, n *node) (_ *simPort, err error) {
	addr := func(name string) *net.UnixAddr {
		return &net.UnixAddr{Net: "unixgram", Name: "@" + base + ":" + name + "\x00"}
	}
	s := &simPort{}
	if waitFor("ibsim", func() bool {
		s.ctl, err = net.DialUnix("unixgram", addr(fmt.Sprint("ctl", n.lid)), addr("ctl"))
		return err == nil
	}) != nil {
		return nil, err
	}
	// ibsim connects back to this socket before it answers.
	if s.data, err = net.ListenUnixgram("unixgram", addr(fmt.Sprint("in", n.lid))); err != nil {
		return nil, err
	}
	hello := make([]byte, 44)
	le.PutUint32(hello, uint32(n.lid))
	copy(hello[12:], n.name)
	reply, err := s.control(ctlConnect, hello...)
	if err != nil {
		return nil, err
	}
	s.id = le.Uint32(reply)
	raw, err := s.data.SyscallConn()
	if err != nil {
		return nil, err
	}
	peer := &syscall.SockaddrUnix{Name: addr(fmt.Sprint("out", s.id)).Name}
	if rawErr := raw.Control(func(fd uintptr) { err = syscall.Connect(int(fd), peer) }); rawErr != nil || err != nil {
		return nil, errors.Join(rawErr, err)
	}
	s.out = newQueue(s.data)
	return s, nil
}

func (s *simPort) Close() error {
	s.out.close()
	return errors.Join(s.ctl.Close(), s.data.Close())
}

func (s *simPort) control(op uint32, arg ...byte) ([]byte, error) {
	s.asking.Lock()
	defer s.asking.Unlock()
	b := make([]byte, 80)
	for i, v := range []uint32{0xdeadbeef, s.id, op, 64} {
		le.PutUint32(b[4*i:], v)
	}
	copy(b[16:], arg)
	if err := s.ctl.SetDeadline(time.Now().Add(time.Minute)); err != nil {
		return nil, err
	}
	if _, err := s.ctl.Write(b); err != nil {
		return nil, err
	}
	if _, err := s.ctl.Read(b); err != nil {
		return nil, err
	}
	if le.Uint32(b[8:]) != op {
		return nil, fmt.Errorf("ibsim refused control request %d", op)
	}
	return b[16:], nil
}

func (s *simPort) send(dlid uint16, m mad) {
	b := make([]byte, simHeader+madSize)
	be.PutUint16(b, dlid)
	if dlid == 0xffff { // A directed route.
		be.PutUint16(b[4:], 0xffff)
	}
	be.PutUint64(b[24:], madSize)
	copy(b[simHeader:], m)
	s.out.put(b)
}

func (s *simPort) receive(deliver func(packet)) {
	for {
		b := make([]byte, simHeader+madSize)
		if _, err := s.data.Read(b); err != nil {
			return
		}
		// ibsim bounces what it cannot deliver; a real link just loses it.
		if be.Uint32(b[16:]) == 0 {
			deliver(packet{slid: be.Uint16(b[4:]), pkey: 0xffff, mad: b[simHeader:]})
		}
	}
}
