package state

import (
	"bytes"
	"crypto/sha256"
	"encoding/gob"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"srpd/initiator"
)

// The file is this line, the SHA-256 of the rest, and a gob of unflushedFile.
const (
	unflushedName  = "unflushed"
	unflushedMagic = "srpd unflushed 1\n"
)

// unflushedFile may gain fields, so long as the zero value of each suits a file without it.
type unflushedFile struct {
	Boot      string
	Uptime    time.Duration
	Disks     map[initiator.DiskID]initiator.Leftovers
	Witnesses map[initiator.DiskID][]initiator.Witness
	Unused    map[initiator.DiskID]bool
}

// Unflushed is what a daemon that stops leaves to the next.
type Unflushed struct {
	Disks     map[initiator.DiskID]initiator.Leftovers
	Witnesses map[initiator.DiskID][]initiator.Witness
	// Unused holds the disks that had no user when their export went away with the daemon.
	Unused map[initiator.DiskID]bool
	// Age is that of the file, or initiator.Forever if the host has restarted since. Old writes must
	// not be replayed, because another host may have used the LUN meanwhile.
	Age time.Duration
}

var bootID = sync.OnceValue(func() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return string(bytes.TrimSpace(id))
})

var uptime = func() time.Duration {
	var t unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &t) // Linux has had this clock since 2.6.39.
	return time.Duration(t.Nano())
}

// SaveUnflushed leaves all of u but its Age for the next daemon.
func (d *Dir) SaveUnflushed(u Unflushed) error {
	if len(u.Disks) == 0 {
		return nil
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	f := unflushedFile{bootID(), uptime(), u.Disks, u.Witnesses, u.Unused}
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
	u := Unflushed{f.Disks, f.Witnesses, f.Unused, initiator.Forever}
	if now := uptime(); strings.TrimSpace(f.Boot) == bootID() && now >= f.Uptime {
		u.Age = now - f.Uptime
	}
	return u, nil
}

// HasUnflushed reports whether a file is there that a later daemon would replay.
func (d *Dir) HasUnflushed() bool { return d.has(unflushedName) }

func (f *unflushedFile) decode(data []byte) error {
	rest, ok := bytes.CutPrefix(data, []byte(unflushedMagic))
	if !ok || len(rest) < sha256.Size || sha256.Sum256(rest[sha256.Size:]) != [sha256.Size]byte(rest) {
		return errors.New("it is damaged, or from a newer srpd")
	}
	return gob.NewDecoder(bytes.NewReader(rest[sha256.Size:])).Decode(f)
}
