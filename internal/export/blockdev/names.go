package blockdev

// udev names a device from a file that the daemon leaves for it, so the names hold while no daemon runs.

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"srpd/initiator"
	"srpd/internal/export"
)

// A NamesDir has a file of udev properties for each disk. The udev rules know its usual place.
type NamesDir string

var (
	blanks = regexp.MustCompile(` +`)
	// unsafeForUdev is what it would replace itself, or take for syntax.
	unsafeForUdev = regexp.MustCompile(`[^A-Za-z0-9#+.:=@_-]`)
)

// properties gives those that scsi_id would.
func properties(id initiator.Identity, alias string) []byte {
	var b bytes.Buffer
	put := func(key, value string) {
		if value != "" {
			fmt.Fprintf(&b, "%s=%s\n", key, unsafeForUdev.ReplaceAllString(blanks.ReplaceAllString(value, "_"), "_"))
		}
	}
	put("SRPD_ALIAS", alias)
	put("ID_VENDOR", id.Vendor)
	put("ID_MODEL", id.Model)
	put("ID_SCSI_SERIAL", id.Serial)
	// The WWID of twins stays with the one that had it first, whose ID has nothing added.
	if id.WWID == "" || string(id.ID) != fmt.Sprintf("%s-%.12s", id.WWID, id.Fingerprint) {
		return b.Bytes()
	}
	put("ID_SERIAL", id.WWID)
	put("ID_SERIAL_SHORT", id.WWID[1:])
	if naa, ok := strings.CutPrefix(id.WWID, "3"); ok && len(naa) >= 16 {
		put("ID_WWN", "0x"+naa[:16])
		put("ID_WWN_WITH_EXTENSION", "0x"+naa)
		if len(naa) > 16 {
			put("ID_WWN_VENDOR_EXTENSION", "0x"+naa[16:])
		}
	}
	return b.Bytes()
}

func (dir NamesDir) file(id initiator.DiskID) string {
	return filepath.Join(string(dir), export.NamePrefix+string(id))
}

// Write replaces a disk's file, and reports whether that changed it.
func (dir NamesDir) Write(id initiator.Identity, alias string) (changed bool, err error) {
	file, want := dir.file(id.ID), properties(id, alias)
	if have, err := os.ReadFile(file); err == nil && bytes.Equal(have, want) {
		return false, nil
	}
	if err = os.MkdirAll(string(dir), 0o755); err == nil {
		err = os.WriteFile(file+".new", want, 0o644)
	}
	if err == nil {
		err = os.Rename(file+".new", file)
	}
	if err != nil {
		return false, fmt.Errorf("name the device for udev: %w", err)
	}
	return true, nil
}

// Disks lists those that have a file.
func (dir NamesDir) Disks() (ids []initiator.DiskID) {
	entries, _ := os.ReadDir(string(dir))
	for _, e := range entries {
		if id, ok := strings.CutPrefix(e.Name(), export.NamePrefix); ok {
			ids = append(ids, initiator.DiskID(id))
		}
	}
	return ids
}

// Remove is for a disk whose device has gone.
func (dir NamesDir) Remove(id initiator.DiskID) { _ = os.Remove(dir.file(id)) }

// Announce has udev run its rules for the device and its partitions again.
func (d Device) Announce() error {
	files, _ := filepath.Glob(d.file(d.Name + "p*/uevent"))
	var errs []error
	for _, file := range append(files, d.file("uevent")) {
		if err := os.WriteFile(file, []byte("change"), 0); !errors.Is(err, fs.ErrNotExist) {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}
