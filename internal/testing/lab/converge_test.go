//go:build lab

package lab

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
)

// helpers finds the daemon's child processes by the name that it gives them.
func helpers(name string) (pids []int) {
	files, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, file := range files {
		if line, _ := os.ReadFile(file); strings.HasPrefix(string(line), name+"\x00") {
			pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(file)))
			pids = append(pids, pid)
		}
	}
	return pids
}

func TestDevicesConverge(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 16M; target lun 1 16M; target lun 2 16M; target protect 0 1")
	devices := l.Login(Spec)
	awaitFlags := func(want string) {
		t.Helper()
		l.Await("the read-only flags "+want, Patience, func() bool {
			got := ""
			for _, device := range devices {
				got += strconv.FormatInt(l.number(sysBlock(device, "ro")), 10)
			}
			return got == want
		})
	}
	awaitFlags("100")

	// Two LUNs change with no daemon, and the first helper of the next one dies.
	l.Stop(syscall.SIGTERM)
	l.Target("target protect 0 0; target protect 1 1")
	l.Sh("blockdev --setro $1", devices[2])
	l.Await("the last daemon's helper to end", Patience, func() bool { return len(helpers("srpd-agent")) == 0 })
	// The helper waits to read this device's number, which it does before it opens one.
	l.Sh("mkfifo /run/fifo; mount --bind /run/fifo $1", sysBlock(devices[1], "dev"))
	l.StartDaemon()
	awaitFlags("001")
	var agents []int
	l.Await("a helper to wait", Patience, func() bool {
		agents = helpers("srpd-agent")
		return len(agents) == 1 && l.Sh("cat /proc/$1/task/*/wchan | grep -c 'wait_for_partner\\|fifo_open' || true", agents[0]) != "0"
	})
	l.Sh("umount -l $1; rm /run/fifo; kill -KILL $2", sysBlock(devices[1], "dev"), agents[0])
	awaitFlags("011")
	if got := l.Device(devices[2]).Warning; !strings.Contains(got, "--setrw") {
		t.Errorf("the warning about an administrator's flag is %q", got)
	}
	l.Sh("blockdev --setrw $1 $2", devices[1], devices[2])
	awaitFlags("010")

	// With the state lost, the devices are named until a login takes them over.
	l.Stop(syscall.SIGKILL)
	l.Must(os.RemoveAll(stateDir))
	l.StartDaemon()
	if got := l.Status().Unserved; len(got) != len(devices) {
		t.Errorf("unserved: %v", got)
	}
	l.Login(Spec)
	if got := l.Status().Unserved; len(got) > 0 {
		t.Errorf("unserved after a login: %v", got)
	}
	l.Must(overwrite(devices[0], make([]byte, Block)))
}
