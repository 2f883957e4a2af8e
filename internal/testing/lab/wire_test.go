//go:build lab

package lab

import (
	"fmt"
	"os"
	"syscall"
	"testing"
	"time"

	"srpd/internal/control"
)

func TestWireGoesSilent(t *testing.T) {
	l := Start(t, Remote)
	l.Target("target lun 0 16M")
	device := l.Login(Spec)[0]
	load := l.StartLoad(device)
	restore := l.Silence(0)
	l.AwaitState(device, control.DeviceHolding)
	time.Sleep(Pick(3*time.Second, time.Minute))
	restore()
	t.Logf("I/O returned %v after the wire", load.AwaitProgress())
	load.Finish()
}

func TestAdapterRemoval(t *testing.T) {
	l := Start(t, Remote)
	l.Target("target lun 0 16M")
	device := l.Login(Spec)[0]
	load := l.StartLoad(device)
	// The kernel finishes a removal only once srpd has let go of the adapter.
	removed := make(chan error, 1)
	go func() { _, err := Here("rdma link delete rxe0"); removed <- err }()
	l.Must(l.receive("the removal of the adapter", removed))
	l.AwaitState(device, control.DeviceHolding)
	l.Sh("rdma link add rxe0 type rxe netdev eth0")
	load.AwaitProgress()
	load.Finish()
}

func TestTargetLosesPowerAndCache(t *testing.T) {
	l := Start(t, Remote)
	// The target's page cache is its write cache, and here only a flush empties it.
	const export = "sysctl -q vm.dirty_writeback_centisecs=0; FILE=/dev/vda target lun 0 512M"
	l.Target(export)
	device := l.Login(Spec)[0]
	load := l.StartLoad(device)
	for _, sharing := range []string{"shared", "exclusive"} {
		if !*useKernel {
			l.Login("--sharing", sharing, Spec)
		}
		time.Sleep(time.Second)
		l.KillPeer()
		if sharing == "exclusive" && !*useKernel { // Only the next daemon can replay what this one kept.
			l.Stop(syscall.SIGKILL)
			l.StartDaemon()
		}
		l.BootTarget()
		l.Target(export)
		load.AwaitProgress()
	}
	load.Finish()
}

// twoPaths logs in over both wires.
func (l *Lab) twoPaths() (device string) {
	l.Helper()
	device = l.Login(Spec)[0]
	if second := l.Login(Spec1); len(second) != 1 || second[0] != device {
		l.Fatalf("the second path gave %v, want %s", second, device)
	}
	return device
}

// awaitTraffic waits until just the wanted wires carry the load's writes, going by the kernel's
// own counters. Probes are too small to count.
func (l *Lab) awaitTraffic(load *Load, want ...bool) {
	l.Helper()
	sent := func(wire int) int64 { return l.number(fmt.Sprintf("/sys/class/net/eth%d/statistics/tx_bytes", wire)) }
	l.Await(fmt.Sprintf("the wires to carry I/O as %v", want), Patience, func() bool {
		before := []int64{sent(0), sent(1)}
		for range 5 {
			load.AwaitProgress()
		}
		return (sent(0)-before[0] > Block) == want[0] && (sent(1)-before[1] > Block) == want[1]
	})
}

func TestMultipathFailover(t *testing.T) {
	l := Start(t, Remote)
	l.Target("target lun 0 16M")
	device := l.twoPaths()
	load := l.StartLoad(device)
	l.awaitTraffic(load, true, true)

	for wire := range 2 {
		load.TakeStall()
		restore := l.Silence(wire)
		l.AwaitState(device, control.DeviceDegraded)
		load.AwaitProgress()
		l.Within(fmt.Sprintf("stall with wire %d silent", wire), load.TakeStall(), 5*time.Second)
		if wire == 0 {
			l.Stop(syscall.SIGKILL)
			l.StartDaemon()
			load.AwaitProgress()
			l.Within("stall over a kill with one path down", load.TakeStall(), 5*time.Second)
		}
		restore()
		l.awaitTraffic(load, true, true)
		l.AwaitState(device, control.DeviceUp)
	}

	l.Target("target off 0; target off 1")
	l.AwaitState(device, control.DeviceHolding)
	l.Target("target on 1")
	l.awaitTraffic(load, false, true)
	l.Target("target on 0")
	load.Finish()
}

func TestMultipathFollowsALUAAndTheOperator(t *testing.T) {
	l := Start(t, Remote)
	const optimized, nonOptimized, standby, unavailable, transitioning = 0, 1, 2, 3, 15
	l.Target("target lun 0 16M; target alua 0 0 0; target alua 1 0 0")
	device := l.twoPaths()
	load := l.StartLoad(device)
	for _, step := range []struct {
		port0, port1 int
		want         []bool
	}{
		{optimized, nonOptimized, []bool{true, false}},
		{nonOptimized, optimized, []bool{false, true}},
		{nonOptimized, standby, []bool{true, false}},
		{transitioning, transitioning, nil},
		{unavailable, optimized, []bool{false, true}},
		{optimized, optimized, []bool{true, true}},
	} {
		l.Target("target alua 0 0 $1; target alua 1 0 $2", step.port0, step.port1)
		if step.want == nil {
			l.AwaitState(device, control.DeviceHolding)
		} else {
			l.awaitTraffic(load, step.want...)
		}
	}

	var first string
	for _, target := range l.Status().Targets {
		for _, path := range target.Paths {
			if path.Address == "192.0.2.1:5555" {
				first = path.Name
			}
		}
	}
	l.Srpd("path", "down", first)
	l.awaitTraffic(load, false, true)
	l.Srpd("path", "up", first)
	l.awaitTraffic(load, true, true)
	load.Finish()
}

func TestWritingMoreThanMemory(t *testing.T) {
	l := Start(t, Serving)
	const memoryMiB = 256
	writtenMiB := Pick(2, 4) * memoryMiB
	l.Target("target lun 0 $1M", writtenMiB+8)
	l.askHost("new-disk")
	l.BootPeer(fmt.Sprintf("boot %dM", memoryMiB))
	defer l.KillPeer()

	// The odd size keeps a misplaced request from matching.
	sample := Stamp(make([]byte, 1<<20+Block), 0, 1)
	l.Must(os.WriteFile(outDir+"/sample", sample, 0o644))
	l.On(Peer, `modprobe -a crc32_generic rdma_rxe rdma_ucm nbd
		[[ $3 != ublk ]] || modprobe ublk_drv
		dmesg -n 7 # So that a failure shows what the OOM killer saw.
		ip link set eth0 address 02:00:00:00:00:02 mtu 9000 up
		ip address add 192.0.2.2/24 dev eth0
		# Unlike an adapter, Soft-RoCE allocates each packet, and crawls once it has lost some.
		sysctl -q vm.min_free_kbytes=16384
		tc qdisc replace dev eth0 root pfifo limit 20000
		rdma link add rxe0 type rxe netdev eth0
		srpd daemon &>/dev/console &
		until srpd list &>/dev/null; do kill -0 $!; sleep 0.2; done
		device=$(srpd login -q --export $3 $1)
		cp $SRPD_LAB_WORK/out/sample /run
		cat $(yes /run/sample | head -$2) >$device
		sync $device
		srpd logout $device
		if dmesg | grep -E 'Out of memory|I/O error|blocked for more than'; then exit 1; fi`, Spec, writtenMiB, *exports)

	back, err := os.Open(backingFile(0))
	l.Must(err)
	defer back.Close()
	for i := range writtenMiB {
		l.expect(back, sample, int64(i*len(sample)))
	}
}
