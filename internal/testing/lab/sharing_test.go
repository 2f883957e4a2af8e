//go:build lab

package lab

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"srpd/internal/control"
)

func TestHostThatWasCutOffSparesItsPeer(t *testing.T) {
	l := Start(t, LocalPair)
	l.Target("target lun 0 16M")
	l.Sh(`modprobe -a ib_srp sd_mod; echo -n "$1,initiator_ext=5" >/sys/class/infiniband_srp/srp-rxe1-1/add_target`, Spec1)
	defer l.Sh("for port in /sys/class/srp_remote_ports/*; do echo 1 >$port/delete; done; while [[ -b /dev/sda ]]; do sleep 0.1; done")
	l.Await("the other host's disk", Patience, func() bool { _, err := os.Stat("/dev/sda"); return err == nil })
	device, ours, theirs := l.Login(Spec)[0], Stamp(Buffer(Block), 0, 1), Stamp(Buffer(Block), 0, 2)
	peer := l.Open("/dev/sda", os.O_RDWR)
	defer peer.Close()

	front := l.writeAndCutOff(device, ours)
	l.write(peer, theirs, 0)
	l.Must(peer.Sync())
	l.Target("target on")
	l.Await("the read-back", Patience, func() bool { d := l.Device(device); return d.State == control.DeviceUp && d.MissingBytes > 0 })
	l.Stop(syscall.SIGTERM)
	l.Must(front.Close())
	l.StartDaemon()
	l.AwaitState(device, control.DeviceUp)
	l.Await("the write to be given up", Patience, func() bool { return l.Device(device).Lost })
	l.wantLoss(device)
	l.expect(peer, theirs, 0)
	l.Srpd("acknowledge", device)
}

func TestTwinsNeverShareAWrite(t *testing.T) {
	l := Start(t, LocalPair)
	for _, contents := range []string{"/dev/urandom", "/dev/zero"} {
		l.Target(`for n in 0 1; do head -c 1M $1 >/dev/shm/lun$n; SERIAL=a1 target lun $n 16M; done; target hide 0 1; target hide 1 0`, contents)
		device := l.Login(Spec)[0]
		l.Login(Spec1)
		front, buf := l.Open(device, os.O_RDWR), Buffer(Block)
		for offset := int64(2 << 20); offset < 2<<20+50*Block; offset += Block {
			l.write(front, Stamp(buf, offset, 1), offset)
		}
		l.Must(front.Sync())
		l.Must(front.Close())
		if out, err := Here("cmp -i 1M -n 15M /dev/zero /dev/shm/lun1"); err != nil {
			t.Fatalf("WRONG BYTES: the twin was written: %s", out)
		}
		if twin := l.Login(Spec1)[0]; twin == device || !strings.Contains(l.Device(twin).Twin, "vpd_unit_serial") {
			t.Fatalf("the twin is %s: %+v", twin, l.Device(twin))
		}
		l.LogOutAndStop()
		l.Target("target unlun '*'")
	}
}

func TestReloadMovesATargetUnderItsDevice(t *testing.T) {
	l := Start(t, LocalPair)
	const at = "[[target]]\nname = \"b\"\npaths = [%q]\n"
	l.Target("target lun 0 16M")
	l.Config = fmt.Sprintf(at, Spec)
	device := l.Login("b")[0]
	load := l.StartLoad(device)
	l.Must(os.WriteFile(configFile, fmt.Appendf(nil, at, Spec1), 0o644))
	l.Srpd("reload")
	if paths := l.Status().Targets[0].Paths; len(paths) != 1 || paths[0].Address != "198.51.100.1:5555" {
		t.Fatalf("the paths are %+v", paths)
	}
	load.AwaitProgress()
	load.Finish()
	load.Verify(backingFile(0))
}

func TestCleanRestartAndANewProductStringChangeNothing(t *testing.T) {
	l := Start(t, LocalPair)
	l.Target("target lun 0 16M")
	device := l.Login(Spec)[0]
	load := l.StartLoad(device)
	load.AwaitProgress()
	l.Stop(syscall.SIGTERM)
	l.Target("target alias 0")
	l.StartDaemon()
	load.AwaitProgress()
	load.Finish()
	load.Verify(backingFile(0))
	if resets := l.Sh("cat /sys/kernel/config/target/core/*/lun0/statistics/scsi_tgt_dev/resets"); resets != "0" || len(l.Status().Devices) != 1 {
		t.Errorf("%s resets, and %+v", resets, l.Status().Devices)
	}
}
