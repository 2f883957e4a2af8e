package state

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"

	"srpd/initiator"
)

// ErrLocked is a folder that is in use.
var ErrLocked = errors.New("another srpd daemon is already running")

// A Dir is a state folder, locked against other daemons. It is safe for concurrent use.
type Dir struct {
	// ReplaceFile writes one file atomically. Another may be put in its place before the first write.
	ReplaceFile func(path string, data []byte) error

	name string

	// These two can be read while the folder has stalled.
	fault     atomic.Pointer[error]
	busySince atomic.Pointer[time.Time]

	mu  sync.Mutex
	dir *os.File
	// What the folder is known to hold.
	saved []byte
	marks map[initiator.DiskID]Mark
	boot  string // That the marks are of.
	// Why it is out of date.
	saveErr, marksErr error
}

// Open makes the folder if need be, and locks it.
func Open(path string) (*Dir, error) {
	if bootID() == "" { // It would pass for another boot's, whose records are discarded.
		return nil, errors.New("cannot read " + bootIDFile)
	}
	dir, err := lock(path)
	if err != nil {
		return nil, err
	}
	d := &Dir{ReplaceFile: replaceFile, name: path, dir: dir, marks: map[initiator.DiskID]Mark{}}
	d.removeTemporary()
	return d, nil
}

func lock(path string) (*os.File, error) {
	if err := os.MkdirAll(path, 0o700); err != nil {
		return nil, fmt.Errorf("make the state folder: %w", err)
	}
	dir, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("open the state folder: %w", err)
	}
	if err := unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		_ = dir.Close()
		if errors.Is(err, unix.EWOULDBLOCK) {
			return nil, fmt.Errorf("%w with the state in %s", ErrLocked, path)
		}
		return nil, fmt.Errorf("lock %s: %w", path, err)
	}
	return dir, nil
}

// Close releases the lock.
func (d *Dir) Close() error { return d.dir.Close() }

func (d *Dir) path(name string) string { return filepath.Join(d.name, name) }

// stalledAfter is how long a write to the folder may take before Err says so.
const stalledAfter = 5 * time.Second

// Err says why the latest Save or SetMarks failed, or that one has stalled. It waits for neither.
func (d *Dir) Err() error {
	if since := d.busySince.Load(); since != nil && time.Since(*since) > stalledAfter {
		return fmt.Errorf("a write to %s has not ended after %v", d.name, time.Since(*since).Round(time.Second))
	}
	if fault := d.fault.Load(); fault != nil {
		return *fault
	}
	return nil
}

// beginWrite takes mu, until end is called.
func (d *Dir) beginWrite() (end func()) {
	d.mu.Lock()
	d.busySince.Store(new(time.Now()))
	return func() {
		d.fault.Store(new(errors.Join(d.saveErr, d.marksErr)))
		d.busySince.Store(nil)
		d.mu.Unlock()
	}
}

// Intact reports whether what was saved is still there. If not, Save and SetMarks put it back.
func (d *Dir) Intact() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return !d.replaced() && (d.saved == nil || d.has(fileName)) && (len(d.marks) == 0 || d.has(marksName))
}

func (d *Dir) has(name string) bool {
	_, err := os.Lstat(d.path(name))
	return err == nil
}

func (d *Dir) replaced() bool {
	locked, _ := d.dir.Stat()
	named, err := os.Stat(d.name)
	return err != nil || !os.SameFile(locked, named)
}

// relock makes a deleted folder anew, since its lock went with it.
func (d *Dir) relock() error {
	if !d.replaced() {
		return nil
	}
	dir, err := lock(d.name)
	if err == nil {
		_ = d.dir.Close()
		if d.dir = dir; d.saved != nil {
			d.saved = []byte{}
		}
	}
	return err
}

func (d *Dir) write(name string, data []byte) error {
	if err := d.relock(); err != nil {
		return err
	}
	err := d.ReplaceFile(d.path(name), data)
	// Without the temporary file's random name, a fault that lasts reads the same at each try.
	if cause, ok := errors.AsType[unix.Errno](err); ok {
		err = &fs.PathError{Op: "write", Path: d.path(name), Err: cause}
	}
	if err != nil {
		return err
	}
	return d.dir.Sync()
}

func replaceFile(path string, data []byte) error {
	return renameio.WriteFile(path, data, 0o600, renameio.WithTempDir(filepath.Dir(path)))
}

// removeTemporary clears away what a daemon was writing when it was killed.
func (d *Dir) removeTemporary() {
	files, _ := os.ReadDir(d.name)
	for _, file := range files {
		if name := strings.TrimRight(file.Name(), "0123456789"); name == "."+fileName || name == "."+unflushedName {
			_ = os.Remove(d.path(file.Name()))
		}
	}
}
