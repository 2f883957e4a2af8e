//go:build lab

package lab

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"srpd/internal/control"
	"srpd/internal/testing/rig"
)

// startOnAdapterShim starts the daemon over rig.Adapter, and returns the shim's folder and a reader
// of the lines in its log that hold a word.
func (l *Lab) startOnAdapterShim() (dir string, logged func(word string) []string) {
	l.Helper()
	shim, err := rig.Adapter.Build()
	l.Must(err)
	dir = l.TempDir()
	l.StartDaemon("env", "LD_PRELOAD="+shim, "SRPD_RIG_ADAPTER="+dir)
	return dir, func(word string) []string {
		text, _ := os.ReadFile(filepath.Join(dir, "log"))
		return slices.Collect(strings.Lines(Grep(string(text), word)))
	}
}

func TestAdapterResendsBeforeThePathIsGivenUp(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 16M")
	_, logged := l.startOnAdapterShim()
	l.Login(Spec + ",ch_count=1")
	// 268 ms, in the second that a probe is given. Left alone, RoCE takes 17 or more.
	if got := logged("timeout"); !slices.Equal(got, []string{"timeout 16\n"}) {
		t.Errorf("the queue pair was given %q", got)
	}
	l.LogOutAndStop()
}

func TestAdapterThatWillNotLetGo(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 16M")
	dir, logged := l.startOnAdapterShim()
	device := l.Login(Spec)[0]
	load := l.StartLoad(device)
	for _, call := range []string{"ibv_dereg_mr", "ibv_destroy_qp"} {
		l.awaitChannels(2)
		connections := len(logged("timeout"))
		l.Must(os.WriteFile(filepath.Join(dir, call), nil, 0o644))
		l.Target("target off; target on")
		l.Await(call+" to be refused eight times for one object", Patience, func() bool {
			refusals := logged(call)
			return len(refusals) > 0 && strings.Count(strings.Join(refusals, ""), refusals[0]) >= 8
		})
		// A new connection would be lent the buffers that the old one still has.
		if state := l.Device(device).State; state != control.DeviceHolding || len(logged("timeout")) != connections {
			t.Fatalf("while %s fails the device is %s, after %d new connections", call, state, len(logged("timeout"))-connections)
		}
		l.Must(os.Remove(filepath.Join(dir, call)))
		l.AwaitState(device, control.DeviceUp)
		load.AwaitProgress()
	}
	load.Finish()
	load.Verify(backingFile(0))
	l.LogOutAndStop()
}

func TestFailoverDoesNotWaitForTheConnectionManager(t *testing.T) {
	l := Start(t, LocalPair)
	l.Target("target lun 0 16M")
	dir, logged := l.startOnAdapterShim()
	device := l.twoPaths()
	load := l.StartLoad(device)
	l.Must(os.WriteFile(filepath.Join(dir, "rdma_destroy_id"), nil, 0o644))
	for port := range 2 {
		l.Target("target off $1", port)
		l.AwaitState(device, control.DeviceDegraded)
		load.AwaitProgress()
		l.Target("target on $1", port)
		l.AwaitState(device, control.DeviceUp)
	}
	if len(logged("rdma_destroy_id")) == 0 {
		t.Error("no teardown was held up")
	}
	l.Must(os.Remove(filepath.Join(dir, "rdma_destroy_id")))
	load.Finish()
	l.LogOutAndStop()
}

func TestHungAdapterStallsNoOther(t *testing.T) {
	l := Start(t, LocalPair)
	l.Target("target lun 0 16M; target lun 1 16M; target hide 0 1; target hide 1 0")
	dir, logged := l.startOnAdapterShim()
	onHung, onOther := l.Login(Spec)[0], l.Login(Spec1)[0]
	load := l.StartLoad(onOther)
	l.Must(os.WriteFile(filepath.Join(dir, "rxe0"), nil, 0o644))
	read := make(chan error, 1)
	go func() { _, err := Here("dd if=" + onHung + " of=/dev/null bs=8M count=1 iflag=direct"); read <- err }()
	l.Await("a registration to hang", Patience, func() bool { return len(logged("rxe0")) > 0 })
	l.AwaitState(onHung, control.DeviceHolding)
	load.AwaitProgress()
	l.Within("stall on the other adapter", load.TakeStall(), 2*time.Second)
	l.Target("target off 1; target on 1")
	load.AwaitProgress()

	l.Must(os.Remove(filepath.Join(dir, "rxe0")))
	l.Must(l.receive("the read on the adapter that hung", read))
	load.Finish()
	l.LogOutAndStop()
}

// Soft-RoCE loses its GIDs when a bond fails over, so the shim makes the events.
func TestBondFailoverEndsNoConnection(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 16M")
	dir, logged := l.startOnAdapterShim()
	l.Must(os.WriteFile(filepath.Join(dir, "rdma_get_cm_event"), nil, 0o644))
	device := l.Login(Spec)[0]
	whileDialling := len(logged("rdma_get_cm_event"))
	l.Target("target off")
	l.AwaitState(device, control.DeviceHolding)
	log, err := os.ReadFile(daemonLog)
	l.Must(err)
	if lost := Grep(string(log), "connection lost"); whileDialling == 0 || !strings.Contains(lost, "the target closed") {
		t.Errorf("after %d failovers: %s", whileDialling, lost)
	}
	l.Target("target on")
	l.AwaitState(device, control.DeviceUp)
	l.LogOutAndStop()
}

func TestRoCELoginNeverAsksIbacm(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 16M")
	l.hangIbacm()
	l.Login(Spec)
}

// The simulated target stands in for the verbs layer, so only here can its garbage be seen.
func TestIOMakesNoGarbage(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 16M")
	l.StartDaemon("env", "GODEBUG=gctrace=1")
	front, _ := l.openBoth(l.Login(Spec)[0], 0)
	collections := func() int {
		log, err := os.ReadFile(daemonLog)
		l.Must(err)
		return strings.Count(string(log), " MB goal, ")
	}
	const requests = 3000
	began, before, buf := time.Now(), collections(), Buffer(Block)
	for i := range int64(requests / 2) {
		offset := i % 64 * Block
		l.write(front, Stamp(buf, offset, uint64(i+1)), offset)
		l.expect(front, buf, offset)
	}
	l.Must(errors.Join(front.Sync(), front.Close()))
	// The login's garbage may be due for one, and the daemon makes a little with time. A few KB a
	// request would cause several more.
	if n := collections() - before; n > 1+int(time.Since(began)/(30*time.Second)) {
		t.Errorf("%d collections during %d requests", n, requests)
	}
}
