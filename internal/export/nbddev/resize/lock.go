package resize

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

const (
	lockPoll = 10 * time.Millisecond
	// stuckAfter is how long a resize may take before other calls give up waiting for it.
	stuckAfter = 5 * time.Second
)

// errStuck is a call that was not made.
var errStuck = errors.New("the kernel takes no NBD command until a device that is being resized has answered its requests")

func (d Dir) openLock() (*os.File, error) {
	open := func() (*os.File, error) {
		return os.OpenFile(filepath.Join(string(d), "lock"), os.O_RDWR|os.O_CREATE, 0o600)
	}
	file, err := open()
	if errors.Is(err, fs.ErrNotExist) && os.MkdirAll(string(d), 0o700) == nil {
		return open()
	}
	return file, err
}

func tryLock(file *os.File, how int) bool {
	return !errors.Is(unix.Flock(int(file.Fd()), how|unix.LOCK_NB), unix.EWOULDBLOCK)
}

// Netlink runs call, which may use generic netlink, at a time when no device is being resized.
func (d Dir) Netlink(call func() error) error {
	if d == "" {
		return call()
	}
	file, err := d.openLock()
	if errors.Is(err, fs.ErrPermission) || errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.EROFS) || errors.Is(err, unix.ENOSPC) {
		return call() // Nor can an agent have it.
	} else if err != nil {
		return err
	}
	defer unlock(file)
	for !tryLock(file, unix.LOCK_SH) {
		// Counted from the start of the resize, so that many calls in a row wait only once.
		if info, err := file.Stat(); err != nil || time.Since(info.ModTime()).Abs() > stuckAfter {
			return errStuck
		}
		time.Sleep(lockPoll)
	}
	return call()
}

// resizing reports whether an agent has the lock.
func (d Dir) resizing() (bool, error) {
	file, err := d.openLock()
	if err != nil {
		return false, err
	}
	defer unlock(file)
	return !tryLock(file, unix.LOCK_SH), nil
}

// lockAlone waits for the daemon's calls to end, and keeps new ones away until unlock.
func (d Dir) lockAlone(ctx context.Context) (*os.File, error) {
	file, err := d.openLock()
	if err != nil {
		return nil, err
	}
	for ; ctx.Err() == nil; time.Sleep(lockPoll) {
		if !tryLock(file, unix.LOCK_SH) {
			continue // The time on the file is another agent's.
		}
		_ = os.Chtimes(file.Name(), time.Now(), time.Now())
		if tryLock(file, unix.LOCK_EX) {
			return file, nil
		}
		_ = unix.Flock(int(file.Fd()), unix.LOCK_UN)
	}
	_ = file.Close()
	return nil, errStuck
}

// unlock does not rely on the close, since a child that is starting may have a copy of the descriptor.
func unlock(file *os.File) {
	_ = unix.Flock(int(file.Fd()), unix.LOCK_UN)
	_ = file.Close()
}
