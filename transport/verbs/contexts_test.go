package verbs

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// A file in memory stands in for the device node. cxgb4 keeps a page of it mapped.
func TestRemovedAdapterIsLetGo(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	const name = "uverbs-of-a-test"
	command, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC)
	must(err)
	async, err := unix.Dup(command)
	must(err)
	must(unix.Ftruncate(command, 4096))
	page, err := unix.Mmap(command, 0, 4096, unix.PROT_READ, unix.MAP_SHARED)
	must(err)
	files := &adapterFiles{command: command, async: async, users: 2}
	must(unix.Fstat(command, &files.node))
	opened.byInode[files.node.Ino] = files

	holds := func() int {
		text, err := os.ReadFile("/proc/self/maps")
		must(err)
		links, err := filepath.Glob("/proc/self/fd/*")
		must(err)
		for _, link := range links {
			to, _ := os.Readlink(link)
			text = append(text, to...)
		}
		return strings.Count(string(text), name)
	}
	for _, want := range []int{3, 0} {
		files.leave()
		if got := holds(); got != want {
			t.Errorf("with %d users the node is held %d times, want %d", files.users, got, want)
		}
	}
	// As librdmacm will.
	must(unix.Munmap(page))
	must(unix.Close(command))
	must(unix.Close(async))
}
