package sysfs

import (
	"crypto/rand"
	"fmt"
	"io/fs"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// A Number is a device's major and minor.
type Number uint64

// NumberOf takes a device's folder. If that is missing, the error is fs.ErrNotExist.
func NumberOf(dir string) (Number, error) {
	text, err := Read(filepath.Join(dir, "dev"))
	if err != nil {
		return 0, err
	}
	if text == "" {
		return 0, &fs.PathError{Op: "find", Path: dir, Err: unix.ENOENT}
	}
	var major, minor uint32
	if _, err := fmt.Sscanf(text, "%d:%d", &major, &minor); err != nil {
		return 0, fmt.Errorf("%s has the device number %q", dir, text)
	}
	return Number(unix.Mkdev(major, minor)), nil
}

// A Kind is that of a device node.
type Kind uint32

// The kinds.
const (
	Block     Kind = unix.S_IFBLK
	Character Kind = unix.S_IFCHR
)

// Open opens the device whose folder is dir. A container's own /dev lacks the devices that are newer
// than it, and may have another under the same name. Open then makes a node for the moment.
func Open(dir string, kind Kind, flags int) (fd int, err error) {
	number, err := NumberOf(dir)
	if err != nil {
		return -1, err
	}
	name := filepath.Join("/dev", filepath.Base(dir))
	node := name
	if !isNode(name, kind, number) {
		node = "/dev/.srpd-" + rand.Text()
		if err := unix.Mknod(node, uint32(kind)|0o600, int(number)); err != nil {
			return -1, fmt.Errorf("srpd's /dev lacks %s, and it cannot make the node (%v): give it the host's /dev", name, err)
		}
		defer func() { _ = unix.Unlink(node) }()
	}
	if fd, err = unix.Open(node, flags|unix.O_CLOEXEC, 0); err != nil {
		return -1, &fs.PathError{Op: "open", Path: name, Err: err}
	}
	return fd, nil
}

func isNode(path string, kind Kind, number Number) bool {
	var stat unix.Stat_t
	return unix.Stat(path, &stat) == nil && Kind(stat.Mode&unix.S_IFMT) == kind && Number(stat.Rdev) == number
}
