package verbs

// librdmacm opens an adapter on first use, and does not close it even when it has been removed,
// unless another appears. Soft-RoCE's removal waits for that close. So once a removed adapter has no
// connection left, /dev/null is put in place of its two files, for librdmacm to close when it likes.

// #include "glue.h"
import "C"

import (
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const sweepEvery = time.Second

// opened is locked across every call in which librdmacm may open or close an adapter.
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

// holdLocked counts the connection as a user of its adapter, once it has one.
func (c *conn) holdLocked() {
	var node unix.Stat_t
	if c.files != nil || c.id.verbs == nil || unix.Fstat(int(c.id.verbs.cmd_fd), &node) != nil {
		return
	}
	if c.files = opened.byInode[node.Ino]; c.files == nil {
		c.files = &adapterFiles{command: int(c.id.verbs.cmd_fd), async: int(c.id.verbs.async_fd), node: node}
		opened.byInode[node.Ino] = c.files
	}
	c.files.users++
}

func (c *conn) destroyID() {
	opened.Lock()
	defer opened.Unlock()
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
