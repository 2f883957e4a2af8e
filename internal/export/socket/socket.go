// Package socket exports a disk as an NBD server on a unix socket.
package socket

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
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"srpd/initiator"
	"srpd/internal/engine"
	"srpd/internal/export"
	"srpd/internal/export/nbdbackend"
	"srpd/nbd"
	"srpd/reactor"
)

const (
	// MaxClients counts those of one socket, handshakes included.
	MaxClients       = 64
	handshakeTimeout = 10 * time.Second
	// clientBytes is how much buffer memory a client may hold before its next request has to wait.
	clientBytes = 16 << 20
	// A client that sits on buffers for stuckAfter, while others go without, is dropped.
	stuckAfter = 2 * time.Second
	// stopGrace is how long a stop waits for a client to take its replies.
	stopGrace = 100 * time.Millisecond
	// reachTimeout is how long a new client waits for a LUN that this daemon has not reached yet.
	reachTimeout = time.Second
)

// A Driver implements export.Driver.
type Driver struct {
	Dir string // Holds the sockets.
	Log *zap.Logger
}

// Available implements export.Driver.
func (Driver) Available() error { return nil }

// Orphans implements export.Driver. A socket ends with its daemon.
func (Driver) Orphans([]initiator.DiskID) map[initiator.DiskID][]export.Orphan { return nil }

// Attach implements export.Driver.
func (d Driver) Attach(disk *engine.Disk, r export.Request) (export.Export, error) {
	s := &server{loop: disk.Loop(), disk: disk, clients: map[*nbdbackend.Conn]bool{}, reached: make(chan struct{})}
	var id initiator.DiskID
	s.loop.Call(func() { id = disk.Info().ID })
	// An ID can be too long for a socket's address.
	sum := sha256.Sum256([]byte(id))
	s.path = filepath.Join(d.Dir, fmt.Sprintf("%x.sock", sum[:8]))
	s.log = d.Log.With(zap.String("socket", s.path))
	err := d.makeDir()
	if err == nil {
		err = s.listen(r.Settings)
	}
	if err != nil {
		return nil, fmt.Errorf("export on %s: %w", s.path, err)
	}
	s.loop.Call(func() { disk.Bind(s); s.Changed() })
	go s.accept()
	return s, nil
}

// An admission says whether new clients are let in. It goes between open and claimed until it is stopped.
type admission uint8

const (
	open admission = iota
	claimed
	stopped
)

// A server is a disk on a unix socket. It implements export.Export and engine.Frontend.
type server struct {
	loop     *reactor.Loop
	disk     *engine.Disk
	log      *zap.Logger
	path     string
	listener *net.UnixListener
	group    atomic.Int64
	reached  chan struct{} // Closed when the disk first serves.

	// Owned by the loop.
	admission admission
	admitted  int // Clients, and those in the handshake.
	clients   map[*nbdbackend.Conn]bool
	order     nbd.Clients
	stopWatch func()
	whenIdle  []chan struct{}
}

func (s *server) setAdmission(next admission) {
	if s.admission != stopped {
		s.admission = next
	}
}

func (s *server) Path() string {
	return export.URIScheme + "///?socket=" + strings.NewReplacer("%2F", "/", "+", "%20").Replace(url.QueryEscape(s.path))
}

func (s *server) Ready(context.Context) error { return nil }

// Changed tells no client, since the protocol cannot. The next one sees the change.
func (s *server) Changed() {
	if state, _ := s.disk.State(); state == initiator.DiskServing && s.Provisional() {
		close(s.reached)
	}
}

// Provisional implements export.Provisional.
func (s *server) Provisional() bool {
	select {
	case <-s.reached:
		return false
	default:
		return true
	}
}

// describe prefers the LUN's own word to what the last daemon stored.
func (s *server) describe() nbd.Export {
	select {
	case <-s.reached:
	case <-time.After(reachTimeout):
	}
	var info initiator.Info
	s.loop.Call(func() { info = s.disk.Info() })
	// A client never asks again, and a trim that the LUN cannot do is harmless.
	info.CanTrim = info.CanTrim || s.Provisional()
	return nbdbackend.Describe(string(info.ID), info)
}

func (s *server) accept() {
	for {
		conn, err := s.listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil { // Out of descriptors, most likely.
			s.log.Warn("cannot accept a client", zap.Error(err))
			time.Sleep(time.Second)
			continue
		}
		admitted := false
		s.loop.Call(func() {
			if admitted = s.admitted < MaxClients && s.admission == open; admitted {
				s.admitted++
			}
		})
		if !admitted {
			s.log.Warn("refused a client: the export is being removed, or has all it can take", zap.Int("limit", MaxClients))
			_ = conn.Close()
			continue
		}
		go s.greet(conn)
	}
}

func (s *server) greet(conn *net.UnixConn) {
	fd, terms, err := handshake(conn, s.describe())
	_ = conn.Close()
	if err != nil && !errors.Is(err, nbd.ErrAborted) && !errors.Is(err, io.EOF) {
		s.log.Warn("a client failed its handshake", zap.Error(err))
	}
	served := false
	s.loop.Call(func() {
		if served = err == nil && s.admission != stopped; served {
			s.serve(fd, terms)
		} else {
			s.leave()
		}
	})
	if err == nil && !served {
		_ = unix.Close(fd)
	}
}

// handshake returns a descriptor of the loop's own, outside Go's poller.
func handshake(conn *net.UnixConn, e nbd.Export) (fd int, terms nbd.Terms, err error) {
	raw, err := conn.SyscallConn()
	if err = errors.Join(err, conn.SetDeadline(time.Now().Add(handshakeTimeout))); err != nil {
		return -1, terms, err
	}
	if terms, err = nbd.Negotiate(conn, e); err != nil {
		return -1, terms, err
	}
	if controlErr := raw.Control(func(original uintptr) { fd, err = unix.FcntlInt(original, unix.F_DUPFD_CLOEXEC, 0) }); controlErr != nil {
		return -1, terms, controlErr
	}
	return fd, terms, err
}

func (s *server) serve(fd int, terms nbd.Terms) {
	nbd.Enlarge(fd)
	var c *nbdbackend.Conn
	c = nbdbackend.Serve(s.disk, fd, clientBytes, func(e nbd.Ending) {
		if e.Err != nil && !errors.Is(e.Err, nbd.ErrHungUp) {
			s.log.Warn("dropped a client", zap.Error(e.Err))
		}
		if delete(s.clients, c); len(s.clients) == 0 {
			s.stopWatch()
		}
		s.leave()
	})
	c.Honor(terms)
	s.order.Add(c.Conn)
	if s.clients[c] = true; len(s.clients) == 1 {
		s.stopWatch = s.loop.Every(stuckAfter/4, s.dropStuck)
	}
}

func (s *server) leave() {
	s.admitted--
	if len(s.clients) == 0 {
		for _, idle := range s.whenIdle {
			close(idle)
		}
		s.whenIdle = nil
	}
}

func (s *server) dropStuck() {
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

func (s *server) InUse(context.Context) (inUse bool, _ error) {
	s.loop.Call(func() { inUse = s.admitted > 0 })
	return inUse, nil
}

func (s *server) Claim(ctx context.Context) (release func(), err error) {
	// A client that has just exited may not have been noticed yet.
	for range 10 {
		var users int
		s.loop.Call(func() {
			if users = s.admitted; users == 0 {
				s.setAdmission(claimed)
			}
		})
		if users == 0 {
			return func() { s.loop.Call(func() { s.setAdmission(open) }) }, nil
		}
		if err = (&export.BusyError{Path: s.Path(), Use: fmt.Sprintf("open in %d client(s)", users)}); ctx.Err() != nil {
			break
		}
		time.Sleep(20 * time.Millisecond)
	}
	return nil, err
}

func (s *server) Remove() error {
	s.loop.Call(s.Abort)
	_ = s.setAlias("")
	if err := os.Remove(s.path); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	return nil
}

func (s *server) Drain(ctx context.Context) {
	_ = os.Remove(s.path)
	idle := make(chan struct{})
	s.loop.Call(func() {
		s.setAdmission(stopped)
		for c := range s.clients {
			c.Drain()
		}
		if len(s.clients) == 0 {
			close(idle)
		} else {
			s.whenIdle = append(s.whenIdle, idle)
		}
	})
	for {
		select {
		case <-idle:
			return
		case <-ctx.Done():
			return
		case <-time.After(stopGrace):
			s.loop.Call(s.dropPaused)
		}
	}
}

// dropPaused spares every other disk the wait. A client that reconnects asks again.
func (s *server) dropPaused() {
	for c := range s.clients {
		if c.StalledFor() > 0 {
			c.Abort()
		}
	}
}

func (s *server) Abort() {
	s.setAdmission(stopped)
	go func() { _ = s.listener.Close() }() // It waits for the accepting goroutine, which may wait for us.
	for c := range s.clients {
		c.Abort()
	}
}
