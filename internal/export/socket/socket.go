package export

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"srpd/initiator"
	"srpd/nbd"
)

const (
	// MaxClients counts those of one socket, handshakes included.
	MaxClients       = 64
	handshakeTimeout = 10 * time.Second
	// clientBytes is how much buffer memory a client may hold before its next request has to wait.
	clientBytes = 16 << 20
	// A client that sits on buffers for stuckAfter, while others go without, is dropped.
	stuckAfter = 2 * time.Second
)

// A Socket is a disk on a unix socket.
type Socket struct {
	host     *Host
	disk     *initiator.Disk
	log      *zap.Logger
	path     string
	listener *net.UnixListener

	// Owned by the loop.
	admitted  int // Clients, and those in the handshake.
	clients   map[*nbd.Conn]bool
	claimed   bool
	stopped   bool
	stopWatch func()
	whenIdle  []chan struct{}
}

// Socket exports a disk to root and to a group, or to root alone if that is -1.
func (h *Host) Socket(disk *initiator.Disk, group int) (Export, error) {
	var id initiator.DiskID
	h.Loop.Call(func() { id = disk.Info().ID })
	// An ID can be too long for a socket's address.
	sum := sha256.Sum256([]byte(id))
	s := &Socket{host: h, disk: disk, clients: map[*nbd.Conn]bool{}, path: filepath.Join(h.SocketDir, fmt.Sprintf("%x.sock", sum[:8]))}
	s.log = h.Log.With(zap.String("socket", s.path))
	if err := s.listen(group); err != nil {
		return nil, fmt.Errorf("export on %s: %w", s.path, err)
	}
	go s.accept()
	return s, nil
}

func (s *Socket) listen(group int) error {
	if err := os.MkdirAll(s.host.SocketDir, 0o755); err != nil {
		return err
	}
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(fd), s.path)
	defer func() { _ = file.Close() }()
	_ = os.Remove(s.path) // A dead daemon's.
	if err := unix.Bind(fd, &unix.SockaddrUnix{Name: s.path}); errors.Is(err, unix.EINVAL) {
		return errors.New("the path is too long for a socket; move --socket to a shorter folder")
	} else if err != nil {
		return err
	}
	// Nobody can connect before Listen, so the mode is never too wide.
	var l net.Listener
	if err = s.SetGroup(group); err == nil {
		if err = unix.Listen(fd, MaxClients); err == nil {
			l, err = net.FileListener(file)
		}
	}
	if err != nil {
		return errors.Join(err, os.Remove(s.path))
	}
	s.listener = l.(*net.UnixListener)
	return nil
}

// SetGroup changes who may connect from now on.
func (s *Socket) SetGroup(group int) error {
	if err := os.Chmod(s.path, 0o600); err != nil || group < 0 {
		return err
	}
	if err := os.Chown(s.path, -1, group); err != nil {
		return err
	}
	return os.Chmod(s.path, 0o660)
}

// Path implements Export.
func (s *Socket) Path() string {
	return "nbd+unix:///?socket=" + strings.NewReplacer("%2F", "/", "+", "%20").Replace(url.QueryEscape(s.path))
}

// Ready implements Export.
func (s *Socket) Ready(context.Context) error { return nil }

// Changed implements Export. The protocol cannot tell a client of a change; the next one sees it.
func (s *Socket) Changed() {}

func (s *Socket) accept() {
	for {
		conn, err := s.listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil { // Out of descriptors, most likely.
			s.log.Warn("cannot accept a client", zap.Error(err))
			time.Sleep(time.Second)
			continue
		}
		var info initiator.Info
		admitted := false
		s.host.Loop.Call(func() {
			if admitted = s.admitted < MaxClients && !s.claimed && !s.stopped; admitted {
				s.admitted++
				info = s.disk.Info()
			}
		})
		if !admitted {
			s.log.Warn("refused a client: the export is being removed, or has all it can take", zap.Int("limit", MaxClients))
			_ = conn.Close()
			continue
		}
		go s.greet(conn, info)
	}
}

func (s *Socket) greet(conn *net.UnixConn, info initiator.Info) {
	fd, err := handshake(conn, describe(string(info.ID), info))
	_ = conn.Close()
	if err != nil && !errors.Is(err, nbd.ErrAborted) && !errors.Is(err, io.EOF) {
		s.log.Warn("a client failed its handshake", zap.Error(err))
	}
	served := false
	s.host.Loop.Call(func() {
		if served = err == nil && !s.stopped; served {
			s.serve(fd)
		} else {
			s.leave()
		}
	})
	if err == nil && !served {
		_ = unix.Close(fd)
	}
}

// handshake returns a descriptor of the loop's own, outside Go's poller.
func handshake(conn *net.UnixConn, e nbd.Export) (fd int, err error) {
	raw, err := conn.SyscallConn()
	if err = errors.Join(err, conn.SetDeadline(time.Now().Add(handshakeTimeout))); err != nil {
		return -1, err
	}
	if err := nbd.Handshake(conn, e); err != nil {
		return -1, err
	}
	if controlErr := raw.Control(func(original uintptr) { fd, err = unix.FcntlInt(original, unix.F_DUPFD_CLOEXEC, 0) }); controlErr != nil {
		return -1, controlErr
	}
	return fd, err
}

func (s *Socket) serve(fd int) {
	nbd.Enlarge(fd)
	var c *nbd.Conn
	c = nbd.Serve(s.host.Loop, fd, Backend{s.disk}, clientBytes, func(e nbd.Ending) {
		if e.UnreportedFlush {
			s.disk.FailNextFlush()
		}
		if e.Err != nil && !errors.Is(e.Err, nbd.ErrHungUp) {
			s.log.Warn("dropped a client", zap.Error(e.Err))
		}
		if delete(s.clients, c); len(s.clients) == 0 {
			s.stopWatch()
		}
		s.leave()
	})
	if s.clients[c] = true; len(s.clients) == 1 {
		s.stopWatch = s.host.Loop.Every(stuckAfter/4, s.dropStuck)
	}
}

func (s *Socket) leave() {
	if s.admitted--; len(s.clients) == 0 {
		for _, idle := range s.whenIdle {
			close(idle)
		}
		s.whenIdle = nil
	}
}

func (s *Socket) dropStuck() {
	if !s.disk.Starved() {
		return
	}
	for c := range s.clients {
		if stalled := c.StalledFor(); stalled >= stuckAfter {
			s.log.Warn("dropped a stuck client whose buffers others need", zap.Duration("stalled", stalled))
			c.Abort()
		}
	}
}

// Claim implements Export.
func (s *Socket) Claim(ctx context.Context) (release func(), err error) {
	// A client that has just exited may not have been noticed yet.
	for range 10 {
		var users int
		s.host.Loop.Call(func() { users = s.admitted; s.claimed = users == 0 })
		if users == 0 {
			return func() { s.host.Loop.Call(func() { s.claimed = false }) }, nil
		}
		if err = (&BusyError{s.Path(), fmt.Sprintf("open in %d client(s)", users)}); ctx.Err() != nil {
			break
		}
		time.Sleep(20 * time.Millisecond)
	}
	return nil, err
}

// Remove implements Export.
func (s *Socket) Remove() error {
	s.host.Loop.Call(s.Abort)
	if err := os.Remove(s.path); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	return nil
}

// Drain implements Export.
func (s *Socket) Drain(ctx context.Context) {
	_ = os.Remove(s.path)
	idle := make(chan struct{})
	s.host.Loop.Call(func() {
		s.stopped = true
		for c := range s.clients {
			c.Drain()
		}
		if len(s.clients) == 0 {
			close(idle)
		} else {
			s.whenIdle = append(s.whenIdle, idle)
		}
	})
	select {
	case <-idle:
	case <-ctx.Done():
	}
}

// Abort implements Export.
func (s *Socket) Abort() {
	s.stopped = true
	go func() { _ = s.listener.Close() }() // It waits for the accepting goroutine, which may wait for us.
	for c := range s.clients {
		c.Abort()
	}
}
