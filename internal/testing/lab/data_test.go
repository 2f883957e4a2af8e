//go:build lab

package lab

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func backingFile(lun int) string { return fmt.Sprint("/dev/shm/lun", lun) }

func sysBlock(device, attribute string) string {
	return "/sys/block/" + strings.TrimPrefix(device, "/dev/") + "/" + attribute
}

func (l *Lab) number(path string) int64 {
	l.Helper()
	text, err := os.ReadFile(path)
	l.Must(err)
	n, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
	l.Must(err)
	return n
}

func (l *Lab) write(to *os.File, data []byte, offset int64) {
	l.Helper()
	_, err := to.WriteAt(data, offset)
	l.Must(err)
}

// scratch is kept between reads, since touching new pages is slow under emulation.
var scratch []byte

func (l *Lab) expect(from *os.File, want []byte, offset int64) {
	l.Helper()
	if len(scratch) < len(want) {
		scratch = Buffer(len(want))
	}
	got := scratch[:len(want)]
	clear(got)
	_, err := from.ReadAt(got, offset)
	l.Must(err)
	if !bytes.Equal(got, want) {
		l.Fatalf("WRONG BYTES in the %d at %d of %s", len(want), offset, from.Name())
	}
}

// openBoth opens a device and the file behind it.
func (l *Lab) openBoth(device string, lun int) (front, back *os.File) {
	l.Helper()
	back, err := os.OpenFile(backingFile(lun), os.O_RDWR, 0)
	l.Must(err)
	front = l.Open(device, os.O_RDWR)
	l.Cleanup(func() { front.Close(); back.Close() })
	return front, back
}

// bothWays sends data through a device to its backing file, and the reverse.
func (l *Lab) bothWays(front, back *os.File, buf []byte, offset int64) {
	l.Helper()
	l.write(front, Stamp(buf, offset, uint64(len(buf))), offset)
	l.expect(back, buf, offset)
	buf[0]++
	copy(buf[1:], buf)
	l.write(back, buf, offset)
	l.expect(front, buf, offset)
}

func TestBytesMatchTheTarget(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 64M 512; target lun 1 64M 4096")
	devices := l.Login(Spec)
	// Only huge pages let the kernel build one request of 32 MiB.
	l.Sh("echo 16 >/proc/sys/vm/nr_hugepages")
	defer l.Sh("echo 0 >/proc/sys/vm/nr_hugepages")
	buf, err := unix.Mmap(-1, 0, 32<<20, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_ANONYMOUS|unix.MAP_HUGETLB)
	l.Must(err)
	defer func() { l.Must(unix.Munmap(buf)) }()

	for lun, block := range []int{512, 4096} {
		device := devices[lun]
		if got := l.number(sysBlock(device, "queue/logical_block_size")); got != int64(block) {
			t.Fatalf("%s has %d-byte blocks, want %d", device, got, block)
		}
		if got := l.number(sysBlock(device, "size")) * 512; got != 64<<20 {
			t.Fatalf("%s has %d bytes, want 64 MiB", device, got)
		}
		l.Sh("cat $1 >$2", sysBlock(device, "queue/max_hw_sectors_kb"), sysBlock(device, "queue/max_sectors_kb"))
		front, back := l.openBoth(device, lun)
		for i, size := range []int{block, 3 * block, 8192, 8192 + block, 128 << 10, 1<<20 + block, 8<<20 + block, 32 << 20} {
			l.bothWays(front, back, buf[:size], int64(i*block))
		}
		l.bothWays(front, back, buf[:block], int64(64<<20-block))

		requests := func() string { return l.Sh("read -r reads _ <$1; echo $reads", sysBlock(device, "stat")) }
		before := requests()
		_, err := front.ReadAt(buf, 0)
		l.Must(err)
		t.Logf("the kernel sent a read of 32 MiB as %s request(s)", l.Sh("echo $(($1 - $2))", requests(), before))
	}
}

func TestFioVerifyAtDepth64(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 64M 512; target lun 1 64M 4096")
	devices := l.Login(Spec)
	l.Sh("fio "+FioVerify+" --iodepth=64 --size=$3 --name=a --filename=$1 --bsrange=512-32k --name=b --filename=$2 --bsrange=4k-128k",
		devices[0], devices[1], Pick("12M", "64M"))
}

func TestFilesystemsSurviveLogout(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 32M 512; target lun 1 320M 4096; target lun 2 400M 512; target lun 3 400M 4096")
	const each = `ext4=($1 $3p1 $4p1) xfs=($2 $3p2 $4p2)
		mount_all() { n=0; for device in ${ext4[@]} ${xfs[@]}; do mount --mkdir $device /run/fs$((n++)); done; }
		`
	run := func(script string) []string {
		t.Helper()
		d := l.Login(Spec)
		l.Sh(each+script, d[0], d[1], d[2], d[3])
		return d
	}
	devices := run(`head -c 1000000 /dev/urandom >/run/sample
		for disk in $3 $4; do printf 'label: gpt\n,32M\n,\n' | sfdisk -q $disk; done
		# With no udev to do it.
		for disk in $3 $4; do [[ $disk != *ublk* ]] || srpd ublk partitions $disk; done
		for device in ${ext4[@]}; do mkfs.ext4 -q $device; done
		# The smallest log that mkfs.xfs otherwise allows takes long to zero.
		for device in ${xfs[@]}; do TEST_DIR=1 TEST_DEV=1 QA_CHECK_FS=1 mkfs.xfs -q -l size=8m $device; done
		mount_all
		tee /run/fs{0..5}/sample </run/sample >/dev/null`)

	l.Refused(Here, "srpd logout "+devices[0], "mounted|in use", "/run/fs")
	l.Sh("umount /run/fs{0,1,2,3,4}")
	l.Refused(Here, "srpd logout "+Spec, "mounted|in use", "/run/fs5")
	l.Sh("umount /run/fs5")
	open := l.Open(devices[0], os.O_RDONLY)
	l.Refused(Here, "srpd logout "+devices[0], "open|in use")
	l.Must(open.Close())
	l.Srpd("logout", Spec)
	if left := kernelDevices(); len(left) > 0 {
		t.Fatalf("logout left %v", left)
	}

	// Without udev, the first open of a disk finds its partitions.
	run(`: <$3 <$4
		for device in ${ext4[@]}; do e2fsck -fn $device; done
		for device in ${xfs[@]}; do xfs_repair -n -P $device; done
		mount_all
		for n in {0..5}; do cmp /run/sample /run/fs$n/sample; done
		umount /run/fs?`)
}

func TestDiscardAndWriteZeroes(t *testing.T) {
	l := Start(t, Local)
	// LUN 1 has no thin provisioning, so its limit for WRITE SAME is hidden.
	l.Target(`target lun 0 64M 4096; target lun 1 64M 512
		echo 0 | tee /sys/kernel/config/target/core/*/lun1/attrib/emulate_tp{u,ws}`)
	const size, edge = 12 << 20, 3 * Block
	data := Buffer(size)
	for lun, device := range l.Login(Spec) {
		front, back := l.openBoth(device, lun)
		l.write(back, Stamp(data, 0, 1), 0)
		l.Sh("blkdiscard --zeroout -o $2 -l $3 $1", device, edge, size-2*edge)
		clear(data[edge : size-edge])
		l.expect(back, data, 0)
		l.expect(front, data, 0)
		if lun == 1 {
			continue
		}
		l.write(back, Stamp(data, 0, 2), 0)
		l.Sh("blkdiscard -o $2 -l $3 $1", device, edge, 64<<20-edge)
		var stat unix.Stat_t
		l.Must(unix.Stat(back.Name(), &stat))
		if stat.Blocks*512 != edge {
			t.Errorf("after the discard the target holds %d bytes, want %d", stat.Blocks*512, edge)
		}
		l.expect(front, data[:edge], 0)
	}
}

func TestFlushAndFUAReachTheTarget(t *testing.T) {
	l := Start(t, Local)
	backend := l.AddBackend(0)
	device := l.Login(Spec)[0]
	buf := Buffer(Block)
	plain, synced := l.Open(device, os.O_RDWR), l.Open(device, os.O_RDWR|unix.O_DSYNC)
	defer plain.Close()
	defer synced.Close()

	stored := func(when string, offset int64) {
		if t.Helper(); !bytes.Equal(backend.Durable(offset), buf) {
			t.Fatal("the write is not on the medium ", when)
		}
	}
	l.write(plain, Stamp(buf, 0, 3), 0)
	stored("when it is answered", 0)
	l.Login("--sharing", "exclusive", Spec)
	for i := range int64(5) {
		l.write(plain, Stamp(buf, i*Block, 1), i*Block)
		l.Must(plain.Sync())
		stored("after fsync", i*Block)
		l.write(synced, Stamp(buf, i*Block, 2), i*Block)
		stored("after O_DSYNC", i*Block)
	}

	// The checks of one LUN are too few to push a flush out of the trace.
	l.write(plain, buf, 0)
	l.Must(plain.Sync())
	if report := l.Sh("srpd report /run/report.txt >/dev/null; cat /run/report.txt; rm /run/report.txt"); Grep(report, "SYNCHRONIZE CACHE") == "" {
		t.Errorf("the report's trace lacks the flush:\n%s", report)
	}
}

func TestLUNPast2TiBOverIPv6(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 3T")
	device := l.Login(targetID + ",dest=[2001:db8::1]:5555")[0]
	if got := l.number(sysBlock(device, "size")) * 512; got != 3<<40 {
		t.Fatalf("%s has %d bytes, want 3 TiB", device, got)
	}
	front, back := l.openBoth(device, 0)
	buf := Buffer(64 << 10)
	for _, offset := range []int64{2<<40 - Block, 2<<40 + 1<<20, 3<<40 - 64<<10} {
		l.bothWays(front, back, buf, offset)
	}
	// This is where a block number cut to 32 bits would have landed.
	l.expect(back, make([]byte, 2<<20), 0)
}

func TestReadOnly(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 16M; target lun 1 16M; target protect 0 1")
	data := Stamp(Buffer(Block), 0, 1)
	check := func(device string, lun int) {
		t.Helper()
		if l.number(sysBlock(device, "ro")) != 1 || !l.Device(device).ReadOnly {
			t.Errorf("%s is not marked read-only", device)
		}
		l.Must(overwrite(backingFile(lun), data))
		if overwrite(device, make([]byte, Block)) == nil {
			t.Errorf("%s took a write", device)
		}
		front := l.Open(device, os.O_RDONLY)
		defer front.Close()
		l.expect(front, data, 0)
	}
	devices := l.Login(Spec)
	check(devices[0], 0)
	l.Must(overwrite(devices[1], data))
	l.Srpd("logout", Spec)
	check(l.Login("--read-only", Spec)[1], 1)
}

// overwrite writes the start of a file or device and flushes it.
func overwrite(path string, data []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	return errors.Join(err, file.Sync(), file.Close())
}
