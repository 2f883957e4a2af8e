package process

import (
	"errors"

	"golang.org/x/sys/unix"
)

// hostPIDNamespace is the inode that the kernel reserves for its first PID namespace.
const hostPIDNamespace = 0xEFFFFFFC

// SeesAllProcesses is false in a container that has a PID namespace of its own.
func SeesAllProcesses() bool {
	var stat unix.Stat_t
	return unix.Stat("/proc/self/ns/pid", &stat) == nil && stat.Ino == hostPIDNamespace
}

// DeferUnmounts keeps this process's exit from waiting for its own devices.
//
// The last process of a mount namespace unmounts what is left there, before it closes its files. That
// waits for I/O if the namespace has the last mount of one of our devices, and the next daemon waits for
// our files. So the namespace gets one more holder: a message in a socket that also holds itself. The
// kernel collects that socket after our files have been closed, and since Linux 6.9 in a thread of its own.
func DeferUnmounts() error {
	namespace, err := unix.Open("/proc/self/ns/mnt", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	// Both ends stay open for the life of the process.
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err == nil {
		err = unix.Sendmsg(pair[0], []byte{0}, unix.UnixRights(namespace, pair[1]), nil, 0)
	}
	return errors.Join(err, unix.Close(namespace))
}
