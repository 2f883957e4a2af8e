// Package blockdev does what every kernel block device of srpd needs, whatever its driver: it tunes,
// write-protects and claims the device through an agent, and finds who is using it.
package blockdev

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"srpd/internal/sysfs"
)

const sectorBytes = 512

// An Attribute is a device's sysfs file, such as "queue/scheduler", with a value.
type Attribute struct{ File, Value string }

// A Device is one of the kernel's.
//
// The daemon never opens one, nor reads a file under its queue/: whoever writes a queue setting holds
// the lock of those files until all I/O has ended. Its Agent does both.
type Device struct {
	Name  string // Such as "nbd1000".
	Sysfs string
	// Mark holds for as long as the device is ours. After that, its name may be a stranger's.
	Mark Attribute
	// Scan says who reads its partition table.
	Scan Scan
}

// Marked takes the kernel's sequence number for the mark of a device that is ours now.
func (d Device) Marked() (Device, error) {
	sequence, err := d.read("diskseq")
	if err == nil && sequence == "" {
		err = fmt.Errorf("%s has gone", d.Path())
	}
	d.Mark = Attribute{"diskseq", sequence}
	return d, err
}

// Path is the device node.
func (d Device) Path() string { return "/dev/" + d.Name }

func (d Device) file(name string) string { return filepath.Join(d.Sysfs, "block", d.Name, name) }

// read gives "" for a file that is missing.
func (d Device) read(name string) (string, error) { return sysfs.Read(d.file(name)) }

func (d Device) has(a Attribute) (bool, error) {
	value, err := d.read(a.File)
	return err == nil && value == a.Value, err
}

// SizeBytes is the size that the kernel gives the device, or 0 if it has gone.
func (d Device) SizeBytes() (int64, error) {
	text, err := d.read("size")
	sectors, _ := strconv.ParseInt(text, 10, 64)
	return sectors * sectorBytes, err
}

// ReadOnly reports whether the kernel refuses writes.
func (d Device) ReadOnly() (bool, error) { return d.has(Attribute{"ro", "1"}) }

// partitionNames are those of the folders in the device's own.
func (d Device) partitionNames() (names []string, err error) {
	all, err := sysfs.List(d.file(""))
	for _, name := range all {
		if strings.HasPrefix(name, d.Name+"p") {
			names = append(names, name)
		}
	}
	return names, err
}

func (d Device) open(flags int) (*os.File, error) {
	fd, err := sysfs.Open(d.file(""), sysfs.Block, flags)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), d.Path()), nil
}

// SetReadOnly may wait for I/O, so a daemon has its Agent call it.
func (d Device) SetReadOnly(on bool) error {
	file, err := d.open(os.O_RDONLY)
	if err != nil {
		return err
	}
	flag := 0
	if on {
		flag = 1
	}
	return errors.Join(unix.IoctlSetPointerInt(int(file.Fd()), unix.BLKROSET, flag), file.Close())
}

// A Setup is what Prepare does.
type Setup struct {
	// Tuning is written in order. The last comes after all else, to show a later daemon that nothing is left to do.
	Tuning []Attribute
	// Fresh says that the device is new. Only then is ReadOnly applied, since on any other the flag may
	// be an administrator's. So may the tuning, once it has been written.
	Fresh    bool
	ReadOnly bool
}

// prepare runs in the agent.
func (d Device) prepare(s Setup) (warning string, err error) {
	last := len(s.Tuning) - 1
	if !s.Fresh {
		if tuned, err := d.has(s.Tuning[last]); tuned || err != nil {
			return "", err
		}
	}
	if err := d.tune(s.Tuning[:last]); err != nil {
		return "", err
	}
	if err := d.UpdatePartitions(); errors.Is(err, errOverlap) {
		warning = err.Error()
	} else if err != nil && !errors.Is(err, errPartitionInUse) { // As with any disk, that is for its user to repair.
		return "", err
	}
	if s.Fresh {
		// The first open of an NBD device also reads its partition table.
		if err := d.SetReadOnly(s.ReadOnly); err != nil {
			return "", err
		}
	}
	// The kernel announces a connected device as a change, but LVM looks only at those that are added.
	if err := os.WriteFile(d.file("uevent"), []byte("add"), 0); err != nil {
		return "", err
	}
	return warning, d.tune(s.Tuning[last:])
}

func (d Device) tune(tuning []Attribute) error {
	for _, a := range tuning {
		if err := os.WriteFile(d.file(a.File), []byte(a.Value), 0); err != nil {
			return err
		}
	}
	return nil
}
