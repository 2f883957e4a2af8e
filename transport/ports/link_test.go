package ports

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// A FIFO blocks its reader, as the state file of a hung adapter does.
func TestHungAdapterHidesNoOther(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	sysfs := Sysfs(t.TempDir())
	hung, well := filepath.Join(sysfs.class(), "hca0/ports/1"), filepath.Join(sysfs.class(), "hca1/ports/1")
	active := []byte("4: ACTIVE\n")
	must(errors.Join(os.MkdirAll(hung, 0o755), os.MkdirAll(well, 0o755), unix.Mkfifo(hung+"/state", 0o644), os.WriteFile(well+"/state", active, 0o644)))
	states := func() (all string) {
		for _, p := range sysfs.List() {
			all += fmt.Sprintf("%s %s;", p.Port, p.State)
		}
		return all
	}
	for range 100 { // Only the first may wait.
		if got := states(); got != "hca0:1 UNRESPONSIVE;hca1:1 ACTIVE;" {
			t.Fatal(got)
		}
	}

	fifo, err := os.OpenFile(hung+"/state", os.O_WRONLY, 0)
	must(err)
	must(errors.Join(os.Remove(hung+"/state"), os.WriteFile(hung+"/state", active, 0o644), fifo.Close()))
	for deadline := time.Now().Add(time.Minute); states() != "hca0:1 ACTIVE;hca1:1 ACTIVE;"; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("after the adapter has answered: %s", states())
		}
	}
}

// A link to itself cannot be opened, as nothing can in a process that is short of files.
func TestUnreadablePortIsAnError(t *testing.T) {
	sysfs := Sysfs(t.TempDir())
	if _, err := sysfs.Scan(); err != nil {
		t.Errorf("with no adapter: %v", err)
	}
	dir := filepath.Join(sysfs.class(), "hca0/ports/1")
	if err := errors.Join(os.MkdirAll(dir, 0o755), os.Symlink("state", dir+"/state")); err != nil {
		t.Fatal(err)
	}
	if all, err := sysfs.Scan(); err == nil {
		t.Errorf("got %v and no error", all)
	}
}
