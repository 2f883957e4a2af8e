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

	"github.com/google/renameio/v2"

	"srpd/initiator"
	"srpd/internal/export"
	"srpd/internal/sysfs"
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
	return dir.replace(dir.file(id.ID), properties(id, alias))
}

func (dir NamesDir) replace(file string, want []byte) (changed bool, err error) {
	if have, err := os.ReadFile(file); err == nil && bytes.Equal(have, want) {
		return false, nil
	}
	if err = os.MkdirAll(string(dir), 0o755); err == nil {
		err = renameio.WriteFile(file, want, 0o644, renameio.WithTempDir(string(dir)))
	}
	if err != nil {
		return false, fmt.Errorf("name the device for udev: %w", err)
	}
	return true, nil
}

// A Note is what sysfs does not say of an NBD device, or not without waiting. It is a file of the device's name.
type Note struct {
	BlockBytes int // 0 if it is unknown.
	// Dead says that it has been disconnected. It looks the same until it is closed, but must have no links.
	Dead bool
}

const noteFormat = "SRPD_BLOCK_BYTES=%d\nSRPD_DEAD=%t\n"

// Note gives the zero value for a device that has none.
func (dir NamesDir) Note(device string) (n Note, err error) {
	text, err := sysfs.Read(filepath.Join(string(dir), device))
	_, _ = fmt.Sscanf(text+"\n", noteFormat, &n.BlockBytes, &n.Dead)
	return n, err
}

// SetNote replaces a device's.
func (dir NamesDir) SetNote(device string, n Note) error {
	_, err := dir.replace(filepath.Join(string(dir), device), fmt.Appendf(nil, noteFormat, n.BlockBytes, n.Dead))
	return err
}

// DropNote leaves a device without one.
func (dir NamesDir) DropNote(device string) { _ = os.Remove(filepath.Join(string(dir), device)) }

// Disks lists those that have a file.
func (dir NamesDir) Disks() (ids []initiator.DiskID, err error) {
	names, err := sysfs.List(string(dir))
	for _, name := range names {
		if id, ok := strings.CutPrefix(name, export.NamePrefix); ok {
			ids = append(ids, initiator.DiskID(id))
		}
	}
	return ids, err
}

// Remove is for a disk whose device has gone.
func (dir NamesDir) Remove(id initiator.DiskID) { _ = os.Remove(dir.file(id)) }

// Announce has udev run its rules for the device and its partitions again.
func (d Device) Announce() error {
	partitions, err := d.partitionNames()
	errs := []error{err}
	for _, dir := range append(partitions, ".") {
		if err := os.WriteFile(d.file(dir+"/uevent"), []byte("change"), 0); !errors.Is(err, fs.ErrNotExist) {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}
