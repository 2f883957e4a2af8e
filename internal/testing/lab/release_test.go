//go:build lab

package lab

import (
	"os"
	"syscall"
	"testing"

	"srpd/internal/control"
)

func TestNBDTakeoverFromEachRelease(t *testing.T) {
	l := Start(t, Local)
	for _, commit := range releases {
		l.Target("rm -f /dev/shm/lun0; target lun 0 16M")
		released := []string{"env", "PATH=" + releaseDir(commit) + ":" + os.Getenv("PATH")}
		l.StartDaemon(released...)
		device := l.Sh("$1/srpd login -q $2 2>/dev/null", releaseDir(commit), Spec)
		id := l.Device(device).ID

		// It is stopped in an outage, with a write that the target then loses.
		saved := Stamp(Buffer(Block), 0, 7)
		front := l.writeAndCutOff(device, saved)
		l.Stop(syscall.SIGTERM)
		l.Target("dd if=/dev/zero of=/dev/shm/lun0 bs=4k count=1 conv=notrunc; target on")
		l.StartDaemon()
		l.AwaitState(device, control.DeviceUp)
		l.expect(front, saved, 0)
		l.write(front, Buffer(Block), 0)
		l.Must(front.Sync())
		l.Must(front.Close())
		if d := l.Device(device); d.ID != id || d.Replays != 1 {
			t.Errorf("%s had the disk %s, and now it is %+v", commit, id, d)
		}
		l.LogOutAndStop()

		// It is killed under a load.
		l.StartDaemon(released...)
		load := l.StartLoad(l.Sh("$1/srpd login -q $2 2>/dev/null", releaseDir(commit), Spec))
		l.Stop(syscall.SIGKILL)
		l.StartDaemon()
		load.AwaitProgress()
		load.Finish()
		load.Verify(backingFile(0))
		l.LogOutAndStop()
		l.Target("target unlun 0")
	}
}
