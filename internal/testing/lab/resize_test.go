//go:build lab

package lab

import (
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/mdlayher/netlink"
)

func (l *Lab) resizeBackend(bytes uint64) {
	l.Helper()
	l.Must(callNBD(3, backendIndex, func(a *netlink.AttributeEncoder) { a.Uint64(2, bytes) }))
}

func (l *Lab) logged(words string) int {
	log, _ := os.ReadFile(daemonLog)
	return strings.Count(string(log), words)
}

// stallAResize grows a device's LUN, and has the backend sit on a write of data that the resize waits
// for. It returns the outcome of that write.
func (l *Lab) stallAResize(backend *Backend, front *os.File, bytes uint64, data []byte) <-chan error {
	l.Helper()
	// The agent waits for this lock, and so until the write is in hand.
	lock, err := os.Open("/run/srpd/resize/lock")
	l.Must(err)
	l.Must(syscall.Flock(int(lock.Fd()), syscall.LOCK_SH))
	began := l.logged("growing the device")
	l.resizeBackend(bytes)
	l.Await("the resize to begin", Patience, func() bool { return l.logged("growing the device") > began })
	backend.HoldNextWrite()
	written := make(chan error, 1)
	go func() { _, err := front.WriteAt(data, 0); written <- err }()
	l.Await("the write to stick", Patience, backend.Holding)
	l.Must(lock.Close())
	l.Await("the resize to wait for it", Patience, func() bool {
		return resizeWaits() || l.number(sysBlock(front.Name(), "size")) == int64(bytes/512) // Linux 6.1 does not.
	})
	return written
}

func (l *Lab) outcome(of <-chan error) (err error) {
	l.Helper()
	select {
	case err = <-of:
	case <-time.After(Patience):
		l.Fatal("a request never ended")
	}
	return err
}

func TestNBDEveryProcessIsKilledDuringAResize(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 1 16M")
	backend := l.AddBackend(0)
	size := uint64(backendBytes / 2)
	l.resizeBackend(size)
	devices := l.Login(Spec)
	front, other := l.Open(devices[0], os.O_RDWR), l.StartLoad(devices[1])
	defer front.Close()

	stop := func() { l.Stop(syscall.SIGTERM) }
	for i, end := range Pick([]func(){l.killAll}, []func(){l.killAll, stop}) {
		size += 1 << 20
		data := Stamp(Buffer(Block), 0, uint64(i+1))
		written := l.stallAResize(backend, front, size, data)
		end()
		// The next one must be able to die too, though it has a device that it cannot take over yet.
		l.StartDaemon()
		time.Sleep(time.Second)
		l.killAll()
		l.StartDaemon()
		backend.Release()
		l.Must(l.outcome(written))
		l.expect(front, data, 0)
		other.AwaitProgress()
		l.Await("the device to grow", Patience, func() bool { return l.number(sysBlock(devices[0], "size")) == int64(size/512) })
		l.Await("the agents to end", Patience, func() bool { return len(helpers("srpd-agent")) == 0 })
	}
	other.Finish()

	// A forced logout fails what the resize waits for.
	written := l.stallAResize(backend, front, size+1<<20, Stamp(Buffer(Block), 0, 9))
	failed := make(chan error, 1)
	go func() {
		failed <- <-written
		backend.Release()
	}()
	l.Srpd("logout", "--force", Spec)
	if l.outcome(failed) == nil {
		t.Error("a write succeeded that the target never answered")
	}
}
