package blockdev

import (
	"os"
	"path/filepath"
	"slices"
	"testing"
)

func TestHoldersAreNamedByKind(t *testing.T) {
	d := Device{Name: "nbd0", Sysfs: t.TempDir()}
	for name, content := range map[string]string{
		"nbd0/holders/dm-0": "", "dm-0/dm/name": "vg-lv", "dm-0/dm/uuid": "LVM-x",
		"nbd0/nbd0p1/holders/dm-1": "", "dm-1/dm/name": "secret\x1b", "dm-1/dm/uuid": "CRYPT-LUKS2-x",
		"nbd0/nbd0p2/holders/dm-2": "", "dm-2/dm/name": "plain",
		"nbd0/nbd0p3/holders/md0": "", "md0/md/level": "raid1",
	} {
		path := filepath.Join(d.Sysfs, "block", name)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(content), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	want := []string{"the LVM volume vg-lv", "the LUKS mapping secret?", "the device-mapper table plain", "the md array /dev/md0"}
	if got := d.holders(); !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
