//go:build lab

package lab

import (
	"sync/atomic"
	"testing"
	"time"

	"srpd/config"
	"srpd/internal/discovery"
	"srpd/transport"
	"srpd/transport/ports"
)

var softRoCE = transport.PortName{Device: "rxe0", Number: 1}

func TestKernelSessionIsNoticed(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 16M")
	target, _, err := config.ParseTarget(Spec)
	l.Must(err)
	sysfs := ports.Sysfs("/sys")
	rxe, _ := sysfs.Find(softRoCE)
	held := func() bool { _, held := discovery.KernelHolds(sysfs, target, rxe.Endpoint); return held }
	if held() {
		t.Fatal("held before the kernel has logged in")
	}
	l.Sh("target kernel-login ch_count=1")
	if !held() {
		t.Errorf("not held, among %+v", discovery.KernelSessions(sysfs))
	}
	l.Sh("for port in /sys/class/srp_remote_ports/*; do echo 1 >$port/delete; done")
	l.Await("the kernel's session to end", Patience, func() bool { return !held() })
}

// Each read of a Soft-RoCE port's state would put a line in the kernel's log.
func TestWatchingEthernetIsSilent(t *testing.T) {
	l := Start(t, Local)
	var changes atomic.Int32
	watcher := discovery.Watch(discovery.Options{Sysfs: "/sys", Changed: func() { changes.Add(1) }})
	defer watcher.Close()
	l.Must(watcher.Rescan(t.Context()))
	if said := Grep(KernelLog(), "speed is unknown"); said != "" || changes.Load() != 0 || len(watcher.Ports()) != 0 {
		t.Errorf("%d changes, the ports %v, and in the kernel's log:\n%s", changes.Load(), watcher.Ports(), said)
	}
	l.Sh("ip link add quiet0 type dummy; ip link set quiet0 up; rdma link add rxequiet type rxe netdev quiet0")
	l.Must(watcher.Rescan(t.Context()))
	l.Await("the new port", Patience, func() bool { return changes.Load() > 0 })
	time.Sleep(time.Second / 2) // For a second call, if the port was first seen half made.
	changes.Store(0)
	l.Sh("ip link set quiet0 down")
	l.Await("the port to go down", Patience, func() bool { return changes.Load() > 0 })
	l.Sh("rdma link delete rxequiet; ip link delete quiet0")
}
