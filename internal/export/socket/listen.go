package socket

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"syscall"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"srpd/internal/export"
)

// aliasDir, among the sockets, has a link for each alias.
const aliasDir = "by-alias"

// makeDir lets everyone through the folder, whatever the umask. Each socket's own mode guards it.
func (d Driver) makeDir() error {
	if err := os.MkdirAll(d.Dir, 0o755); err != nil {
		return err
	}
	info, err := os.Stat(d.Dir)
	if err != nil || info.Mode()&0o011 == 0o011 {
		return err
	}
	return os.Chmod(d.Dir, info.Mode()|0o011)
}

func (s *server) listen(settings export.Settings) error {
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
	if err = s.Configure(settings); err == nil {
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

// Configure changes who may connect from now on, and by what other name.
func (s *server) Configure(settings export.Settings) error {
	if err := s.setAlias(settings.Alias); err != nil {
		s.log.Warn("cannot give the socket its alias", zap.Error(err))
	}
	return s.setGroup(settings.SocketGroup)
}

// setAlias also takes away a link that an earlier daemon made, since that name may now mean another disk.
func (s *server) setAlias(alias string) error {
	dir, target := filepath.Join(filepath.Dir(s.path), aliasDir), filepath.Join("..", filepath.Base(s.path))
	links, _ := os.ReadDir(dir)
	have := false
	for _, link := range links {
		name := filepath.Join(dir, link.Name())
		to, _ := os.Readlink(name)
		if wanted := link.Name() == alias; wanted && to == target {
			have = true
		} else if wanted || to == target {
			_ = os.Remove(name)
		}
	}
	if alias == "" || have {
		return nil
	}
	if err := (Driver{Dir: dir}).makeDir(); err != nil {
		return err
	}
	return os.Symlink(target, filepath.Join(dir, alias))
}

func (s *server) setGroup(group int) error {
	s.group.Store(int64(group))
	if group < 0 {
		return os.Chmod(s.path, 0o600)
	}
	if err := os.Chown(s.path, -1, group); err != nil {
		return errors.Join(err, os.Chmod(s.path, 0o600))
	}
	return os.Chmod(s.path, 0o660)
}

// Health looks at the way to the socket, which is not the daemon's to repair.
func (s *server) Health() export.Health {
	if _, err := os.Lstat(s.path); err != nil {
		return export.Health{Warning: "its socket has been deleted, so no new client can connect; restart srpd"}
	}
	group := s.group.Load()
	for dir := filepath.Dir(s.path); group >= 0 && dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if !admits(dir, group) {
			return export.Health{Warning: fmt.Sprintf("socket_group cannot enter %s; 'chmod go+x' it", dir)}
		}
	}
	return export.Health{}
}

func admits(dir string, group int64) bool {
	info, err := os.Stat(dir)
	if err != nil {
		return true
	}
	if stat, ok := info.Sys().(*syscall.Stat_t); ok && int64(stat.Gid) == group {
		return info.Mode()&0o010 != 0
	}
	return info.Mode()&0o001 != 0
}
