//go:build lab

package lab

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

func TestKillsUnderMountedFilesystems(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 64M 512; target lun 1 320M 4096")
	if overUblk() {
		l.Config = "io_threads = 2" // One device on the engine's loop, and one on a front loop.
	}
	devices := l.Login(Spec)
	l.Sh(`mkfs.ext4 -q $1; TEST_DIR=1 TEST_DEV=1 QA_CHECK_FS=1 mkfs.xfs -q -l size=8m $2
		mount --mkdir $1 /run/fs0; mount --mkdir $2 /run/fs1
		truncate -s $3 /run/fs{0,1}/load`, devices[0], devices[1], LoadBytes)
	loads := []*Load{l.StartLoad("/run/fs0/load"), l.StartLoad("/run/fs1/load")}
	resumed := func() {
		t.Helper()
		for _, load := range loads {
			load.AwaitProgress()
		}
	}
	random := rand.New(rand.NewPCG(1, 2))
	pause := func(limit time.Duration) { time.Sleep(time.Duration(random.Int64N(int64(limit)))) }
	signals := []syscall.Signal{syscall.SIGKILL, syscall.SIGKILL, syscall.SIGTERM}

	finishFio := l.StartFio("/run/fs0", "/run/fs1")
	kills := Pick(3, 200)
	for i := range kills {
		pause(500 * time.Millisecond)
		l.Stop(signals[i%len(signals)])
		l.Spawn()
		resumed()
	}
	stall := max(finishFio(), loads[0].TakeStall(), loads[1].TakeStall())
	l.Within(fmt.Sprintf("worst stall in %d kills and stops", kills), stall, 5*time.Second)

	finishFio = l.StartFio("/run/fs0", "/run/fs1")
	for range Pick(2, 20) { // During a takeover.
		l.Stop(syscall.SIGKILL)
		l.StartDaemon()
		pause(600 * time.Millisecond)
		l.Stop(syscall.SIGKILL)
		l.Spawn()
		resumed()
	}
	for i := range Pick(2, 6) { // During an outage.
		l.Target("target off")
		pause(Pick(time.Second, 6*time.Second))
		l.Stop(signals[1+i%2])
		l.StartDaemon()
		pause(2 * time.Second)
		l.Target("target on")
		resumed()
	}
	// A shutdown's sweep of signals does this.
	l.Sh("kill -STOP $1; sleep 2.5; kill -CONT $1", l.PID())
	resumed()
	finishFio()

	for _, load := range loads {
		load.Finish()
	}
	l.Sh("umount /run/fs0 /run/fs1; e2fsck -fn $1; xfs_repair -n -P $2", devices[0], devices[1])
	if stuck := l.Sh("grep -ls '^State:.*D' /proc/[0-9]*/task/*/status | while read -r f; do sleep 1; grep -s '^State:.*D' $f -l || true; done || true"); stuck != "" {
		t.Errorf("stuck processes: %s", stuck)
	}
	if errors := Grep(KernelLog(), "I/O error", "EXT4-fs error", "Corruption"); errors != "" {
		t.Errorf("the kernel saw errors:\n%s", errors)
	}
}

func TestSafeFromReclaim(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 16M")
	l.StartLoad(l.Login(Spec)[0]).Finish()

	const ioFlusher = 0x00080000 | 0x00100000 // PF_MEMALLOC_NOIO and PF_LOCAL_THROTTLE.
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/stat", l.PID()))
	if len(threads) < 2 {
		t.Fatalf("the daemon's threads are %v", threads)
	}
	for _, thread := range threads {
		stat, err := os.ReadFile(thread)
		l.Must(err)
		_, fields, _ := strings.Cut(string(stat), ") ")
		flags, err := strconv.ParseUint(strings.Fields(fields)[6], 10, 64)
		l.Must(err)
		if flags&ioFlusher != ioFlusher {
			t.Errorf("%s: flags %#x lack IO_FLUSHER", thread, flags)
		}
	}
	if got := l.number(fmt.Sprintf("/proc/%d/oom_score_adj", l.PID())); got != -1000 {
		t.Errorf("oom_score_adj is %d, want -1000", got)
	}
	if locked := l.Sh("awk '/VmLck/ { print $2 }' /proc/$1/status", l.PID()); locked == "0" {
		t.Error("the daemon has no locked memory")
	}

	// Without the privileges for all that, it warns and works.
	l.LogOutAndStop()
	l.Must(os.Remove(daemonLog))
	l.StartDaemon("setpriv", "--bounding-set", "-sys_resource")
	l.Must(overwrite(l.Login(Spec)[0], make([]byte, Block)))
	l.Sh("grep CAP_SYS_RESOURCE $1", daemonLog)
}
