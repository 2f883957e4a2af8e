package state

// Each disk has one file in the marks folder, and the ending of its name is the mark. A rename needs
// no free block, so a loss can be recorded on a full disk. One more is named after the host's boot.

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"srpd/initiator"
	"srpd/internal/text"
)

const (
	marksName      = "marks"
	bootEnding     = ".boot"
	maxReasonBytes = 1024
)

// A Standing says whether a disk's acknowledged writes are safe. Each is worse than the one before.
type Standing uint8

const (
	// Safe writes are stored, or in a cache that is not known to have failed.
	Safe Standing = iota
	// AtRisk writes may be known only to the disk's record, and are lost with it.
	AtRisk
	// Lost writes make flushes fail.
	Lost
)

var endings = [...]string{Safe: ".safe", AtRisk: ".risk", Lost: ".lost"}

// A Mark is a disk's standing. The reason for a loss is kept if there is room.
type Mark struct {
	Standing Standing
	Reason   string
}

func (d *Dir) markPath(id initiator.DiskID, s Standing) string {
	return filepath.Join(d.name, marksName, url.PathEscape(string(id))+endings[s])
}

// LoadMarks reads them all, and whether the host is known to have restarted since. It comes before SetMarks.
func (d *Dir) LoadMarks() (_ map[initiator.DiskID]Mark, rebooted bool, _ error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	files, err := os.ReadDir(d.path(marksName))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, false, fmt.Errorf("read which disks have lost writes: %w", err)
	}
	for standing, ending := range endings {
		for _, file := range files {
			name := file.Name()
			if filepath.Ext(name) != ending {
				continue
			}
			if id, err := url.PathUnescape(name[:len(name)-len(ending)]); err == nil {
				d.loadMark(initiator.DiskID(id), Standing(standing))
			}
		}
	}
	for _, file := range files {
		if boot, ok := strings.CutSuffix(file.Name(), bootEnding); ok && d.boot != bootID() {
			d.boot = boot
		}
	}
	return maps.Clone(d.marks), d.boot != "" && d.boot != bootID(), nil
}

func (d *Dir) loadMark(id initiator.DiskID, s Standing) {
	if milder, both := d.marks[id]; both {
		_ = os.Remove(d.markPath(id, milder.Standing))
	}
	var reason []byte
	if s == Lost {
		if file, err := os.Open(d.markPath(id, s)); err == nil {
			reason, _ = io.ReadAll(io.LimitReader(file, maxReasonBytes))
			_ = file.Close()
		}
	}
	d.marks[id] = Mark{s, text.Clean(string(reason))}
}

// SetMarks durably makes these the only marks. It carries on past one that fails.
func (d *Dir) SetMarks(want map[initiator.DiskID]Mark) error {
	defer d.beginWrite()()
	err := d.relock()
	if err == nil {
		err = d.setMarks(want)
	}
	if d.marksErr = nil; err != nil {
		d.marksErr = fmt.Errorf("record which disks have lost writes: %w", err)
	}
	return d.marksErr
}

func (d *Dir) setMarks(want map[initiator.DiskID]Mark) (firstErr error) {
	if !d.has(marksName) {
		clear(d.marks)
		if d.boot = ""; len(want) == 0 {
			return nil
		}
		if err := errors.Join(os.Mkdir(d.path(marksName), 0o700), d.dir.Sync()); err != nil {
			return err
		}
	}
	changed := d.marksErr != nil
	note := func(err error) {
		if changed = true; firstErr == nil {
			firstErr = err
		}
	}
	for id, old := range d.marks {
		if _, stays := want[id]; !stays {
			note(d.removeMark(id, old))
		}
	}
	for id, m := range want {
		if old, ok := d.marks[id]; !ok || old.Standing != m.Standing {
			note(d.setMark(id, m))
		}
	}
	if d.boot != bootID() {
		note(d.setBoot())
	}
	if changed {
		note(syncFolder(d.path(marksName)))
	}
	return firstErr
}

func (d *Dir) removeMark(id initiator.DiskID, old Mark) error {
	if err := os.Remove(d.markPath(id, old.Standing)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	delete(d.marks, id)
	return nil
}

func (d *Dir) setMark(id initiator.DiskID, m Mark) error {
	path := d.markPath(id, m.Standing)
	err := renameOrMake(d.markPath(id, d.marks[id].Standing), path)
	if err == nil {
		_ = os.WriteFile(path, []byte(m.Reason), 0o600)
		d.marks[id] = m
	}
	return err
}

func (d *Dir) setBoot() error {
	folder := d.path(marksName)
	err := renameOrMake(filepath.Join(folder, d.boot+bootEnding), filepath.Join(folder, bootID()+bootEnding))
	if err == nil {
		d.boot = bootID()
	}
	return err
}

func renameOrMake(from, to string) error {
	if err := os.Rename(from, to); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return os.WriteFile(to, nil, 0o600)
}

func syncFolder(path string) error {
	folder, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(folder.Sync(), folder.Close())
}
