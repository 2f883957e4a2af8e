//go:build lab

package lab

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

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

	front := l.Open(device, os.O_RDWR)
	defer front.Close()
	for name, fault := range map[string][2]string{
		"an outage": {"target off", "target on"}, "a reset": {":", "sg_reset -N -d /dev/sda"},
	} {
		l.write(front, ours, 0)
		l.Target(fault[0])
		l.write(peer, theirs, 0)
		l.Target(fault[1])
		l.write(front, ours, Block)
		l.Must(front.Sync())
		t.Log("after", name)
		l.expect(front, theirs, 0)
	}

	// A kill at rest resets nothing.
	l.Stop(syscall.SIGKILL)
	l.StartDaemon()
	l.write(front, ours, Block)
	if d := l.Device(device); d.Paths[0].Fences > 0 || d.Lost {
		t.Errorf("got %+v", d)
	}
}

func TestCloneWaitsForTheOperator(t *testing.T) {
	l := Start(t, LocalPair)
	l.Target(`for n in 0 1; do SERIAL=a1 target lun $n 16M; done; target hide 0 1; target hide 1 0`)
	device := l.Login(Spec)[0]
	front, buf := l.Open(device, os.O_RDWR), Stamp(Buffer(Block), 0, 1)
	defer front.Close()
	l.Srpd("login", "--name", "copy", Spec1)
	for _, command := range []string{"list", "doctor"} {
		if out := l.Sh("srpd $1 || true", command); Grep(Grep(out, "srpd accept "+device+" copy/1:1"), "srpd attach copy/1:1") == "" {
			t.Errorf("%s does not give both commands:\n%s", command, out)
		}
	}

	l.Target("target off 0")
	written := make(chan error, 1)
	go func() { _, err := front.WriteAt(buf, 0); written <- err }()
	time.Sleep(3 * time.Second) // Time for an initiator that guesses to go wrong.
	l.Target("target on 0")
	l.Must(l.receive("the write", written))
	if out, err := Here("cmp -n 16M /dev/zero /dev/shm/lun1"); err != nil {
		t.Fatalf("WRONG BYTES: the clone was written: %s", out)
	}
	l.Srpd("attach", "copy/1:1")
	if all := l.Status().Devices; len(all) != 2 || !strings.Contains(all[1].Twin, "vpd_unit_serial") {
		t.Fatalf("got %+v", all)
	}
}

func TestOtherDiskUnderTheOldSerialIsNeverWritten(t *testing.T) {
	l := Start(t, Local)
	l.Target("for f in lun0 lun-other; do head -c 8M /dev/urandom >/dev/shm/$f; done; cp /dev/shm/lun-other /dev/shm/lun-copy; target lun 0 8M")
	device := l.Login(Spec)[0]
	front := l.Open(device, os.O_RDWR)
	defer front.Close()
	l.Stop(syscall.SIGKILL)
	l.Target("target unlun 0; FILE=/dev/shm/lun-other target lun 0 8M")
	written := make(chan error, 1)
	go func() { _, err := front.WriteAt(Buffer(Block), 0); written <- err }()
	l.StartDaemon()
	l.wantLogged("none of the data")
	l.Target("cmp /dev/shm/lun-other /dev/shm/lun-copy; target unlun 0; target lun 0 8M")
	l.Must(l.receive("the write", written))
}

func TestUnusedLUNThatIsUnmappedStallsNoScan(t *testing.T) {
	l := Start(t, Local)
	l.Target("target luns 0 2 8M")
	device := l.Login(Spec)[1]
	l.Target("target unlun 1")
	l.AwaitState(device, control.DeviceFailing)
	l.Refused(Here, "dd if="+device+" of=/dev/null count=1", "Input/output error")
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
