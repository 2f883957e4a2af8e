//go:build lab

package lab

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/export/ublkdev/ublk"
)

func TestUblkIsRefusedWithTheCause(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 16M")
	l.Config = "[defaults]\nexport = 'ublk'\n"
	l.StartDaemon()
	for _, c := range []struct{ cause, cure, message string }{
		{"rmmod ublk_drv", "modprobe ublk_drv", "modprobe ublk_drv"},
		{"sysctl -q kernel.io_uring_disabled=2", "sysctl -q kernel.io_uring_disabled=0", "io_uring_disabled"},
	} {
		l.Await(c.cause, Patience, func() bool { _, err := Here(c.cause); return err == nil })
		l.Refused(Here, "srpd login "+Spec, c.message)
		l.Refused(Here, "srpd doctor --config "+configFile, c.message)
		l.expectNothingLeft()
		l.Sh(c.cure)
	}
}

func TestUblkGeometryGrowthAndKind(t *testing.T) {
	l := Start(t, Local)
	// A disk with small logical blocks on large physical ones.
	l.Sh("modprobe -a sd_mod; modprobe scsi_debug dev_size_mb=16 physblk_exp=3 lbpu=1 unmap_granularity=128 unmap_alignment=8")
	l.Undo("rmmod scsi_debug")
	l.Target(`until disk=$(ls /sys/bus/pseudo/drivers/scsi_debug/adapter0/host*/target*/*/block 2>/dev/null) && [[ -b /dev/$disk ]]; do sleep 0.1; done
		UNMAP=1 target disk 0 /dev/$disk; target lun 1 16M`)
	l.Config = "# Filled in below."
	devices := l.Login(Spec)
	for file, want := range map[string]int64{
		"queue/logical_block_size": 512, "queue/physical_block_size": 4096, "queue/discard_granularity": 64 << 10, "discard_alignment": 4096,
	} {
		if got := l.number(sysBlock(devices[0], file)); got != want {
			t.Errorf("%s is %d, want %d", file, got, want)
		}
	}

	l.Must(os.WriteFile(configFile, []byte("[[lun]]\nwwid = '"+l.Device(devices[1]).WWID+"'\nexport = 'device'"), 0o644))
	l.Srpd("reload")
	l.Stop(syscall.SIGKILL)
	l.Config = l.Sh("cat $1", configFile)
	l.Sh("sysctl -q kernel.io_uring_disabled=2") // The daemon then cannot see that the device is there.
	l.StartDaemon()
	l.Await("both disks to fail", Patience, func() bool { return strings.Count(l.Srpd("list"), "io_uring_disabled") == 2 })
	l.Sh("sysctl -q kernel.io_uring_disabled=0")
	l.AwaitState(devices[0], control.DeviceUp)
	l.AwaitState(devices[1], control.DeviceUp)
	if got := kernelDevices(); len(got) != 2 || l.Device(devices[1]).Export != "ublk" {
		t.Errorf("the kind of export changed under a live device: %v", got)
	}
	l.Must(os.WriteFile(configFile, nil, 0o644))
	l.Srpd("reload")

	l.Target("target grow 1 32M")
	l.Srpd("rescan")
	if d := l.Device(devices[1]); strings.HasPrefix(l.Sh("uname -r"), "6.12.") { // It cannot resize one.
		if !strings.Contains(l.Srpd("list"), "srpd detach "+d.ID) {
			t.Fatalf("list does not say what to do: %+v", d)
		}
		l.Srpd("detach", d.ID)
		l.Srpd("attach", d.ID)
	}
	if d := l.Status().Devices[1]; l.number(sysBlock(d.Path, "size")) != 32<<20/512 || d.Warning != "" {
		t.Errorf("the device has not grown: %+v", d)
	}
}

func TestUblkPartitionsAndLinksFollowTheTable(t *testing.T) {
	l := Start(t, Local)
	l.startUdev()
	l.Target(`truncate -s 16M /dev/shm/lun0; printf 'label: gpt\n,4M\n,4M\n' | sfdisk -q /dev/shm/lun0
		mkfs.ext4 -q -F -L first -E offset=1048576 /dev/shm/lun0 4M; target lun 0 16M`)
	device := l.Login(Spec)[0]
	l.Sh(`udevadm settle; link=/dev/disk/by-id/$(srpd ublk id $1)
		test $link -ef $1 -a $link-part2 -ef $1p2 -a /dev/disk/by-label/first -ef $1p1 -a /dev/disk/by-id/wwn-*-part1 -ef $1p1
		mount --mkdir UUID=$(blkid -o value -s UUID $1p1) /run/fs0`, device)
	if strings.HasPrefix(l.Sh("uname -r"), "6.12.") { // It never reads the table, so srpd changes what it can.
		l.Sh("sfdisk -q --no-reread --no-tell-kernel --delete $1 2", device)
		l.Await("the partition to go", Patience, func() bool { _, err := os.Stat(device + "p2"); return err != nil })
		l.Sh("echo ,2M | sfdisk -q --no-reread --no-tell-kernel -N 1 $1", device)
	} else {
		l.Sh("umount /run/fs0; sfdisk -q --lock --delete $1 2; udevadm settle; test ! -e $1p2; mount $1p1 /run/fs0", device)
	}
	l.Refused(Here, "srpd ublk partitions "+device, "is in use")
	l.Refused(Here, "srpd logout "+device, "mounted on /run/fs0")
	l.Sh("umount /run/fs0; udevadm settle")
}

func (l *Lab) ublkIndex(device string) (index ublk.Index) {
	l.Helper()
	_, err := fmt.Sscanf(device, "/dev/ublkb%d", &index)
	l.Must(err)
	return index
}

func TestUblkDeviceIsReplacedAndAStrangersIsLeftAlone(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 16M")
	device := l.Login(Spec)[0]
	data := Stamp(Buffer(Block), 0, 1)
	l.Must(overwrite(device, data))
	c, err := ublk.OpenControl()
	l.Must(err)
	defer c.Close()
	wantData := func() {
		t.Helper()
		l.Await("a new device", Patience, func() bool {
			devices := l.Status().Devices
			device = devices[0].Path
			return device != "" && slices.Contains(kernelDevices(), strings.TrimPrefix(device, "/dev/"))
		})
		front := l.Open(device, os.O_RDONLY)
		defer front.Close()
		l.expect(front, data, 0)
	}
	l.Must(c.Delete(l.ublkIndex(device)))
	wantData()

	l.Stop(syscall.SIGTERM)
	l.Refused(Here, "srpd doctor", device+" has no daemon")
	l.Srpd("release", device)
	var stranger ublk.Info
	l.Await("its number to be free", Patience, func() bool {
		all, err := ublk.Indexes("/sys")
		return len(all) == 0 && err == nil
	})
	stranger, err = c.Add(1, ublk.Shape{SizeBytes: 16 << 20, Identity: initiator.Identity{BlockBytes: 512}})
	l.Must(err)
	l.Refused(Here, "srpd release "+stranger.Index.Name(), "not srpd's")
	l.StartDaemon()
	wantData()
	if now, err := c.Info(stranger.Index); err != nil || now != stranger {
		t.Errorf("the stranger's device was %+v, and is %+v: %v", stranger, now, err)
	}
	l.Must(c.Delete(stranger.Index))
}

// The kernel then has no command left whose end would tell it of the daemon's.
func TestUblkKillWithEveryRequestHeld(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 16M")
	device := l.Login(Spec)[0]
	front, back := l.openBoth(device, 0)
	l.Target("target off")
	const writes, apart = ublk.Depth + 8, 4 * Block
	data, written := Stamp(Buffer(Block), 0, 1), make(chan error, writes)
	for i := range int64(writes) {
		go func() { _, err := syscall.Pwrite(int(front.Fd()), data, i*apart); written <- err }()
	}
	l.Await("a full queue", Patience, func() bool { return l.Device(device).Queued >= ublk.Depth })
	l.Stop(syscall.SIGKILL)
	l.Target("target on")
	began := time.Now()
	l.Spawn()
	for range writes {
		l.Must(l.outcome(written))
	}
	l.Within("the writes, after the new daemon's start", time.Since(began), 5*time.Second)
	for i := range int64(writes) {
		l.expect(back, data, i*apart)
	}
	l.Must(front.Close())
}

// The kernel can add no partition that overlaps another, unless it reads the table itself.
func TestUblkPartitionsAreThoseThatLinuxFinds(t *testing.T) {
	l := Start(t, Local)
	// An extended partition with a logical one, and one that ends past the LUN.
	l.Target(`cd /dev/shm; modprobe loop; truncate -s 32M lun0 lun1 lun2
		sfdisk -q lun0 <<<$'2048,4096\n8192,8192,5\n20480,+\n10240,2048'; truncate -s 16M lun0
		loop=$(losetup -f --show -b 4096 lun1); sfdisk -q --no-tell-kernel $loop <<<$'256,2048,5\n512,256'; losetup -d $loop
		sfdisk -q lun2 <<<$'2048,8192\n12288,2048'; printf '\0\20\0\0' | dd of=lun2 bs=1 seek=470 conv=notrunc status=none
		target lun 0 16M; target lun 1 32M 4096; target lun 2 32M`)
	const list = `list() { for p in /sys/block/${1#/dev/}/*/partition; do echo $(<$p) $(<${p%/*}/start) $(<${p%/*}/size); done; }; `
	for lun, device := range l.Login(Spec) {
		want := l.Sh(list+"loop=$(losetup -fP --show -b $2 $1); list $loop; losetup -d $loop", backingFile(lun), l.Device(device).BlockBytes)
		if overlaps := lun == 2; overlaps && strings.HasPrefix(l.Sh("uname -r"), "6.12.") {
			if warning := l.Device(device).Warning; !strings.Contains(warning, "partition 2 overlaps another") {
				t.Errorf("the warning is %q", warning)
			}
			want, _, _ = strings.Cut(want, "\n")
		}
		if got := l.Sh(list+"list $1", device); got != want || want == "" {
			t.Errorf("LUN %d has the partitions\n%s\nwant\n%s", lun, got, want)
		}
	}
}
