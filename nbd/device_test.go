package nbd

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"
)

// None of this may reach the kernel, so the index is one that it cannot have.
func TestDeviceThatIsAStrangersNowIsLeftAlone(t *testing.T) {
	ours := Device{Index: 1 << 30, Backend: "ours", Sysfs: t.TempDir()}
	dir := filepath.Join(ours.Sysfs, "block", ours.Name())
	if err := errors.Join(os.MkdirAll(dir, 0o755), os.WriteFile(dir+"/backend", []byte("ours\n"), 0o644)); err != nil {
		t.Fatal(err)
	}
	if all, err := List(ours.Sysfs); !slices.Equal(all, []Device{ours}) || err != nil || ours.Check() != nil {
		t.Fatalf("found %v", all)
	}
	// An identifier that cannot be read is not one that has gone.
	if err := errors.Join(os.Remove(dir+"/backend"), os.Mkdir(dir+"/backend", 0o755)); err != nil {
		t.Fatal(err)
	}
	_, listErr := List(ours.Sysfs)
	if err := ours.Check(); listErr == nil || err == nil || errors.Is(err, ErrGone) || ours.Disconnect() == nil {
		t.Fatalf("an unreadable device gives %v, and the list %v", err, listErr)
	}
	if err := os.Remove(dir + "/backend"); err != nil {
		t.Fatal(err)
	}
	_, err := ours.Reconnect()
	if !errors.Is(err, ErrGone) || !errors.Is(ours.Park(), ErrGone) || !errors.Is(ours.Resize(1), ErrGone) || ours.Disconnect() != nil {
		t.Fatal("a call went to the kernel:", err)
	}
}
