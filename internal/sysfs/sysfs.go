// Package sysfs reads the kernel's attributes, and opens its devices by number.
//
// Only "no such file" means that something is gone. Any other error, such as a lack of descriptors,
// says nothing about it, and is returned.
package sysfs

import (
	"bytes"
	"errors"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// Read gives an attribute of up to 4 KiB without its outer blanks, or "" if it is missing. It takes three
// system calls, where os.ReadFile takes about ten: a takeover reads several for each device while I/O waits.
func Read(path string) (string, error) {
	for {
		text, err := read(path)
		switch {
		case err == nil:
			return text, nil
		case missing(err):
			return "", nil
		case !errors.Is(err, unix.EINTR):
			return "", &fs.PathError{Op: "read", Path: path, Err: err}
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

// List names what a folder holds, in order. One that is missing holds nothing.
func List(dir string) ([]string, error) {
	entries, err := os.ReadDir(dir)
	if err != nil && !missing(err) {
		return nil, err
	}
	names := make([]string, len(entries))
	for i, e := range entries {
		names[i] = e.Name()
	}
	return names, nil
}

// missing includes ENODEV, which sysfs gives for a file that was removed after its lookup.
func missing(err error) bool { return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENODEV) }
