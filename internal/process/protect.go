// Package process makes the daemon safe to put under a filesystem: it must never wait for memory,
// or for a reader of its log, while the kernel waits for it.
package process

/*
#include <errno.h>
#include <string.h>
#include <sys/prctl.h>

static int flusher_errno = ENOTSUP;

// This setting belongs to a thread and is inherited, so it has to be made before Go starts any.
__attribute__((constructor)) static void set_up_threads(int argc, char **argv)
{
	for (int i = 0; i < argc; i++) {
		if (strcmp(argv[i], i ? "daemon" : "@root-supervisor"))
			continue;
		flusher_errno = prctl(57, 1, 0, 0, 0) ? errno : 0; // PR_SET_IO_FLUSHER
	}
}

static int srpd_flusher_errno(void) { return flusher_errno; }
*/
import "C"

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// Protect does what it can, and returns a warning for each thing that it cannot.
func Protect() (warnings []error) {
	warn := func(format string, err error) {
		if err != nil {
			warnings = append(warnings, fmt.Errorf(format, err))
		}
	}
	if errno := unix.Errno(C.srpd_flusher_errno()); errno != 0 {
		warn("cannot become an I/O flusher (%w; it takes CAP_SYS_RESOURCE): heavy writing may deadlock when memory is short", errno)
	}
	warn("cannot lock memory (%w; it takes CAP_IPC_LOCK or an unlimited memlock): I/O may stall when memory is short", lockMemory())
	warn("cannot leave the OOM killer's list (%w; it takes CAP_SYS_RESOURCE)", os.WriteFile("/proc/self/oom_score_adj", []byte("-1000"), 0))
	warn("cannot hold the mount namespace (%w): if it has the last mount of a device, the daemon will be unable to exit", DeferUnmounts())
	return warnings
}

func lockMemory() error {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit); err != nil {
		return err
	}
	limit.Cur = limit.Max
	_ = unix.Setrlimit(unix.RLIMIT_MEMLOCK, &limit)
	// Go's reserved address space is far over any finite limit, so this fails then, as it should:
	// had it worked, growing the heap past the limit would be fatal.
	return unix.Mlockall(unix.MCL_CURRENT | unix.MCL_FUTURE | unix.MCL_ONFAULT)
}
