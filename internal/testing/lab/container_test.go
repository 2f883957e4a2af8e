//go:build lab

package lab

import (
	"bufio"
	"context"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"go.uber.org/zap"

	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/export"
	"srpd/internal/export/blockdev"
)

// A blockdev.Host of a test's own starts this program as its agent.
func init() {
	if len(os.Args) == 2 && os.Args[1] == blockdev.AgentCommand {
		blockdev.RunAgent(os.Stdin, os.Stdout, nil)
		os.Exit(0)
	}
}

// inUse asks of a device what the daemon would.
func (l *Lab) inUse(device string) bool {
	l.Helper()
	ctx, cancel := context.WithTimeout(l.Context(), Patience)
	defer cancel()
	host := &blockdev.Host{Sysfs: "/sys", Log: zap.NewNop(), Names: blockdev.NamesDir(l.TempDir())}
	keeper, err := host.Keep(ctx, initiator.Info{}, export.Request{}, func() (o blockdev.Opened, err error) {
		o.Device, err = blockdev.Device{Name: filepath.Base(device), Sysfs: "/sys"}.Marked()
		return o, err
	})
	l.Must(err)
	open, err := keeper.InUse(ctx)
	l.Must(err)
	return open
}

// inContainer runs a script with a mount namespace of its own, where /mnt/disk and /mnt/part are a device
// and its first partition. The container lasts until end is called.
func (l *Lab) inContainer(device, script string) (end func()) {
	l.Helper()
	cmd := exec.Command("unshare", "--mount", "bash", "-ec", `mount -t tmpfs dev /mnt; sys=/sys/class/block/${0#/dev/}
		disk=$(<$sys/dev) part=$(<${sys}p1/dev); mknod /mnt/disk b ${disk/:/ }; mknod /mnt/part b ${part/:/ }
		hold() { echo ready; read -r || true; }; `+script, device)
	cmd.Stderr = os.Stdout
	stdin, err := cmd.StdinPipe()
	l.Must(err)
	stdout, err := cmd.StdoutPipe()
	l.Must(err)
	l.Must(cmd.Start())
	if _, err := bufio.NewReader(stdout).ReadString('\n'); err != nil {
		l.Fatalf("%s: %v", script, cmd.Wait())
	}
	return func() {
		l.Helper()
		l.Must(stdin.Close())
		_, _ = io.Copy(io.Discard, stdout)
		l.Must(cmd.Wait())
	}
}

func TestOpenDeviceIsFoundUnderAnyName(t *testing.T) {
	l := Start(t, Local)
	l.Target(`modprobe -a loop ext4; truncate -s 16M /dev/shm/lun0; echo 2048,8M | sfdisk -q /dev/shm/lun0
		mkfs.ext4 -q -F -E offset=1048576 /dev/shm/lun0 8M; target lun 0 16M`)
	device := l.Login(Spec)[0]
	for _, c := range []struct{ script, refusal string }{
		{`exec 3<>/mnt/disk; printf '%-4096s' KEPT | dd bs=4k seek=4000 iflag=fullblock status=none >&3; hold`, `open in process \d+ \(bash\)`},
		{`exec 3</mnt/part; hold`, `open in process`},
		{`loop=$(losetup -f --show /mnt/part); rm /mnt/part; hold; losetup -d $loop`, `open in loop\d`},
		{`mount --mkdir /mnt/part /mnt/fs; hold; umount /mnt/fs`, `mounted in another namespace`},
	} {
		end := l.inContainer(device, c.script)
		if !l.inUse(device) {
			t.Errorf("the device looks idle under %s", c.script)
		}
		l.Refused(Here, "srpd detach "+device+"; (($? != 6))", c.refusal)
		end()
	}

	file, err := os.Open(device)
	l.Must(err)
	mapping, err := syscall.Mmap(int(file.Fd()), 0, Block, syscall.PROT_READ, syscall.MAP_SHARED)
	l.Must(err)
	l.Must(file.Close())
	if !l.inUse(device) {
		t.Error("a device that is only mapped looks idle")
	}
	l.Must(syscall.Munmap(mapping))

	if l.inUse(device) {
		t.Error("an idle device looks open")
	}
	l.Sh("srpd detach $1; dd if=/dev/shm/lun0 bs=4k skip=4000 count=1 status=none | grep -q KEPT", device)
}

// ownDev gives a daemon a /dev as a container's: it has the nodes of its start, and no later one.
var ownDev = []string{"bash", "-ec", `mkdir -p /run/dev; mount -t tmpfs dev /run/dev; cp -ax /dev/. /run/dev; rm -f /run/dev/nbd*
	mount --move /run/dev /dev; exec "$@"`, "-"}

func TestDaemonWithADevOfItsOwn(t *testing.T) {
	l := Start(t, Local)
	l.Target("truncate -s 16M /dev/shm/lun0; echo , | sfdisk -q /dev/shm/lun0; target lun 0 16M; target protect 0 1")
	l.StartDaemon(append([]string{"unshare", "--mount"}, ownDev...)...)
	device := l.Login(Spec)[0]
	l.Sh("test -b $1p1 -a ! -e /proc/$2/root$1 -a $(blockdev --getro $1) = 1", device, l.PID())
	l.Refused(Here, "exec 3<"+device+"; srpd logout "+device, "open in process")
}

func TestContainerThatHoldsTheLastMountCanEnd(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 16M; mkfs.ext4 -qF /dev/shm/lun0; target lun 1 4M")
	devices := l.Login(Spec)
	device, idle := devices[0], devices[1]
	l.Sh("mount --mkdir $1 /run/fs0", device)
	l.Stop(syscall.SIGTERM)

	// The shell stays outside the mount namespace, as a container's runtime does.
	l.StartDaemon("unshare", "--pid", "--fork", "unshare", "--mount", "sh", "-ec", `mount -t proc proc /proc; exec "$@"`, "-")
	l.AwaitState(device, control.DeviceUp)
	l.AwaitState(idle, control.DeviceUp)
	l.Sh("echo kept >/run/fs0/file; umount /run/fs0")

	// It cannot see the host's processes, so it guesses nothing.
	l.Refused(Here, "srpd detach "+idle, "cannot tell whether .* is open", "PID namespace")
	if !overUblk() {
		l.Target("target grow 0 32M")
		l.Srpd("rescan")
		if warning := l.Device(device).Warning; !strings.Contains(warning, "PID namespace") || !strings.Contains(warning, "srpd detach") {
			t.Errorf("the warning about its size is %q", warning)
		}
	}

	container := l.daemon
	l.Sh("kill -KILL $(</proc/$1/task/$1/children)", l.PID())
	ended := func() bool {
		select {
		case <-container.exited:
			return true
		case <-time.After(time.Millisecond):
			return false
		}
	}
	if !strings.HasPrefix(l.Sh("uname -r"), "6.1.") { // There it ends once the next daemon serves.
		l.Await("the container to end", Patience, ended)
	}
	l.StartDaemon()
	l.Await("the container to end", Patience, ended)
	l.Sh("mount $1 /run/fs0; grep -q kept /run/fs0/file; umount /run/fs0", device)
}
