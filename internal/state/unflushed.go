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

// A gob goes by the names of fields, so these are a stored format. They may gain fields, so long as the
// zero value of each suits a file without it.
type (
	unflushedFile struct {
		Boot   string
		Uptime time.Duration
		Disks  map[string]unflushedDisk
		Unused map[string]bool
	}
	unflushedDisk struct {
		Lost, Fenced, Tracked, Kept bool
		// Writes are only read. A LUN's bytes are no longer put on the host's disk.
		Writes []unflushedWrite
	}
	unflushedWrite struct {
		Offset, Length int64
		Data           []byte
		Age            time.Duration
	}
)

// Leftovers are those of one disk.
type Leftovers struct {
	initiator.Leftovers
	Lost bool
}

// Unflushed is what a daemon that stops leaves to the next.
type Unflushed struct {
	Disks map[initiator.DiskID]Leftovers
	// Unused holds the disks that had no user when their export went away with the daemon.
	Unused map[initiator.DiskID]bool
	// Age is that of the file, or initiator.Forever if the host has restarted since. Old writes must
	// not be replayed, because another host may have used the LUN meanwhile.
	Age time.Duration
}

const bootIDFile = "/proc/sys/kernel/random/boot_id"

var bootID = sync.OnceValue(func() string {
	id, _ := os.ReadFile(bootIDFile)
	return string(bytes.TrimSpace(id))
})

// Uptime reads a clock that all processes of the host share.
func Uptime() time.Duration { return uptime() }

var uptime = func() time.Duration {
	var t unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &t) // Linux has had this clock since 2.6.39.
	return time.Duration(t.Nano())
}

// SaveUnflushed leaves all of u but its Age and any Writes for the next daemon.
func (d *Dir) SaveUnflushed(u Unflushed) error {
	if len(u.Disks) == 0 {
		return nil
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	f := unflushedFile{bootID(), uptime(), map[string]unflushedDisk{}, map[string]bool{}}
	for id, left := range u.Disks {
		f.Disks[string(id)] = unflushedDisk{Lost: left.Lost, Fenced: left.Fenced, Tracked: left.Tracked, Kept: left.Kept}
		f.Unused[string(id)] = u.Unused[id]
	}
	head := len(unflushedMagic) + sha256.Size
	buf := bytes.NewBuffer(make([]byte, head))
	if err := gob.NewEncoder(buf).Encode(f); err != nil {
		return err
	}
	data := buf.Bytes()
	sum := sha256.Sum256(data[head:])
	copy(data[copy(data, unflushedMagic):], sum[:])
	if err := d.write(unflushedName, data); err != nil {
		return fmt.Errorf("record the stop: %w", err)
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
	u := Unflushed{map[initiator.DiskID]Leftovers{}, map[initiator.DiskID]bool{}, initiator.Forever}
	for id, stored := range f.Disks {
		left := initiator.Leftovers{Fenced: stored.Fenced, Tracked: stored.Tracked, Kept: stored.Kept}
		for _, w := range stored.Writes {
			left.Writes = append(left.Writes, initiator.KeptWrite{Offset: w.Offset, Length: w.Length, Data: w.Data, Age: w.Age})
		}
		u.Disks[initiator.DiskID(id)], u.Unused[initiator.DiskID(id)] = Leftovers{left, stored.Lost}, f.Unused[id]
	}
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
