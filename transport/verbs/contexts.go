package verbs

// librdmacm opens an adapter on first use, and does not close it even when it has been removed,
// unless another appears. The removal waits for that close if the driver cannot revoke a context, as with
// Soft-RoCE, cxgb4 and hfi1. So once a removed adapter has no connection left, /dev/null is put in place
// of its two files and empty memory in place of its mappings, for librdmacm to free when it likes.

// #include "glue.h"
import "C"

import (
	"sync"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

const sweepEvery = time.Second

// opened is locked across every call in which librdmacm may open an adapter, and close those that have
// gone. Those calls block, so the loop never takes it.
var opened = struct {
	sync.Mutex
	byInode  map[uint64]*adapterFiles
	sweeping bool
}{byInode: map[uint64]*adapterFiles{}}

type adapterFiles struct {
	command, async int
	node           unix.Stat_t
	users          int
}

// getEvent reads an event. librdmacm opens an adapter only for the one that gives an ID its
// adapter, which comes before the connection reaches the loop.
func (c *conn) getEvent() (*C.struct_rdma_cm_event, error) {
	if !c.hasAdapter {
		opened.Lock()
		defer opened.Unlock()
		defer c.holdLocked()
	}
	var raw *C.struct_rdma_cm_event
	if rc, errno := C.rdma_get_cm_event(c.channel, &raw); rc != 0 {
		return nil, failed("read a connection event", errno)
	}
	return raw, nil
}

// holdLocked notes that the connection has an adapter, and counts it as a user.
func (c *conn) holdLocked() {
	if c.id.verbs == nil {
		return
	}
	c.hasAdapter = true
	var node unix.Stat_t
	if unix.Fstat(int(c.id.verbs.cmd_fd), &node) != nil {
		return
	}
	if c.files = opened.byInode[node.Ino]; c.files == nil {
		c.files = &adapterFiles{command: int(c.id.verbs.cmd_fd), async: int(c.id.verbs.async_fd), node: node}
		opened.byInode[node.Ino] = c.files
	}
	c.files.users++
}

// leave comes after the user's ID is destroyed, which may have closed the files.
func (f *adapterFiles) leave() {
	opened.Lock()
	defer opened.Unlock()
	f.users--
	sweepLocked()
}

// look reports whether the files are still the adapter's, and if so whether its device node has gone.
func (f *adapterFiles) look() (open, removed bool) {
	var now unix.Stat_t
	open = unix.Fstat(f.command, &now) == nil && now.Dev == f.node.Dev && now.Ino == f.node.Ino
	return open, open && now.Nlink == 0
}

func sweepLocked() {
	idle := false
	for inode, f := range opened.byInode {
		if f.users > 0 {
			continue
		}
		if open, removed := f.look(); !open || removed && f.blank() {
			delete(opened.byInode, inode)
		} else {
			idle = true
		}
	}
	if idle && !opened.sweeping {
		opened.sweeping = true
		time.AfterFunc(sweepEvery, func() {
			opened.Lock()
			defer opened.Unlock()
			opened.sweeping = false
			sweepLocked()
		})
	}
}

func (f *adapterFiles) blank() (done bool) {
	null, err := unix.Open("/dev/null", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer func() { _ = unix.Close(null) }()
	return blankMappings(f.node) == nil && unix.Dup3(null, f.async, unix.O_CLOEXEC) == nil && unix.Dup3(null, f.command, unix.O_CLOEXEC) == nil
}

// blankMappings replaces this process's mappings of a file, each of which would keep it open.
func blankMappings(file unix.Stat_t) error {
	self, err := procfs.Self()
	if err != nil {
		return err
	}
	mappings, err := self.ProcMaps()
	if err != nil {
		return err
	}
	for _, m := range mappings {
		if m.Dev != file.Dev || m.Inode != file.Ino {
			continue
		}
		if rc, errno := C.srpd_blank(C.uintptr_t(m.StartAddr), C.size_t(m.EndAddr-m.StartAddr)); rc != 0 {
			return errno
		}
	}
	return nil
}
