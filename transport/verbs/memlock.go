package verbs

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"srpd/transport"
)

// minMemlockBytes covers one busy disk and its session.
const minMemlockBytes = 128 << 20

// memlockLimit reports how much this process may pin, if it is limited.
func memlockLimit() (bytes uint64, limited bool) {
	var caps [2]unix.CapUserData
	if unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &caps[0]) == nil &&
		caps[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0 {
		return 0, false
	}
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil {
		return 0, false
	}
	return limit.Cur, limit.Cur != unix.RLIM_INFINITY
}

func memlockError(limit uint64) error {
	return fmt.Errorf("%w: the memlock limit of %d KiB is too low; raise it ('ulimit -l unlimited', or "+
		"LimitMEMLOCK=infinity in the unit) or grant CAP_IPC_LOCK", transport.ErrMemlock, limit>>10)
}

// checkMemlock refuses a login that would work until the first heavy I/O.
func checkMemlock() error {
	if limit, limited := memlockLimit(); limited && limit < minMemlockBytes {
		return memlockError(limit)
	}
	return nil
}

// failed describes a verb's failure, blaming the memlock limit where it is the likely cause.
func failed(what string, errno error) error {
	if errno == nil {
		errno = unix.EIO
	}
	if limit, limited := memlockLimit(); limited && (errors.Is(errno, unix.ENOMEM) || errors.Is(errno, unix.EPERM)) {
		errno = memlockError(limit)
	}
	return fmt.Errorf("%s: %w", what, errno)
}
