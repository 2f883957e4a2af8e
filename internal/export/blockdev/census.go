package blockdev

// The kernel does not say who has a block device open. So the agent looks, by device number, at every
// descriptor and mapping of every process, and at every loop device. Mounts, holders and swap are not
// its concern: they claim a device, which an exclusive open finds.

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"srpd/internal/process"
	"srpd/internal/sysfs"
	"srpd/internal/text"
)

// A census says who had block devices open.
type census struct {
	Openers map[sysfs.Number]string // One of each device's, such as "process 7 (dd)".
	// Unsure says why there may be others.
	Unsure string
	// Counters has the I/O statistics of each of our drivers' devices, from just before.
	Counters map[string]string
}

func takeCensus(root string) *census {
	c := &census{Openers: map[sysfs.Number]string{}, Counters: map[string]string{}}
	if !process.SeesAllProcesses() {
		c.Unsure = "srpd runs outside the host's PID namespace"
	}
	if err := errors.Join(c.addDevices(root), c.addProcesses()); err != nil && c.Unsure == "" {
		c.Unsure, _, _ = strings.Cut(text.CleanLines(err.Error()), "\n")
	}
	return c
}

func (c *census) addDevices(root string) error {
	names, err := sysfs.List(root + "/block")
	errs := []error{err}
	for _, name := range names {
		d := Device{Name: name, Sysfs: root}
		if wholeDevice(d.Path()) != "" {
			c.Counters[name], err = d.read("stat")
			errs = append(errs, err)
		} else if strings.HasPrefix(name, "loop") {
			errs = append(errs, c.addLoop(d))
		}
	}
	return errors.Join(errs...)
}

func (c *census) addLoop(loop Device) error {
	if backing, err := loop.read("loop/backing_file"); backing == "" {
		return err
	}
	file, err := loop.open(os.O_RDONLY)
	var status *unix.LoopInfo64
	if err == nil {
		status, err = unix.IoctlLoopGetStatus64(int(file.Fd()))
		_ = file.Close()
	}
	if errors.Is(err, unix.ENXIO) || errors.Is(err, fs.ErrNotExist) || brokenFilesystem(err) {
		return nil
	} else if err != nil {
		return fmt.Errorf("%s: %w", loop.Name, err)
	}
	if status.Rdevice != 0 {
		c.Openers[sysfs.Number(status.Rdevice)] = loop.Name
	}
	return nil
}

func (c *census) addProcesses() error {
	all, err := procfs.AllProcs()
	errs := []error{err}
	search := processSearch{mapped: map[inode]bool{}}
	for _, p := range all {
		if p.PID == os.Getpid() {
			continue
		}
		search.found = nil
		if err := search.process(p); err != nil && !hasEnded(p.PID) {
			errs = append(errs, fmt.Errorf("process %d: %w", p.PID, err))
		}
		for _, number := range search.found {
			name, _ := p.Comm()
			c.Openers[number] = fmt.Sprintf("process %d (%s)", p.PID, text.Clean(name))
		}
	}
	return errors.Join(errs...)
}

// hasEnded explains an error: /proc denies access to a process that goes while it is looked at.
func hasEnded(thread int) bool {
	_, err := procfs.NewProc(thread)
	return errors.Is(err, fs.ErrNotExist)
}

type inode struct{ device, number uint64 }

// A processSearch finds the block devices of one process after another.
type processSearch struct {
	found  []sysfs.Number
	mapped map[inode]bool // The files that have been looked at.
}

func (s *processSearch) process(p procfs.Proc) error {
	threads, err := sysfs.List(fmt.Sprintf("/proc/%d/task", p.PID))
	errs := []error{err}
	var looked []int
	for _, name := range threads {
		// A thread may have descriptors of its own, and the first may have ended before the others.
		id, _ := strconv.Atoi(name)
		if slices.ContainsFunc(looked, func(other int) bool { return shareDescriptors(id, other) }) {
			continue
		}
		looked = append(looked, id)
		thread, err := procfs.NewProc(id)
		if err == nil {
			err = errors.Join(ignoreEnd(s.descriptors(thread)), ignoreEnd(s.mappings(thread)))
		}
		if err != nil && !hasEnded(id) {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

func ignoreEnd(err error) error {
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESRCH) {
		return nil
	}
	return err
}

func shareDescriptors(thread, other int) bool {
	const kcmpFiles = 2
	order, _, errno := unix.Syscall(unix.SYS_KCMP, uintptr(thread), uintptr(other), kcmpFiles)
	return errno == 0 && order == 0
}

func (s *processSearch) descriptors(thread procfs.Proc) error {
	fds, err := thread.FileDescriptors()
	if err != nil {
		return err
	}
	for _, fd := range fds {
		if err := ignoreEnd(s.file(fmt.Sprintf("/proc/%d/fd/%d", thread.PID, fd))); err != nil {
			return err
		}
	}
	return nil
}

func (s *processSearch) mappings(thread procfs.Proc) error {
	all, err := thread.ProcMaps()
	if err != nil {
		return err
	}
	for _, m := range all {
		file := inode{m.Dev, m.Inode}
		if m.Inode == 0 || s.mapped[file] {
			continue
		}
		err := s.file(fmt.Sprintf("/proc/%d/map_files/%x-%x", thread.PID, m.StartAddr, m.EndAddr))
		s.mapped[file] = err == nil
		if err := ignoreEnd(err); err != nil {
			return err
		}
	}
	return nil
}

// file asks for no attribute, so that a network or FUSE filesystem need not answer. The kind and the
// device number come anyway.
func (s *processSearch) file(link string) error {
	var stat unix.Statx_t
	err := unix.Statx(unix.AT_FDCWD, link, unix.AT_STATX_DONT_SYNC, 0, &stat)
	if brokenFilesystem(err) {
		return nil
	}
	if err == nil && stat.Mode&unix.S_IFMT == unix.S_IFBLK {
		s.found = append(s.found, sysfs.Number(unix.Mkdev(stat.Rdev_major, stat.Rdev_minor)))
	}
	return err
}

// brokenFilesystem is an error that no /dev gives. Counting it as doubt would let one dead mount keep
// every device of the host "open".
func brokenFilesystem(err error) bool {
	return errors.Is(err, unix.EIO) || errors.Is(err, unix.ESTALE) || errors.Is(err, unix.ENOTCONN)
}
