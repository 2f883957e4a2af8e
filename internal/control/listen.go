package control

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// DefaultSocket is where the daemon listens unless told otherwise.
const DefaultSocket = "/run/srpd/control.sock"

const maxSocketPathBytes = len(unix.RawSockaddrUnix{}.Path) - 1

func checkSocketPath(path string) error {
	switch {
	case path == "" || strings.HasPrefix(path, "@"): // Go reads both as abstract sockets, which have no owner.
		return fmt.Errorf("the control socket must be a file, not %q", path)
	case len(path) > maxSocketPathBytes:
		return fmt.Errorf("the control socket's path is longer than the kernel's limit of %d bytes: %s", maxSocketPathBytes, path)
	}
	return nil
}

// Listen makes the control socket and its folder. Only root and the daemon's own user can use it.
// It replaces the socket of a dead daemon and refuses that of a live one. Close removes the file.
func Listen(path string) (net.Listener, error) {
	if err := checkSocketPath(path); err != nil {
		return nil, err
	}
	l, err := listen(path)
	if err != nil {
		return nil, fmt.Errorf("make the control socket %s: %w", path, err)
	}
	return &guardedListener{l, os.Geteuid()}, nil
}

func listen(path string) (*net.UnixListener, error) {
	// Others may enter the folder: the socket exports, which a group can use, lie under it.
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return nil, err
	}
	// Without the lock, two daemons could both find a dead socket, and one remove the other's new one.
	lock, err := os.OpenFile(path+".lock", os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return nil, err
	}
	defer lock.Close()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return nil, err
	}
	if err := removeDead(path); err != nil {
		return nil, err
	}
	// Linux gives the file the socket's mode, so it is never wider than this.
	config := net.ListenConfig{Control: func(_, _ string, c syscall.RawConn) error {
		return withFD(c, func(fd int) error { return unix.Fchmod(fd, 0o600) })
	}}
	l, err := config.Listen(context.Background(), "unix", path)
	if err != nil {
		return nil, err
	}
	return l.(*net.UnixListener), nil
}

func removeDead(path string) error {
	info, err := os.Lstat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return err
	case info.Mode().Type() != fs.ModeSocket:
		return errors.New("something that is not a socket is in its place")
	}
	conn, err := net.Dial("unix", path)
	switch {
	case errors.Is(err, unix.ECONNREFUSED):
		return os.Remove(path)
	case err == nil:
		conn.Close()
	case !errors.Is(err, unix.EAGAIN): // A full backlog also proves a listener.
		return err
	}
	return errors.New("another daemon is already running on it")
}

func withFD(c syscall.RawConn, f func(fd int) error) error {
	var inner error
	outer := c.Control(func(fd uintptr) { inner = f(int(fd)) })
	return errors.Join(outer, inner)
}

// A guardedListener hangs up on other users, in case someone has widened the file's mode.
type guardedListener struct {
	*net.UnixListener
	owner int
}

func (l *guardedListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.AcceptUnix()
		if err != nil {
			return nil, err
		}
		if peer, err := peerOf(conn); err == nil && (peer.Uid == 0 || int(peer.Uid) == l.owner) {
			return conn, nil
		}
		conn.Close()
	}
}

func peerOf(conn *net.UnixConn) (peer *unix.Ucred, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	err = withFD(raw, func(fd int) (err error) {
		peer, err = unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		return err
	})
	return peer, err
}
