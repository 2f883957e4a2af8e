//go:build lab

package lab

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"srpd/config"
	"srpd/internal/discovery"
	"srpd/internal/testing/rig"
	"srpd/transport"
	"srpd/transport/ports"
	"srpd/transport/subnet"
)

var softRoCE = transport.PortName{Device: "rxe0", Number: 1}

// No kernel here can carry a native login. So the target is found on the rig's subnet, and a
// preload takes the login as it reaches librdmacm and sends it to Linux's target by IP.
func TestDiscoveryToIO(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 16M")
	linux, _, err := config.ParseTarget(Spec)
	l.Must(err)
	pkeys := []uint16{0x7fff, 0x8001}
	fabric, err := rig.Start(rig.Options{HostPKeys: pkeys, Targets: []rig.Target{{
		PKeys: pkeys,
		Mangle: func(attribute uint16, reply []byte) []byte {
			switch attribute {
			case rig.AttrProfile:
				binary.BigEndian.PutUint64(reply[64:], uint64(linux.IOCGUID))
			case rig.AttrServices:
				copy(reply[64:], "SRP.T10:"+linux.IDExt.String())
			}
			return reply
		},
	}}})
	l.Must(err)
	defer fabric.Close()
	env, err := fabric.Env(rig.NativeLogin)
	l.Must(err)
	calls := filepath.Join(t.TempDir(), "calls")
	onRig := slices.Concat([]string{"env"}, env, []string{"SRPD_RIG_NATIVE_LOG=" + calls, "SRPD_RIG_NATIVE_DEST=" + linux.Address.Dest.String()})

	// wantLogin checks the bytes that reached librdmacm, against the layouts of the standard.
	rxe, _ := ports.Sysfs("/sys").Find(softRoCE)
	wantLogin := func(source string) {
		t.Helper()
		text, err := os.ReadFile(calls)
		l.Must(err)
		l.Must(os.Remove(calls))
		got := strings.Split(string(text), "\n")
		destination := "destination 1b00" + "8001" + "00000000" + "fe800000000000000002c90300030001" +
			"5002c90300030000" + "ffffffffffffffff" + "0000000000000000"
		ids := fmt.Sprint("0002c90300030001", rxe.GID.GUID().String(), linux.IDExt.String(), linux.IOCGUID.String())
		if len(got) != 4 || got[0] != "source "+source || got[1] != destination ||
			!strings.HasPrefix(got[2], "request 0000000000000000") || !strings.HasSuffix(got[2], ids) {
			t.Errorf("librdmacm was given:\n%s\nwant one login with:\nsource %s\n%s\nand the port IDs %s", text, source, destination, ids)
		}
	}
	const hostPort = "1b00" + "8001" + "00000000" + "fe800000000000000002c90300020001" + "000000000000000000000000000000000000000000000000"

	l.StartDaemon(onRig...)
	l.Await("discovery", Patience, func() bool { return len(l.Status().Discovered) == 1 })
	name := l.Status().Discovered[0].Name
	device := l.Login(name)[0]
	wantLogin(hostPort)
	load := l.StartLoad(device)
	load.Finish()
	load.Verify("/dev/shm/lun0")
	l.Srpd("logout", name)

	// A line of "discover -c" names no local port, so srpd chooses.
	discover, err := fabric.Command(nil, "srpd", "discover", "-c")
	l.Must(err)
	line, err := discover.Output()
	l.Must(err)
	load.Verify(l.Login(strings.TrimSpace(string(line)))[0])
	wantLogin(hostPort)
	l.LogOutAndStop()

	// A session made by automatic login outlives the loss of its target from the subnet, and of the
	// subnet's manager.
	l.Target("dd if=/dev/zero of=/dev/shm/lun0 bs=1M count=16 conv=notrunc status=none")
	l.Config = "[discovery]\nauto_login = true\n"
	l.StartDaemon(onRig...)
	l.Await("automatic login", Patience, func() bool {
		devices := l.Status().Devices
		return len(devices) == 1 && devices[0].Path != ""
	})
	load = l.StartLoad(l.Status().Devices[0].Path)
	fabric.Change(0, func(t *rig.Target) { t.Stopped = true })
	l.Await("the target to leave the list", Patience, func() bool { return len(l.Status().Discovered) == 0 })
	l.Must(fabric.MoveManager())
	load.AwaitProgress()
	load.Finish()
	load.Verify("/dev/shm/lun0")
	wantLogin(hostPort)
	l.LogOutAndStop()
}

func TestNativeLoginFindsItsPortAndPartition(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 16M")
	fabric, err := rig.Start(rig.Options{SecondPort: true})
	l.Must(err)
	defer fabric.Close()
	env, err := fabric.Env(rig.NativeLogin)
	l.Must(err)
	local, calls := ports.Sysfs(fabric.Sysfs()).List(), filepath.Join(t.TempDir(), "calls")
	l.StartDaemon(slices.Concat([]string{"env"}, env, []string{
		"SRPD_RIG_NATIVE_LOG=" + calls, "SRPD_RIG_NATIVE_DEST=192.0.2.1:5555",
		"SRPD_RIG_NATIVE_ASTRAY=" + local[0].GID.Colons(), "SRPD_RIG_NATIVE_ACM_PKEY=7fff",
	})...)
	// since returns what has reached librdmacm since the last call.
	since := func() string {
		text, err := os.ReadFile(calls)
		l.Must(errors.Join(err, os.Remove(calls)))
		return string(text)
	}
	const spec = targetID + ",dgid=fe800000000000000002c90300030001,service_id=5002c90300030000"

	l.Refused(Here, "srpd login "+spec+",pkey=8001", "partition 7fff, not 8001", "ibacm")
	if sent := Grep(since(), "request"); sent != "" {
		t.Errorf("a login went out in the wrong partition: %s", sent)
	}

	// Limited and full members are in one partition.
	load := l.StartLoad(l.Login(spec + ",pkey=ffff")[0])
	if got := since(); Grep(got, local[0].GID.String()) == "" || Grep(got, local[1].GID.String()) == "" {
		t.Errorf("not every port was tried:\n%s", got)
	}
	l.Target("target off; target on")
	l.Await("a new login", Patience, func() bool { return l.Status().Targets[0].Paths[0].Reconnects > 0 })
	if got := since(); Grep(got, local[0].GID.String()) != "" {
		t.Errorf("the port that worked was left:\n%s", got)
	}
	load.Finish()
	load.Verify(backingFile(0))
	l.LogOutAndStop()
}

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

// The rig models the kernel's MAD layer. A Soft-RoCE port has the real one, though with no subnet
// behind it.
func TestKernelMADDevice(t *testing.T) {
	l := Start(t, Local)
	l.Sh("ip link add mad0 type dummy; ip link set mad0 up; rdma link add rxemad type rxe netdev mad0")
	sysfs := ports.Sysfs("/sys")
	port, _ := sysfs.Find(transport.PortName{Device: "rxemad", Number: 1})
	port.SMLID = 1
	var clients [2]*subnet.Client
	for i := range clients {
		client, err := subnet.Open(sysfs, port, time.Second)
		l.Must(err)
		defer client.Close()
		clients[i] = client
		// Neither can reach a manager, but only the first may claim the port's reports.
		err = client.Subscribe(t.Context(), func(subnet.Notice) {})
		if err == nil || strings.Contains(err.Error(), "another program") != (i == 1) {
			t.Errorf("subscriber %d: %v", i, err)
		}
	}

	var events atomic.Int32
	watching := make(chan error, 1)
	ctx, stopWatching := context.WithCancel(t.Context())
	defer stopWatching()
	go func() { watching <- subnet.WatchPort(ctx, port.Port, func() { events.Add(1) }) }()
	l.Await("a port event", Patience, func() bool {
		l.Sh("ip link set mad0 down; ip link set mad0 up")
		return events.Load() > 0
	})
	select {
	case <-clients[0].Done():
		t.Error("the client failed while its adapter was there")
	default:
	}

	// Soft-RoCE, unlike Mellanox's drivers, cannot leave while a program has its events open.
	stopWatching()
	if err := <-watching; !errors.Is(err, context.Canceled) {
		t.Errorf("watching ended with %v", err)
	}
	l.Sh("rdma link delete rxemad; ip link delete mad0")
	select {
	case <-clients[0].Done():
	case <-time.After(Patience):
		t.Error("the client outlived its adapter")
	}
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
