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
	if all := Devices(ours.Sysfs); !slices.Equal(all, []Device{ours}) || ours.Gone() {
		t.Fatalf("found %v", all)
	}
	if err := os.Remove(dir + "/backend"); err != nil {
		t.Fatal(err)
	}
	_, err := ours.Reconnect()
	if !errors.Is(err, ErrGone) || !errors.Is(ours.Park(), ErrGone) || !errors.Is(ours.Resize(1), ErrGone) || ours.Disconnect() != nil {
		t.Fatal("a call went to the kernel:", err)
	}
}
