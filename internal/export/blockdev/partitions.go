package blockdev

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A Scan says who reads a device's partition table.
type Scan string

// The kinds of Scan.
const (
	scanOnOpen    Scan = ""           // The kernel, by itself.
	ScanOnRequest Scan = "on request" // The kernel, when it is asked.
	ScanNever     Scan = "never"      // srpd, which then tells the kernel of each partition.
)

// Why the kernel has not taken a whole table.
var (
	errPartitionInUse = errors.New("is in use, so the kernel keeps the old place and size; unmount it, and run this again")
	errOverlap        = errors.New(`overlaps another, and this kernel's ublk cannot show both; use export = "device"`)
)

// UpdatePartitions makes the kernel's partitions those of the device's table. It waits for I/O.
func (d Device) UpdatePartitions() error {
	if d.Scan == scanOnOpen {
		return nil
	}
	file, err := d.open(os.O_RDONLY | unix.O_DIRECT)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	if d.Scan == ScanNever {
		return d.copyTable(file)
	}
	// The kernel refuses while anything has a claim, and udev's programs make brief ones.
	for deadline := time.Now().Add(udevTimeout); ; time.Sleep(udevTimeout / 20) {
		if err := unix.IoctlSetInt(int(file.Fd()), unix.BLKRRPART, 0); !errors.Is(err, unix.EBUSY) {
			return err
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("the device or a partition %w", errPartitionInUse)
		}
	}
}

type extent struct{ start, sectors int64 }

// A table gives partitions by their numbers.
type table map[int]extent

// copyTable leaves alone the partitions that are right, which "partx --update" would remove for a moment.
func (d Device) copyTable(file *os.File) error {
	have, err := d.partitions()
	if err != nil {
		return err
	}
	want, err := d.readTable(file, len(have) > 0)
	if err != nil {
		return fmt.Errorf("read the partition table: %w", err)
	}
	var left error
	for _, c := range have.changesTo(want) {
		switch err := c.apply(file); {
		case errors.Is(err, unix.EBUSY) && c.op == unix.BLKPG_DEL_PARTITION:
			left = cmp.Or(left, fmt.Errorf("partition %d %w", c.number, errPartitionInUse))
		case errors.Is(err, unix.EBUSY):
			left = cmp.Or(left, fmt.Errorf("partition %d %w", c.number, errOverlap))
		case err != nil && !errors.Is(err, unix.ENXIO): // Another run may have deleted it.
			return fmt.Errorf("change partition %d: %w", c.number, err)
		}
	}
	if left != nil {
		// The kernel also refuses a partition that another run has just added.
		if have, err = d.partitions(); err == nil && maps.Equal(have, want) {
			return nil
		}
	}
	return left
}

// readTable tells no table from one that cannot be read, for which partx fails alike.
func (d Device) readTable(file *os.File, hadOne bool) (table, error) {
	listed, err := partx(file)
	if err == nil && listed == "" {
		if err = readStart(file); err == nil && hadOne {
			listed, err = partx(file) // The disk may only just have come back.
		}
	}
	sizeBytes, sizeErr := d.SizeBytes()
	blockBytes, blockErr := unix.IoctlGetInt(int(file.Fd()), unix.BLKSSZGET)
	return parseTable(listed, sizeBytes/sectorBytes, int64(blockBytes/sectorBytes)), errors.Join(err, sizeErr, blockErr)
}

func readStart(file *os.File) error {
	page, err := unix.Mmap(-1, 0, os.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Munmap(page) }()
	_, err = file.ReadAt(page, 0)
	return err
}

// partx lists the table. It fails only if that program cannot be run to its end.
func partx(file *os.File) (string, error) {
	cmd := exec.Command("partx", "--raw", "--noheadings", "--output", "NR,START,SECTORS,SCHEME,TYPE", "-", "/proc/self/fd/3")
	cmd.ExtraFiles = []*os.File{file}
	out, err := cmd.Output()
	if exit, ran := errors.AsType[*exec.ExitError](err); ran && exit.Exited() {
		err = nil
	}
	return string(out), err
}

// parseTable gives the partitions as Linux would make them. It cuts one off at the disk's end, and shows
// only the head of an extended one.
func parseTable(listed string, diskSectors, blockSectors int64) table {
	t := table{}
	for line := range strings.Lines(listed) {
		var number int
		var e extent
		var scheme, kind string
		if fields, _ := fmt.Sscan(line, &number, &e.start, &e.sectors, &scheme, &kind); fields < 3 {
			continue
		}
		if scheme == "dos" && slices.Contains([]string{"0x5", "0xf", "0x85"}, kind) {
			e.sectors = min(e.sectors, max(blockSectors, 2))
		}
		e.sectors = min(e.sectors, diskSectors-e.start)
		if e.sectors > 0 {
			t[number] = e
		}
	}
	return t
}

func (d Device) partitions() (table, error) {
	names, err := d.partitionNames()
	t, errs := table{}, []error{err}
	for _, name := range names {
		var values []string
		for _, file := range []string{"partition", "start", "size"} {
			value, err := d.read(name + "/" + file)
			values, errs = append(values, value), append(errs, err)
		}
		var number int
		var e extent
		if _, err := fmt.Sscan(strings.Join(values, " "), &number, &e.start, &e.sectors); err == nil {
			t[number] = e
		}
	}
	return t, errors.Join(errs...)
}

// A change is one call of BLKPG.
type change struct {
	op     int32
	number int
	extent
}

// changesTo makes room before it takes any. A partition shrinks or moves only by a deletion, which the
// kernel refuses while it is in use.
func (t table) changesTo(want table) []change {
	var deletions, resizes, additions []change
	for _, number := range slices.Sorted(maps.Keys(t)) {
		if _, listed := want[number]; !listed {
			deletions = append(deletions, change{op: unix.BLKPG_DEL_PARTITION, number: number})
		}
	}
	for _, number := range slices.Sorted(maps.Keys(want)) {
		e := want[number]
		switch have, known := t[number]; {
		case !known:
			additions = append(additions, change{unix.BLKPG_ADD_PARTITION, number, e})
		case e.start != have.start || e.sectors < have.sectors:
			deletions = append(deletions, change{op: unix.BLKPG_DEL_PARTITION, number: number})
			additions = append(additions, change{unix.BLKPG_ADD_PARTITION, number, e})
		case e.sectors > have.sectors:
			resizes = append(resizes, change{unix.BLKPG_RESIZE_PARTITION, number, e})
		}
	}
	return slices.Concat(deletions, resizes, additions)
}

func (c change) apply(file *os.File) error {
	partition := unix.BlkpgPartition{Start: c.start * sectorBytes, Length: c.sectors * sectorBytes, Pno: int32(c.number)}
	argument := unix.BlkpgIoctlArg{Op: c.op, Datalen: int32(unsafe.Sizeof(partition)), Data: (*byte)(unsafe.Pointer(&partition))}
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, file.Fd(), unix.BLKPG, uintptr(unsafe.Pointer(&argument))); errno != 0 {
		return errno
	}
	return nil
}
