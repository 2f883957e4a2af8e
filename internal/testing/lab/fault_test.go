//go:build lab

package lab

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"srpd/internal/control"
)

// resources lists what the daemon holds of the kernel's.
func (l *Lab) resources() string {
	l.Helper()
	fds, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", l.PID()))
	l.Must(err)
	return fmt.Sprintf("%d fds; %s", len(fds), l.Sh("rdma resource; grep VmPin /proc/$1/status", l.PID()))
}

// grown says whether any count in a list of resources has risen.
func grown(before, after string) bool {
	was, is := strings.Fields(before), strings.Fields(after)
	return !slices.EqualFunc(was, is, func(a, b string) bool {
		x, _ := strconv.Atoi(a)
		y, _ := strconv.Atoi(b)
		return y <= x
	})
}

func TestTargetRestarts(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 16M")
	device := l.Login(Spec)[0]
	l.awaitChannels(2)
	time.Sleep(time.Second) // The control connection closes.
	before := l.resources()
	load := l.StartLoad(device)
	var slowest time.Duration
	restarts := Pick(4, 100)
	for i := range restarts {
		l.Target("target off")
		time.Sleep(time.Duration(i%4) * 300 * time.Millisecond)
		l.Target("target on")
		slowest = max(slowest, load.AwaitProgress())
	}
	l.Within(fmt.Sprintf("slowest return of I/O in %d restarts", restarts), slowest, 2*time.Second)
	load.Finish()
	load.Verify(backingFile(0))

	// A new connection has no buffers registered, so whatever is still there has leaked.
	l.Sh("sync $1", device)
	l.Target("target off; target on")
	l.Await("the path", Patience, func() bool { return l.Status().Targets[0].Paths[0].State == "up" })
	for end := time.Now().Add(Patience); grown(before, l.resources()); time.Sleep(time.Second) {
		if time.Now().After(end) {
			t.Fatalf("leak: before, %s\nafter, %s", before, l.resources())
		}
	}
	if got := l.Status().Targets[0].Paths[0].Reconnects; got < uint64(restarts) {
		t.Errorf("only %d reconnects in %d restarts", got, restarts)
	}
}

func TestLongOutage(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 16M")
	device := l.Login(Spec)[0]
	load := l.StartLoad(device)
	logLines := func() (kernel, own int) {
		log, err := os.ReadFile(daemonLog)
		l.Must(err)
		return strings.Count(Grep(KernelLog(), "nbd", "ublk"), "\n"), bytes.Count(log, []byte("\n"))
	}

	outage := Pick(12*time.Second, 5*time.Minute)
	l.HoldsLong = outage > 2*time.Minute
	l.Target("target off")
	time.Sleep(outage / 2)
	kernelBefore, ownBefore := logLines()
	l.AwaitState(device, control.DeviceHolding)
	time.Sleep(outage / 2)
	kernel, own := logLines()
	t.Logf("%v outage: %d lines about the device in the kernel's log, %d in srpd's", outage, kernel, own)
	// Unparked, each of the load's requests would log a line a second.
	if kernel-kernelBefore > loadWorkers || own-ownBefore > 10 {
		t.Errorf("the second half logged %d kernel lines and %d of srpd's", kernel-kernelBefore, own-ownBefore)
	}
	l.Target("target on")
	l.Within("return of I/O", load.AwaitProgress(), 2*time.Second)
	load.Finish()
	load.Verify(backingFile(0))
}

func TestHoldTimeEndsAndDeviceReturns(t *testing.T) {
	l := Start(t, Local)
	l.Config = "[defaults]\nhold = \"2s\"\n"
	l.Target("target lun 0 16M")
	device := l.Login(Spec)[0]
	front, back := l.openBoth(device, 0)
	buf := Buffer(Block)
	l.Target("target off")
	if _, err := front.WriteAt(buf, 0); err == nil {
		t.Fatal("a write succeeded with the target off")
	}
	l.AwaitState(device, control.DeviceFailing)
	l.Target("target on")
	l.AwaitState(device, control.DeviceUp)
	l.bothWays(front, back, buf, 0)
}

func TestForcedLogoutEndsHeldIO(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 16M")
	device := l.Login(Spec)[0]
	l.Target("target off")
	ended := make(chan error, 1)
	go func() { _, err := Here("blkdiscard -f " + device); ended <- err }()
	l.Await("the discard to wait", Patience, func() bool { return l.Sh("ls -l /proc/*/fd/ 2>&1 | grep -c $1 || true", device+"$") != "0" })
	l.Srpd("logout", "--force", device)
	if l.receive("the discard", ended) == nil {
		t.Error("a discard succeeded with the target off")
	}
	l.Target("target on")
}

func (l *Lab) receive(what string, from chan error) error {
	l.Helper()
	l.Await(what+" to end", Patience, func() bool { return len(from) > 0 })
	return <-from
}

func TestStuckWriteNeverLandsOnANewerOne(t *testing.T) {
	l := Start(t, Local)
	backend := l.AddBackend(0)
	front := l.Open(l.Login(Spec)[0], os.O_RDWR)
	defer front.Close()
	older, newer := Buffer(Block), Buffer(Block)

	faults := []struct {
		name  string
		cause func()
	}{
		{"a reconnect", func() { l.Target("target off; target on") }},
		{"the daemon's death", func() { l.Stop(syscall.SIGKILL); l.StartDaemon() }},
	}
	for i, fault := range faults {
		offset := int64(i) * Block
		backend.HoldNextWrite()
		ended := make(chan error, 1)
		go func() {
			_, err := front.WriteAt(Stamp(older, offset, 1), offset)
			if err == nil {
				_, err = front.WriteAt(Stamp(newer, offset, 2), offset)
			}
			if err == nil {
				err = front.Sync()
			}
			ended <- err
		}()
		l.Await("the write to reach the backend", Patience, backend.Holding)
		fault.cause()
		if !*useKernel {
			l.Await("a new login", Patience, func() bool { return l.Status().Targets[0].Paths[0].State == "up" })
		}
		time.Sleep(4 * time.Second) // Time for an initiator with no fence to go wrong.
		backend.Release()
		l.Must(l.receive("the writes", ended))
		l.Must(front.Sync())
		if !bytes.Equal(backend.Durable(offset), newer) {
			t.Fatalf("WRONG BYTES: after %s the stuck write landed on the newer one", fault.name)
		}
		l.expect(front, newer, offset)
	}
}

func TestStalledLUNDoesNotStopAnother(t *testing.T) {
	l := Start(t, Local)
	l.Config = "[defaults]\ncommand_timeout = \"2s\"\n"
	backend := l.AddBackend(0)
	l.Target("target lun 1 16M")
	devices := l.Login(Spec)
	stalled, healthy := l.StartLoad(devices[0]), l.StartLoad(devices[1])

	backend.HoldNextWrite()
	l.Await("a write to reach the backend", Patience, backend.Holding)
	// Long enough for an abort, a reset and a new connection, none of which frees the write.
	for end := time.Now().Add(Pick(9*time.Second, 40*time.Second)); time.Now().Before(end); {
		healthy.AwaitProgress()
	}
	l.Within("longest request to the other LUN", healthy.TakeStall(), 5*time.Second)
	backend.Release()
	stalled.AwaitProgress()
	stalled.Finish()
	healthy.Finish()
}

func TestSwappedLUNIsNeverWritten(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 16M")
	device := l.Login(Spec)[0]
	load := l.StartLoad(device)
	// LIO gives this serial the same NAA as lab-lun-0.
	const swap = "target unlun 0; SERIAL=lab-lun-00 FILE=/dev/shm/lun-other target lun 0 16M"

	for _, script := range []string{"target off; " + swap + "; target on", swap} {
		l.Target(script)
		time.Sleep(3 * time.Second) // Time for an initiator with no check to go wrong.
		untouched := func() {
			if out, err := Here("cmp -n 16M /dev/zero /dev/shm/lun-other"); err != nil {
				t.Fatalf("WRONG BYTES: the other disk was written after %q: %s", script, out)
			}
		}
		untouched()
		l.Await("the path to be refused", Patience, func() bool {
			paths := l.Device(device).Paths
			return len(paths) == 1 && paths[0].State == "refused" && paths[0].Reason != ""
		})
		l.Target("target unlun 0; target lun 0 16M")
		load.AwaitProgress()
		untouched()
	}
	load.Finish()
	load.Verify(backingFile(0))
}

// LIO's dummy at LUN 0 says GOOD to a read of its few blocks, and sends whatever was in the target's memory.
func TestReadsOfAnUnmappedLUN0AreHeld(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 16M")
	device := l.Login(Spec)[0]
	front := l.Open(device, os.O_RDWR)
	want := Stamp(Buffer(Block), 0, 1)
	_, err := front.WriteAt(want, 0)
	l.Must(err)

	var reads, wrong atomic.Int64
	var stop atomic.Bool
	ended := make(chan error)
	go func() {
		var err error
		for got := Buffer(Block); err == nil && !stop.Load(); reads.Add(1) {
			clear(got)
			if _, err = front.ReadAt(got, 0); !bytes.Equal(got, want) {
				wrong.Add(1)
			}
		}
		ended <- err
	}()
	l.Target("target unlun 0")
	l.Await("the path to be missing", Patience, func() bool { return l.Device(device).Paths[0].State == "missing" })
	l.Target("target lun 0 16M")
	held := reads.Load()
	l.Await("reads to go on", Patience, func() bool { return reads.Load() > held+1 })
	stop.Store(true)
	l.Must(<-ended)
	l.Must(front.Close())
	if wrong.Load() > 0 {
		t.Errorf("WRONG BYTES in %d of %d reads", wrong.Load(), reads.Load())
	}
}
