package sysfs

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

func TestOnlyAMissingFileReadsAsGone(t *testing.T) {
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, "dev"), []byte("43:32000\n"), 0o644); err != nil {
		t.Fatal(err)
	}
	if number, err := NumberOf(dir); number != Number(unix.Mkdev(43, 32000)) || err != nil {
		t.Errorf("the number is %#x: %v", number, err)
	}
	absent := filepath.Join(dir, "absent")
	if text, err := Read(absent); text != "" || err != nil {
		t.Errorf("a missing file reads %q: %v", text, err)
	}
	if names, err := List(absent); len(names) > 0 || err != nil {
		t.Errorf("a missing folder holds %q: %v", names, err)
	}
	if _, err := NumberOf(absent); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing device gives %v", err)
	}

	var limit unix.Rlimit
	if err := errors.Join(unix.Getrlimit(unix.RLIMIT_NOFILE, &limit), unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Max: limit.Max})); err != nil {
		t.Fatal(err)
	}
	_, readErr := Read(filepath.Join(dir, "dev"))
	_, listErr := List(dir)
	_, numberErr := NumberOf(dir)
	if err := unix.Setrlimit(unix.RLIMIT_NOFILE, &limit); err != nil {
		t.Fatal(err)
	}
	for _, err := range []error{readErr, listErr, numberErr} {
		if !errors.Is(err, unix.EMFILE) {
			t.Errorf("with no descriptor to spare, got %v", err)
		}
	}
}
