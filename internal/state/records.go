package state

// Each open disk has a record, which a daemon keeps mapped and the next one reads. It can hold a LUN's
// bytes, and is written on the I/O loop, so it is only ever in memory.

import (
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"srpd/initiator"
)

// Records is the folder of all disks' records.
type Records string

// Prepare makes the folder, and says why it cannot be used. discard is for records of another boot.
func (r Records) Prepare(discard bool) error {
	if discard {
		if err := os.RemoveAll(string(r)); err != nil {
			return err
		}
	}
	var fs unix.Statfs_t
	if err := errors.Join(os.MkdirAll(string(r), 0o700), unix.Statfs(string(r), &fs)); err != nil {
		return err
	}
	if fs.Type != unix.TMPFS_MAGIC {
		return fmt.Errorf("%s is not on a tmpfs", r)
	}
	return nil
}

func (r Records) path(id initiator.DiskID) string {
	return filepath.Join(string(r), url.PathEscape(string(id)))
}

// Open returns a disk's record. It holds no file descriptor.
func (r Records) Open(id initiator.DiskID) initiator.RecordFile {
	f := &recordFile{path: r.path(id), parts: map[int64][]byte{}}
	if info, err := os.Stat(f.path); err == nil {
		f.size = info.Size()
	}
	return f
}

// Has reports whether a disk has one.
func (r Records) Has(id initiator.DiskID) bool {
	_, err := os.Stat(r.path(id))
	return r != "" && err == nil
}

// Remove discards the record of a disk that is not open.
func (r Records) Remove(id initiator.DiskID) {
	if r != "" {
		_ = os.Remove(r.path(id))
	}
}

type recordFile struct {
	path  string
	size  int64
	parts map[int64][]byte
	inode uint64 // Zero until something is mapped.
}

func (f *recordFile) Size() int64 { return f.size }

func (f *recordFile) Map(offset, length int64) []byte {
	fd, err := unix.Open(f.path, unix.O_RDWR|unix.O_CREAT|unix.O_CLOEXEC|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return nil
	}
	defer func() { _ = unix.Close(fd) }()
	// A file that has been deleted meanwhile would lack what is mapped already.
	var st unix.Stat_t
	if unix.Fstat(fd, &st) != nil || f.inode != 0 && st.Ino != f.inode {
		return nil
	}
	// Allocated now, since a fault in a full tmpfs is SIGBUS.
	if end := offset + length; end > f.size && (offset > 0 && !halfFree(fd) || unix.Fallocate(fd, 0, offset, length) != nil) {
		return nil
	}
	mem, err := unix.Mmap(fd, offset, int(length), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE)
	if err != nil {
		return nil
	}
	f.parts[offset], f.size, f.inode = mem, max(f.size, offset+length), st.Ino
	return mem
}

// halfFree leaves the rest of the host room under /run.
func halfFree(fd int) bool {
	var fs unix.Statfs_t
	return unix.Fstatfs(fd, &fs) == nil && fs.Bavail >= fs.Blocks/2
}

func (f *recordFile) unmapFrom(offset int64) {
	for at, mem := range f.parts {
		if at >= offset {
			_ = unix.Munmap(mem)
			delete(f.parts, at)
		}
	}
}

func (f *recordFile) Truncate(offset int64) {
	f.unmapFrom(offset)
	if f.size > offset && os.Truncate(f.path, offset) == nil {
		f.size = offset
	}
}

func (f *recordFile) Close(remove bool) {
	if f.unmapFrom(0); remove {
		_ = os.Remove(f.path)
	}
}
