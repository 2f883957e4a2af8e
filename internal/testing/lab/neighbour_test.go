//go:build lab

package lab

// What other programs of a host do to its block devices.

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"srpd/internal/control"
)

func TestNBDNeighbourUsesTheUsualDevices(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 16M")
	device := l.Login(Spec)[0]
	load := l.StartLoad(device)
	l.Sh(`truncate -s 1M /dev/shm/image; qemu-nbd -f raw -k /run/image.sock -c /dev/nbd0 /dev/shm/image &>/dev/null
		qemu-nbd -d /dev/nbd0; rm /dev/shm/image`)
	load.AwaitProgress()
	load.Finish()
	if d := l.Device(device); d.Warning != "" || device != "/dev/nbd1000" {
		t.Errorf("the device is %+v", d)
	}

	// One that names srpd's device does take it away.
	held := l.Open(device, os.O_RDONLY)
	l.Sh("qemu-nbd -d $1", device)
	var now control.Device
	l.Await("a new device", Patience, func() bool {
		now = l.Status().Devices[0]
		return now.Path != device
	})
	if !strings.Contains(now.Warning, device+" open has lost its disk") {
		t.Errorf("the warning is %q", now.Warning)
	}
	l.wantLogged(device + " open has lost its disk")
	l.Must(held.Close())
	load.Verify(now.Path)
	l.Srpd("rescan")
	if warning := l.Device(now.Path).Warning; warning != "" {
		t.Errorf("after a rescan the warning is %q", warning)
	}
}

func TestDeadDeviceHasNoLinks(t *testing.T) {
	l := Start(t, Local)
	l.startUdev()
	l.Target("truncate -s 16M /dev/shm/lun0; echo , | sfdisk -q /dev/shm/lun0; target lun 0 16M")
	l.Config = "[[lun]]\ntarget = \"a\"\nnumber = 0\nalias = \"db\"\n"
	dead := l.Login("--name", "a", Spec)[0]
	l.Sh("udevadm settle; test /dev/srpd/db-part1 -ef $1p1", dead)
	held := l.Open(dead+"p1", os.O_RDONLY)
	l.Sh("srpd detach --force db; udevadm settle; test ! -L /dev/srpd/db -a ! -L /dev/srpd/db-part1; srpd attach db")
	live := l.Status().Devices[0].Path
	l.Sh(`udevadm settle; [[ ! -e $1 ]] || udevadm trigger --settle $1 $1p1
		for link in /dev/srpd/db /dev/disk/by-id/{srpd1,wwn,scsi}-*; do [[ $link == *-part1 ]] || test $link -ef $2 -a $link-part1 -ef $2p1; done`, dead, live)
	l.Must(held.Close())

	// Its number is given out again.
	l.Await("the dead device to go", Patience, func() bool { return len(kernelDevices()) == 1 })
	l.Sh("udevadm settle; srpd detach db; srpd attach db; udevadm settle")
	l.Sh("test /dev/srpd/db -ef $1", l.Status().Devices[0].Path)
}

// Which of these wait for I/O, under a lock that readers need, depends on the kernel.
func TestQueueSettingsAreWrittenInAnOutage(t *testing.T) {
	l := Start(t, Local)
	settings := [][2]string{{"scheduler", "mq-deadline"}, {"nr_requests", "64"}, {"max_sectors_kb", "512"}, {"iostats", "0"}}
	l.Target("target luns 0 $1 4M", len(settings))
	devices := l.Login(Spec)
	l.Sh("modprobe mq-deadline || true")
	l.Target("target off")
	ended := make(chan error, 2*len(settings))
	for _, device := range devices {
		front := l.Open(device, os.O_RDONLY)
		go func() {
			_, err := front.ReadAt(Buffer(Block), 0)
			front.Close()
			ended <- err
		}()
		l.Await("a read to wait", Patience, func() bool { return l.Device(device).Queued > 0 })
	}
	for i, s := range settings {
		go func() { ended <- os.WriteFile(sysBlock(devices[i], "queue/"+s[0]), []byte(s[1]), 0) }()
	}
	l.Await("a writer to wait", Patience, func() bool {
		return l.Sh("grep -ls freeze_queue /proc/$1/task/*/stack || true", os.Getpid()) != ""
	})
	// Neither a daemon's start nor its end may wait for them.
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
		l.Stop(signal)
		l.StartDaemon()
		for _, device := range devices {
			l.AwaitState(device, control.DeviceHolding)
		}
	}
	l.Target("target on")
	for range cap(ended) {
		l.Must(l.outcome(ended))
	}
	if !overUblk() { // The index keeps them.
		l.Sh("for q in $1; do echo 1 >/sys/block/${q#/dev/}/queue/iostats; echo 128 >/sys/block/${q#/dev/}/queue/nr_requests; done", strings.Join(devices, " "))
	}
}

func TestListNamesThePathThatIsWriteProtected(t *testing.T) {
	l := Start(t, LocalPair)
	l.Target(`target lun 0 4M; ports=(/sys/kernel/config/target/srpt/*/tpgt_1)
		for file in ${ports[1]}/acls/*/lun_0/write_protect; do echo 1 >$file; done`)
	l.Login("--name", "a", Spec)
	l.Login("--name", "a", Spec1)
	if named := Grep(l.Srpd("list"), "write-protected"); !strings.Contains(named, "a/2 LUN 0") || strings.Contains(named, "a/1") {
		t.Errorf("list says %q", named)
	}
}

func TestTakeoverWithTooFewFiles(t *testing.T) {
	l := Start(t, Local)
	const luns = 12
	l.Target("target luns 0 $1 4M", luns)
	devices := l.Login(Spec + ",ch_count=1") // It would do without the others.
	var fronts []*os.File
	for _, device := range devices {
		fronts = append(fronts, l.Open(device, os.O_RDONLY))
	}
	before := kernelDevices()
	files, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", l.PID()))
	l.Must(err)
	l.Stop(syscall.SIGTERM)

	l.Spawn("prlimit", fmt.Sprint("--nofile=", len(files)-luns/2))
	l.Await("the daemon to run short", Patience, func() bool { return l.logged("too many open files") > 0 })
	time.Sleep(3 * time.Second) // It tries again.
	l.Stop(syscall.SIGKILL)
	if now := kernelDevices(); !slices.Equal(now, before) {
		t.Fatalf("the devices were %v, and are %v", before, now)
	}

	l.StartDaemon()
	read := make(chan error)
	for _, front := range fronts {
		go func() { _, err := front.ReadAt(Buffer(Block), 0); read <- err }()
		l.Must(l.outcome(read))
		l.Must(front.Close())
	}
}
