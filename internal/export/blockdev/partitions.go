package blockdev

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"srpd/internal/sysfs"
)

// maxExtendedSectors is what the kernel shows of a DOS extended partition, whatever its size.
const maxExtendedSectors = 8

type extent struct{ start, sectors int64 }

// A table gives partitions by their numbers.
type table map[int]extent

// ErrPartitionInUse is a table that the kernel has not taken whole.
var ErrPartitionInUse = errors.New("a partition that is in use keeps its old place and size; unmount it, and run this again")

// UpdatePartitions makes the kernel's partitions those of the device's table. It leaves alone any
// that are right, which "partx --update" would remove for a moment. It waits for I/O.
func (d Device) UpdatePartitions() error {
	want, err := d.readTable()
	if err != nil {
		return fmt.Errorf("read the partition table: %w", err)
	}
	for _, args := range d.partitions().changesTo(want) {
		if _, err := d.partx(args...); err != nil {
			return err
		}
	}
	if slices.ContainsFunc(d.partitions().changesTo(want), func(args []string) bool { return args[0] == "--delete" }) {
		return ErrPartitionInUse
	}
	return nil
}

// readTable tells no table from one that cannot be read, for which partx fails alike.
func (d Device) readTable() (table, error) {
	list := func() (string, error) { return d.partx("--raw", "--noheadings", "--output", "NR,START,SECTORS") }
	listed, err := list()
	if err == nil && listed == "" {
		if err = d.readStart(); err == nil && len(d.partitions()) > 0 {
			listed, err = list() // The disk may only just have come back.
		}
	}
	return parseTable(listed), err
}

func (d Device) readStart() error {
	file, err := os.OpenFile(d.Path(), os.O_RDONLY|unix.O_DIRECT, 0)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	page, err := unix.Mmap(-1, 0, os.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Munmap(page) }()
	_, err = file.Read(page)
	return err
}

// partx fails only if that cannot be run to its end.
func (d Device) partx(args ...string) (string, error) {
	out, err := exec.Command("partx", append(args, d.Path())...).Output()
	if exit, ran := errors.AsType[*exec.ExitError](err); ran && exit.Exited() {
		err = nil
	}
	return string(out), err
}

func parseTable(listed string) table {
	t := table{}
	for line := range strings.Lines(listed) {
		var number int
		var e extent
		if _, err := fmt.Sscan(line, &number, &e.start, &e.sectors); err == nil {
			t[number] = e
		}
	}
	return t
}

func (d Device) partitions() table {
	var listed strings.Builder
	dirs, _ := filepath.Glob(d.file(d.Name + "p*"))
	for _, dir := range dirs {
		fmt.Fprintln(&listed, sysfs.Read(dir+"/partition"), sysfs.Read(dir+"/start"), sysfs.Read(dir+"/size"))
	}
	return parseTable(listed.String())
}

// changesTo gives partx's arguments for each step. Room is made before it is taken. A partition
// shrinks or moves only by a deletion, which the kernel refuses while it is in use.
func (t table) changesTo(want table) (steps [][]string) {
	var resizes [][]string
	adding := false
	for number, have := range t {
		switch e, listed := want[number]; {
		case !listed || e.start != have.start || e.sectors < have.sectors:
			steps, adding = append(steps, []string{"--delete", "--nr", strconv.Itoa(number)}), adding || listed
		case e.sectors > have.sectors && have.sectors > maxExtendedSectors:
			resizes = append(resizes, []string{"--update", "--nr", strconv.Itoa(number)})
		}
	}
	for number := range want {
		_, known := t[number]
		adding = adding || !known
	}
	if steps = append(steps, resizes...); adding {
		steps = append(steps, []string{"--add"})
	}
	return steps
}
