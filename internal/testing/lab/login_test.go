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

func (l *Lab) expectNothingLeft() {
	l.Helper()
	status := l.Status()
	state, _ := Here("grep -rl --exclude=events 000000fffe " + stateDir + " 2>/dev/null")
	if len(status.Targets)+len(status.Devices)+len(kernelDevices()) > 0 || state != "" {
		l.Errorf("a failed login left %+v, the devices %v and the state %q", status, kernelDevices(), state)
	}
}

func TestRefusedLogins(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 16M")
	l.Refused(Here, "srpd login "+Spec, "daemon")
	l.StartDaemon()
	l.Refused(Here, "setpriv --reuid 65534 --regid 65534 --clear-groups /proc/self/fd/3 login "+Spec+" 3<$(command -v srpd)", "root|sudo")
	l.Refused(Here, "srpd login "+strings.Replace(Spec, "ioc_guid=0", "ioc_guid=z", 1), "ioc_guid")
	l.Refused(Here, "srpd login "+strings.Replace(Spec, "id_ext=0", "id_ext=1", 1), "id_ext")
	l.Refused(Here, "srpd login "+strings.Replace(Spec, ":5555", ":5556", 1), "listen")
	l.Target("target off")
	l.Refused(Here, "srpd login "+Spec, "enabled")
	l.Target("target on")

	// The target has no ACL for this address of its own. Adding the name in the message must do.
	const other = targetID + ",dest=192.0.2.9:5555"
	l.Sh("ip address add 192.0.2.9/24 dev lab0")
	l.Refused(Here, "srpd login "+other, "ACL", `192\.0\.2\.9\b`, "0x[0-9a-f]{32}")
	l.expectNothingLeft()
	l.Target("cd /sys/kernel/config/target/srpt/*/tpgt_1; mkdir acls/192.0.2.9")
	out, _ := Here("srpd login " + other)
	if targets := l.Status().Targets; len(targets) != 1 || targets[0].State != control.TargetNoLUNs || targets[0].Hint == "" {
		t.Errorf("with an ACL that maps no LUN, login said:\n%s\nand the targets are %+v", out, targets)
	}
	l.LogOutAndStop()
	l.Target("rmdir /sys/kernel/config/target/srpt/*/tpgt_1/acls/192.0.2.9; ip address del 192.0.2.9/24 dev lab0")
}

func TestHostNotReady(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 16M")

	l.StartDaemon("prlimit", "--memlock=65536", "setpriv", "--bounding-set", "-ipc_lock")
	l.Refused(Here, "srpd login "+Spec, "memlock")
	l.expectNothingLeft()
	l.Stop(syscall.SIGTERM)

	l.Sh("rmmod nbd; mount -t tmpfs none /lib/modules")
	l.StartDaemon()
	l.Refused(Here, "srpd login "+Spec, "modprobe nbd")
	l.Refused(Here, "srpd doctor", "nbd")
	l.expectNothingLeft()
	l.Sh("umount /lib/modules; modprobe nbd")
	l.Login(Spec)
	l.Srpd("doctor")
	l.LogOutAndStop()

	l.arrange(Bare)
	l.StartDaemon()
	l.Refused(Here, "srpd login "+Spec, "no RDMA device")
	l.expectNothingLeft()
}

func TestRememberedLoginWaitsForAdapterAndTarget(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 16M")
	device := l.Login(Spec)[0]
	if again := l.Login(Spec); len(again) != 1 || again[0] != device {
		t.Errorf("logging in again printed %v, want %s", again, device)
	}
	l.Refused(Here, "timeout 30 srpd daemon", "already|another")
	data := Stamp(Buffer(Block), 0, 1)
	l.Must(overwrite(device, data))

	l.Refused(Here, "srpd release "+device, "srpd logout")
	l.Refused(Here, "srpd --socket /run/none release "+device, "another process is serving")

	// As after a reboot: the state file and nothing else. This is also the manual's way to
	// release a device without a daemon.
	l.Stop(syscall.SIGTERM)
	l.Srpd("release", device)
	l.Await("the device to go", Patience, func() bool { return len(kernelDevices()) == 0 })
	l.arrange(Bare)
	l.StartDaemon()
	l.Await("a failed attempt", Patience, func() bool { return l.Status().Targets[0].Paths[0].LastError != "" })
	l.arrange(Local)
	l.Target("target lun 0 16M")
	l.Await("the device to return", Patience, func() bool {
		devices := l.Status().Devices
		return len(devices) == 1 && devices[0].Path != ""
	})
	front := l.Open(l.Status().Devices[0].Path, os.O_RDONLY)
	defer front.Close()
	l.expect(front, data, 0)
}

func TestLUNChangesAreNoticed(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 32M; target lun 1 16M; target lun 2 16M")
	devices := l.Login(Spec)
	l.Sh("mkfs.ext4 -q $1; mount --mkdir $1 /run/fs0; truncate -s $2 /run/fs0/load", devices[0], LoadBytes)
	load := l.StartLoad("/run/fs0/load")

	// A kernel that cannot resize a ublk device leaves a warning.
	follows := func(bytes int64) bool {
		return l.number(sysBlock(devices[0], "size")) == bytes/512 || overUblk() && strings.Contains(l.Device(devices[0]).Warning, fmt.Sprint(bytes))
	}
	l.Target("target grow 0 64M; target protect 1 1; target unlun 2; target lun 3 16M")
	took := l.Await("LUN 0 to grow, 1 to be read-only, 2 to go and 3 to come", 2*Patience, func() bool {
		seen := map[string]control.Device{}
		for _, device := range l.Status().Devices {
			seen[device.Serial] = device
		}
		return follows(64<<20) && seen["lab-lun-1"].ReadOnly &&
			seen["lab-lun-2"].State != control.DeviceUp && seen["lab-lun-3"].Path != ""
	})
	t.Logf("noticed unaided after %v", took)
	if overwrite(devices[1], make([]byte, Block)) == nil {
		t.Errorf("%s took a write", devices[1])
	}

	l.Target("target grow 0 96M")
	l.Srpd("rescan")
	if got := l.Device(devices[0]).SizeBytes; got != 96<<20 {
		t.Errorf("after a rescan the disk has %d bytes, want 96 MiB", got)
	}
	l.Await("the device to grow again", Patience, func() bool { return follows(96 << 20) })
	l.Sh("resize2fs $1", devices[0])
	load.Finish()
	l.Sh("umount /run/fs0; e2fsck -fn $1", backingFile(0))
}
