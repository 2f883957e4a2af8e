package verbs

// librdmacm opens an adapter on first use, and does not close it even when it has been removed,
// unless another appears. Soft-RoCE's removal waits for that close. So once a removed adapter has no
// connection left, /dev/null is put in place of its two files, for librdmacm to close when it likes.
// Drivers of real adapters take the files away from us instead, so theirs are left alone.

// #include "glue.h"
import "C"

import (
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const sweepEvery = time.Second

// opened is locked across every call in which librdmacm may open an adapter or close a software
// one. Those calls block, so the loop never takes it.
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

// software reports whether the adapter with this sysfs folder has no hardware of its own. Soft-RoCE
// and Soft-iWARP have no device; on older kernels they borrow that of a "parent" interface.
func software(dir string) bool {
	has := func(name string) bool { _, err := os.Stat(filepath.Join(dir, name)); return err == nil }
	return has("parent") || !has("device")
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

// holdLocked notes that the connection has an adapter, and counts it as a user of a software one.
func (c *conn) holdLocked() {
	if c.id.verbs == nil {
		return
	}
	c.hasAdapter = true
	var node unix.Stat_t
	if !software(C.GoString(&c.id.verbs.device.ibdev_path[0])) || unix.Fstat(int(c.id.verbs.cmd_fd), &node) != nil {
		return
	}
	if c.files = opened.byInode[node.Ino]; c.files == nil {
		c.files = &adapterFiles{command: int(c.id.verbs.cmd_fd), async: int(c.id.verbs.async_fd), node: node}
		opened.byInode[node.Ino] = c.files
	}
	c.files.users++
}

func (c *conn) destroyID() {
	if c.files != nil || !c.hasAdapter {
		opened.Lock()
		defer opened.Unlock()
	}
	C.rdma_destroy_id(c.id)
	if c.files != nil {
		c.files.users--
		sweepLocked()
	}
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
	return unix.Dup3(null, f.async, unix.O_CLOEXEC) == nil && unix.Dup3(null, f.command, unix.O_CLOEXEC) == nil
}
