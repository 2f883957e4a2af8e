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

func TestAScriptCanTellWhatBecameOfADevice(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 16M")
	device := l.Login(Spec)[0]

	// Linux 6.12 cannot resize a ublk device.
	l.Target("target grow 0 32M")
	l.Srpd("rescan")
	l.Await("list to give the device's size", Patience, func() bool {
		d := l.Device(device)
		return d.SizeBytes == l.number(sysBlock(device, "size"))*512 && max(d.SizeBytes, d.LUNSizeBytes) == 32<<20
	})

	user := l.Open(device, os.O_RDONLY)
	l.Stop(syscall.SIGTERM)
	l.wantExit(2, "srpd health", "I/O waits on 1 of its exports")
	for _, want := range []string{"true", "false"} {
		if said := l.Srpd("release", "--json", device); !strings.Contains(said, `"modified": `+want) {
			t.Errorf("release said %s, want %s", said, want)
		}
	}
	l.Must(user.Close())
	l.Await("the device to go", Patience, func() bool { return len(kernelDevices()) == 0 })
	l.wantExit(0, "srpd release "+device, "released already")
	l.wantExit(1, "srpd health", "not running")
	l.StartDaemon()
	l.Srpd("wait")
	if d := l.Status().Devices[0]; d.State != control.DeviceUp || d.SizeBytes != 32<<20 {
		t.Errorf("after the wait the device is %+v", d)
	}
}

// The steps are those of docs/devices.md.
func TestAMirrorTakesItsLegBack(t *testing.T) {
	l := Start(t, LocalPair)
	l.Config = "[defaults]\nsharing = \"exclusive\"\n[[lun]]\ntarget = \"b\"\nnumber = 1\nhold = \"2s\"\n" +
		fmt.Sprintf("[[target]]\nname = \"a\"\npaths = [%q]\nluns = [0]\n[[target]]\nname = \"b\"\npaths = [%q]\nluns = [1]\n", Spec, Spec1)
	l.Target("target lun 0 24M; target lun 1 24M")
	stays, leaves := l.Login("a")[0], l.Login("b")[0]
	const mdadm, write = "MDADM_NO_UDEV=1 mdadm ", "dd if=/dev/urandom of=/dev/md0 bs=4k count=1 oflag=direct status=none "
	l.Sh("modprobe raid1; "+mdadm+"--create -q --run /dev/md0 -l1 -n2 --assume-clean --bitmap=internal $1 $2", stays, leaves)
	// The port goes before an idle flush can cover the write, which makes that a loss.
	l.Sh("ports=(/sys/kernel/config/target/srpt/*/tpgt_1); " + write + "; echo 0 >${ports[1]}/enable; " + write + "seek=1 conv=fsync; grep -F '(F)' /proc/mdstat")
	l.Target("target on 1")
	l.Srpd("wait", leaves)
	t.Logf("it has a loss: %v", l.Device(leaves).Lost)

	l.Srpd("acknowledge", leaves)
	l.Sh(mdadm+"/dev/md0 --remove $1; "+mdadm+"--zero-superblock $1; "+mdadm+"/dev/md0 --add $1", leaves)
	l.Await("the mirror to be whole", Patience, func() bool { return strings.Contains(l.Sh("cat /proc/mdstat"), "[UU]") })
	l.Sh(write + "seek=2 conv=fsync; grep -F '[UU]' /proc/mdstat; offset=$(($(</sys/block/md0/md/rd0/offset) * 512))\n" +
		mdadm + "--stop /dev/md0; cmp -i $offset /dev/shm/lun0 /dev/shm/lun1")
}
