package state

import (
	"bytes"
	"crypto/sha256"
	"encoding/gob"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"srpd/initiator"
)

// The file is this line, the SHA-256 of the rest, and a gob of unflushedFile.
const (
	unflushedName  = "unflushed"
	unflushedMagic = "srpd unflushed 1\n"
)

type unflushedFile struct {
	Boot   string
	Uptime time.Duration
	Disks  map[initiator.DiskID]initiator.Leftovers
}

// Unflushed is what the last daemon could not flush before it stopped.
type Unflushed struct {
	Disks map[initiator.DiskID]initiator.Leftovers
	// Age is initiator.Forever if the host has restarted since. Old writes must not be replayed,
	// because another host may have used the LUN meanwhile.
	Age time.Duration
}

func now() (boot string, uptime time.Duration) {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	var t unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &t) // Linux has had this clock since 2.6.39.
	return string(id), time.Duration(t.Nano())
}

// SaveUnflushed leaves writes for the next daemon.
func (d *Dir) SaveUnflushed(disks map[initiator.DiskID]initiator.Leftovers) error {
	if len(disks) == 0 {
		return nil
	}
	f := unflushedFile{Disks: disks}
	f.Boot, f.Uptime = now()
	head := len(unflushedMagic) + sha256.Size
	buf := bytes.NewBuffer(make([]byte, head))
	if err := gob.NewEncoder(buf).Encode(f); err != nil {
		return err
	}
	data := buf.Bytes()
	sum := sha256.Sum256(data[head:])
	copy(data[copy(data, unflushedMagic):], sum[:])
	if err := d.write(unflushedName, data); err != nil {
		return fmt.Errorf("save unflushed writes: %w", err)
	}
	return nil
}

// TakeUnflushed returns those writes once and for all. The file is gone for good before any can be
// replayed, since a second replay would land on newer data. After an error, writes may be lost.
func (d *Dir) TakeUnflushed() (Unflushed, error) {
	path := d.path(unflushedName)
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return Unflushed{}, nil
	}
	var f unflushedFile
	if err == nil {
		err = f.decode(data)
	}
	if err != nil {
		return Unflushed{}, errors.Join(fmt.Errorf("%s: %w; it is kept as %[1]s.damaged", path, err), os.Rename(path, path+".damaged"))
	}
	if err := errors.Join(os.Remove(path), d.dir.Sync()); err != nil {
		return Unflushed{}, err
	}
	u := Unflushed{Disks: f.Disks, Age: initiator.Forever}
	if boot, uptime := now(); boot == f.Boot && uptime >= f.Uptime {
		u.Age = uptime - f.Uptime
	}
	return u, nil
}

// HasUnflushed reports whether a file is there that a later daemon would replay.
func (d *Dir) HasUnflushed() bool {
	_, err := os.Lstat(d.path(unflushedName))
	return err == nil
}

func (f *unflushedFile) decode(data []byte) error {
	rest, ok := bytes.CutPrefix(data, []byte(unflushedMagic))
	if !ok || len(rest) < sha256.Size || sha256.Sum256(rest[sha256.Size:]) != [sha256.Size]byte(rest) {
		return errors.New("it is damaged, or from a newer srpd")
	}
	return gob.NewDecoder(bytes.NewReader(rest[sha256.Size:])).Decode(f)
}
