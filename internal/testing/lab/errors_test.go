//go:build lab

package lab

import (
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"srpd/internal/control"
)

const exclusive = "[defaults]\nsharing = \"exclusive\"\n"

func (l *Lab) wantLogged(words string) {
	l.Helper()
	l.Await("the log to say "+words, Patience, func() bool {
		log, err := os.ReadFile(daemonLog)
		l.Must(err)
		return strings.Contains(string(log), words)
	})
}

func (l *Lab) wantLoss(device string) {
	l.Helper()
	l.Refused(Here, "sync "+device, "Input/output error")
	if !l.Device(device).Lost {
		l.Fatal("the loss is not shown")
	}
}

func TestBadBlockFailsAloneAndAloud(t *testing.T) {
	l := Start(t, Local)
	const bad = 8 << 20
	m := l.AddMedium()
	table := []string{m.Sound(0, bad/512), m.Broken(bad/512, (bad+Block)/512), m.Sound((bad+Block)/512, mediumSectors)}
	l.Target("target disk 0 $1; FILE=$2 target lun 1 16M", m.Map("direct", table...), m.Map("cached", table...))
	devices := l.Login(Spec)
	direct, cached, buf := l.Open(devices[0], os.O_RDWR), l.Open(devices[1], os.O_RDWR), Buffer(Block)
	defer direct.Close()
	defer cached.Close()

	began := time.Now()
	if _, err := direct.ReadAt(buf, bad); err == nil {
		t.Fatal("the bad block was read")
	}
	l.Within("failure of the read", time.Since(began), 3*time.Second)
	l.wantLogged("block 16384")
	l.write(direct, Stamp(buf, 0, 1), 0)
	l.expect(direct, buf, 0)
	if d := l.Device(devices[0]); d.State != control.DeviceUp || d.IO["read"].Errors == 0 {
		t.Errorf("shown as %+v", d)
	}

	// The target's cache takes the write, and reports to one flush only that it cannot store it.
	if _, err := cached.WriteAt(buf, bad); err == nil || l.Device(devices[1]).Lost {
		t.Fatalf("a write that cannot be stored gave %v, and %+v", err, l.Device(devices[1]))
	}
	l.write(cached, buf, 0)
	l.Login("--sharing", "exclusive", Spec)
	l.write(cached, buf, bad)
	l.wantLoss(devices[1])
	l.Refused(Here, "srpd doctor", "may have lost writes")
	l.Srpd("acknowledge", devices[1])
	l.Must(cached.Sync())
}

func TestFullFilesystemUnderALUN(t *testing.T) {
	l := Start(t, Local)
	l.Sh("mkdir -p /run/small; mount -t tmpfs -o size=1m small /run/small")
	l.Undo("umount /run/small")
	l.Target("FILE=/run/small/lun target lun 0 16M")
	device := l.Login(Spec)[0]
	front, buf := l.Open(device, os.O_RDWR), Buffer(1<<20)
	defer front.Close()
	l.write(front, Stamp(buf, 0, 1), 0)

	began := time.Now()
	if _, err := front.WriteAt(Buffer(Block), 2<<20); err == nil {
		t.Fatal("a write past the end of the space succeeded")
	}
	l.Within("failure of the write", time.Since(began), 3*time.Second)
	l.wantLogged("block 4096")
	l.Must(front.Sync())
	l.expect(front, buf, 0)
	l.Sh("mount -o remount,size=4m /run/small")
	l.write(front, buf, 2<<20)
}

func TestLossOutlivesItsUsersAndAKill(t *testing.T) {
	l := Start(t, Local)
	l.Config = exclusive + "hold = \"2s\"\n"
	l.Target("target lun 0 16M")
	device := l.Login(Spec)[0]
	writer := l.writeAndCutOff(device, Buffer(Block))
	l.AwaitState(device, control.DeviceFailing)
	l.Target("target on")
	l.AwaitState(device, control.DeviceUp)
	l.wantLoss(device)
	l.Stop(syscall.SIGKILL)
	l.StartDaemon()
	l.AwaitState(device, control.DeviceUp)
	if writer.Sync() == nil {
		t.Fatal("the writer's flush succeeded")
	}
	l.Must(writer.Close())
	l.wantLoss(device)
	l.Srpd("acknowledge", device)
	l.Sh("sync $1", device)
}

// writeAndCutOff writes at offset 0, and turns port 0 off before srpd's own flush. The device stays open.
func (l *Lab) writeAndCutOff(device string, data []byte) *os.File {
	l.Helper()
	front, enable := l.Open(device, os.O_RDWR), l.Sh("ls /sys/kernel/config/target/srpt/*/tpgt_1/enable | head -1")
	for range 5 {
		l.write(front, data, 0)
		l.Must(os.WriteFile(enable, []byte("0"), 0))
		if l.Device(device).UnflushedBytes > 0 {
			return front
		}
		l.Target("target on") // The guest was paused for the second that the flush waits.
	}
	l.Fatal("srpd's own flush always came first")
	return nil
}

func TestLossIsRecordedInAFullStateFolder(t *testing.T) {
	l := Start(t, Local)
	l.Config = exclusive
	l.Sh("mkdir -p $1; mount -t tmpfs -o size=64k state $1", stateDir)
	l.Target("target lun 0 16M")
	device := l.Login(Spec)[0]
	l.Sh("cat /dev/zero >$1/filler 2>/dev/null || true", stateDir)
	writer := l.writeAndCutOff(device, Stamp(Buffer(Block), 0, 1))
	l.Stop(syscall.SIGTERM)
	l.Sh("rm -r /run/srpd/control-disks") // With the write.
	l.Target("target on")
	l.StartDaemon()
	l.AwaitState(device, control.DeviceUp)
	l.wantLoss(device)
	l.Srpd("acknowledge", device)
	l.Must(writer.Close())
	l.Sh("rm $1/filler", stateDir)
	l.Stop(syscall.SIGTERM)
	l.Sh("cp -a $1 /run/state; umount $1; rmdir $1; mv /run/state $1", stateDir)
	l.StartDaemon()
	l.AwaitState(device, control.DeviceUp)
}

func TestDeadHeadIsRestedAndComesBack(t *testing.T) {
	l := Start(t, LocalPair)
	m := l.AddMedium()
	l.Target(`SERIAL=a1 target disk 0 $1; SERIAL=a1 target disk 1 $2; target hide 0 1; target hide 1 0; target alua 0 0 0; target alua 1 1 1`,
		m.Map("head0", m.Sound(0, mediumSectors)), m.Map("head1", m.Sound(0, mediumSectors)))
	device := l.Login("--name", "pair", Spec)[0]
	l.Login("--name", "pair", Spec1)
	load := l.StartLoad(device)
	load.AwaitProgress()
	preferredIs := func(state string) func() bool {
		return func() bool { load.MustBeClean(); return l.Device(device).Paths[0].State == state }
	}
	m.Map("head0", m.Broken(0, mediumSectors))
	l.Await("the dead head to rest", Patience, preferredIs("resting"))
	load.AwaitProgress()
	m.Map("head0", m.Sound(0, mediumSectors))
	l.Await("the head to come back", Patience, preferredIs("up"))
	load.Finish()
}

func TestFlappingSpareDoesNotVoidASlowFlush(t *testing.T) {
	l := Start(t, LocalPair)
	l.Config = exclusive + "path_policy = \"failover\"\n"
	m := l.AddMedium()
	l.Target("target disk 0 $1", m.Map("slow", m.SlowFlushes(2500)))
	device := l.twoPaths()
	front := l.Open(device, os.O_RDWR)
	defer front.Close()
	l.write(front, Buffer(Block), 0)
	flushed := make(chan error, 1)
	go func() { flushed <- front.Sync() }()
	l.Await("the flush", Patience, func() bool {
		l.Target("target off 1; target on 1; sleep 0.5")
		return len(flushed) > 0
	})
	l.Must(<-flushed)
	if d := l.Device(device); d.Replays > 0 || d.Paths[0].Fences > 0 {
		t.Errorf("the spare cost a replay or a reset: %+v", d)
	}
	m.Map("slow", m.Sound(0, mediumSectors))
}
