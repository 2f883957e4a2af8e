// Package state is what the daemon keeps on disk: the logins to bring back, the disks that they
// served, and writes that a stop during an outage left unflushed.
package state

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
)

const (
	// Version is that of the state file. Every release reads all earlier ones.
	Version = 1

	fileName     = "state.json"
	maxFileBytes = 64 << 20
)

// State is the state file.
type State struct {
	Version int      `json:"version"`
	Targets []Target `json:"targets"`
	Disks   []Disk   `json:"disks"`
	// Unfenced lists disks that were given up while a write of ours could still land on them.
	Unfenced []initiator.DiskID `json:"unfenced,omitempty"`
}

// A Target is remembered whatever its origin, so that a device in use never loses its way.
type Target struct {
	Name     string         `json:"name"`
	Origin   control.Origin `json:"origin"`
	Export   config.Export  `json:"export,omitempty"` // Empty follows the config.
	ReadOnly bool           `json:"read_only,omitempty"`
	Paths    []Path         `json:"paths"`
	// Policy is for a configured target, in case the config drops it while its device is in use.
	Policy *Policy `json:"policy,omitempty"`
}

// A Policy is the settings that must not fall back to their defaults under a live device.
type Policy struct {
	NoFence            bool            `json:"no_fence,omitempty"`
	FUA                bool            `json:"fua,omitempty"`
	Trust              bool            `json:"trust,omitempty"`
	ReadOnly           bool            `json:"read_only,omitempty"`
	ResumeUnidentified bool            `json:"resume_unidentified,omitempty"`
	Hold               time.Duration   `json:"hold_ns,omitempty"`
	LUNs               []initiator.LUN `json:"luns,omitempty"`
}

// NewPolicy records settings.
func NewPolicy(s initiator.Settings) *Policy {
	return &Policy{
		s.Fence == initiator.FenceNone, s.Unflushed == initiator.UnflushedFUA, s.Unflushed == initiator.UnflushedTrust,
		s.ReadOnly, s.ResumeUnidentified, s.Hold, s.LUNs,
	}
}

// Settings gives the record back.
func (p Policy) Settings() initiator.Settings {
	s := initiator.Settings{ReadOnly: p.ReadOnly, ResumeUnidentified: p.ResumeUnidentified, Hold: p.Hold, LUNs: p.LUNs}
	if p.NoFence {
		s.Fence = initiator.FenceNone
	}
	if p.FUA {
		s.Unflushed = initiator.UnflushedFUA
	} else if p.Trust {
		s.Unflushed = initiator.UnflushedTrust
	}
	return s
}

// A Path is one session.
type Path struct {
	Name     string `json:"name"`
	Spec     string `json:"spec"`
	Disabled bool   `json:"disabled,omitempty"`
}

// A Disk is what a LUN has to prove after a restart.
type Disk struct {
	ID          initiator.DiskID `json:"id"`
	Fingerprint string           `json:"fingerprint"`
	BlockBytes  int              `json:"block_bytes"`
	SizeBytes   int64            `json:"size_bytes"`
	ReadOnly    bool             `json:"read_only,omitempty"`
	WWID        string           `json:"wwid"`
	Vendor      string           `json:"vendor"`
	Model       string           `json:"model"`
	Serial      string           `json:"serial"`
	Homes       []Home           `json:"homes"`
}

// A Home is a LUN on a named path.
type Home struct {
	Path string        `json:"path"`
	LUN  initiator.LUN `json:"lun"`
}

// NewDisk records a disk.
func NewDisk(i initiator.Info, homes []Home) Disk {
	return Disk{i.ID, i.Fingerprint, i.BlockBytes, i.SizeBytes, i.ReadOnly, i.WWID, i.Vendor, i.Model, i.Serial, homes}
}

// Info gives the record back. Until a path says otherwise, the disk may have a cache.
func (d Disk) Info() initiator.Info {
	return initiator.Info{
		Identity: initiator.Identity{
			ID: d.ID, Fingerprint: d.Fingerprint, BlockBytes: d.BlockBytes,
			WWID: d.WWID, Vendor: d.Vendor, Model: d.Model, Serial: d.Serial,
		},
		SizeBytes: d.SizeBytes, ReadOnly: d.ReadOnly, WriteCache: true,
	}
}

// A Dir is a state folder, locked against other daemons.
type Dir struct {
	dir   *os.File
	saved []byte
}

// Open makes the folder if need be, and locks it.
func Open(path string) (*Dir, error) {
	if err := os.MkdirAll(path, 0o700); err != nil {
		return nil, fmt.Errorf("make the state folder: %w", err)
	}
	dir, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("open the state folder: %w", err)
	}
	if err := unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		_ = dir.Close()
		if errors.Is(err, unix.EWOULDBLOCK) {
			return nil, fmt.Errorf("%w with the state in %s", ErrLocked, path)
		}
		return nil, fmt.Errorf("lock %s: %w", path, err)
	}
	return &Dir{dir: dir}, nil
}

// ErrLocked is a folder that is in use.
var ErrLocked = errors.New("another srpd daemon is already running")

// Close releases the lock.
func (d *Dir) Close() error { return d.dir.Close() }

func (d *Dir) path(name string) string { return filepath.Join(d.dir.Name(), name) }

// Load reads the state. With no file it is empty.
func (d *Dir) Load() (State, error) {
	path := d.path(fileName)
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return State{}, nil
	} else if err != nil {
		return State{}, err
	}
	defer func() { _ = file.Close() }()
	data, err := io.ReadAll(io.LimitReader(file, maxFileBytes))
	if err != nil {
		return State{}, err
	}
	var header struct{ Version int }
	if json.Unmarshal(data, &header) == nil && header.Version > Version {
		return State{}, fmt.Errorf("%s has format %d, from a newer srpd; this one reads up to %d. "+
			"It is left as it is: install the newer srpd again", path, header.Version, Version)
	}
	s, err := parse(data)
	if err != nil {
		return State{}, fmt.Errorf("%s is damaged (%w). It is left as it is: repair it, or move it aside and "+
			"repeat each 'srpd login', which takes over the devices that are still there", path, err)
	}
	d.saved = data
	return s, nil
}

func parse(data []byte) (s State, err error) {
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields() // A mangled key would otherwise drop its value in silence.
	if err := decoder.Decode(&s); err != nil {
		return s, err
	}
	if _, err := decoder.Token(); !errors.Is(err, io.EOF) {
		return s, errors.New("something follows its end")
	}
	if s.Version < 1 {
		return s, errors.New("it has no version")
	}
	return s, s.check()
}

func (s State) check() error {
	names := map[string]bool{}
	unique := func(kind, name string) error {
		if name == "" || names[kind+name] {
			return fmt.Errorf("the %s name %q is empty or repeated", kind, name)
		}
		names[kind+name] = true
		return nil
	}
	var errs []error
	for _, t := range s.Targets {
		errs = append(errs, unique("target", t.Name), config.CheckName(t.Name))
		if t.Origin != control.OriginLogin && t.Origin != control.OriginConfig && t.Origin != control.OriginDiscovery {
			errs = append(errs, fmt.Errorf("target %q has the origin %q", t.Name, t.Origin))
		}
		if t.Export != "" {
			_, err := config.ParseExport(string(t.Export))
			errs = append(errs, err)
		}
		for _, p := range t.Paths {
			_, _, err := config.ParseTarget(p.Spec)
			errs = append(errs, err, unique("path", p.Name))
		}
	}
	for _, d := range s.Disks {
		errs = append(errs, unique("disk", string(d.ID)))
		if d.BlockBytes < 512 || d.SizeBytes <= 0 || d.SizeBytes%int64(d.BlockBytes) != 0 {
			errs = append(errs, fmt.Errorf("disk %q has %d bytes in blocks of %d", d.ID, d.SizeBytes, d.BlockBytes))
		}
	}
	return errors.Join(errs...)
}

// Save replaces the state atomically and durably, unless nothing has changed.
func (d *Dir) Save(s State) error {
	s.Version = Version
	data, err := json.MarshalIndent(s, "", "  ")
	if err != nil {
		return err
	}
	if data = append(data, '\n'); bytes.Equal(data, d.saved) || d.saved == nil && len(s.Targets)+len(s.Disks) == 0 {
		return nil
	}
	if err := d.write(fileName, data); err != nil {
		return fmt.Errorf("save the state: %w", err)
	}
	d.saved = data
	return nil
}

func (d *Dir) write(name string, data []byte) error {
	temporary := d.path(name + ".new")
	file, err := os.OpenFile(temporary, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	if _, err = file.Write(data); err == nil {
		err = file.Sync()
	}
	if err = errors.Join(err, file.Close()); err == nil {
		err = os.Rename(temporary, d.path(name))
	}
	if err != nil {
		_ = os.Remove(temporary)
		return err
	}
	return d.dir.Sync()
}
