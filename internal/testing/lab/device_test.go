//go:build lab

package lab

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"srpd/nbd"
)

// A kernel before 5.14 makes the device, but has no sysfs file for its identifier.
func TestNBDKernelWithoutBackendIdentifiers(t *testing.T) {
	l := Start(t, Local)
	_, err := nbd.Device{Index: backendIndex + 1, Backend: "srpd1-old-kernel", Sysfs: t.TempDir()}.Connect(nbd.Export{SizeBytes: 1 << 20, BlockBytes: 512})
	if !errors.Is(err, nbd.ErrOldKernel) {
		t.Errorf("got %v", err)
	}
	l.Await("the device to go", Patience, func() bool { return len(kernelDevices()) == 0 })
}

func TestNBDSocketHoldsTheWholeQueue(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 16M")
	device := l.Login(Spec)[0]
	front, back := l.openBoth(device, 0)
	depth, size := l.number(sysBlock(device, "queue/nr_requests")), l.number(sysBlock(device, "queue/max_sectors_kb"))<<10
	data := Stamp(Buffer(int(size)), 0, 1)
	l.Sh("modprobe unix_diag")

	l.Freeze()
	written := make(chan error, depth)
	for range depth {
		go func() { _, err := syscall.Pwrite(int(front.Fd()), data, 0); written <- err }()
	}
	l.Await("every write to be in the socket", Patience, func() bool {
		unread, _ := strconv.ParseInt(strings.TrimSpace(l.Sh("ss -xH | awk '$3 > most { most = $3 } END { print most }'")), 10, 64)
		var reads, writes int64 // A scan for partitions may hold a place in the queue.
		_, err := fmt.Sscan(l.Sh("cat $1", sysBlock(device, "inflight")), &reads, &writes)
		l.Must(err)
		return reads+writes == depth && writes >= depth/2 && unread >= writes*size
	})
	l.Must(l.daemon.cmd.Process.Signal(syscall.SIGCONT))
	for range depth {
		l.Must(<-written)
	}
	l.expect(back, data, 0)
	l.Must(front.Close())
}
