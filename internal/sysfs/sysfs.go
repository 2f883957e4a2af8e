// Package sysfs reads attributes in three system calls, where os.ReadFile takes about ten. A takeover
// reads several for each device while I/O waits.
package sysfs

import (
	"bytes"
	"errors"

	"golang.org/x/sys/unix"
)

// Read gives an attribute of up to 4 KiB without its outer blanks, or "" if it is missing.
func Read(path string) string {
	for {
		if text, err := read(path); !errors.Is(err, unix.EINTR) {
			return text
		}
	}
}

func read(path string) (string, error) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return "", err
	}
	defer func() { _ = unix.Close(fd) }()
	var text [4096]byte
	n, err := unix.Read(fd, text[:])
	return string(bytes.TrimSpace(text[:max(n, 0)])), err
}
