// Package state is what the daemon keeps on disk: the logins to bring back and the disks that they
// served (state.go), which of those have lost writes (marks.go), what a stop leaves to the next daemon
// (unflushed.go), and what even a kill does (records.go).
package state

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"time"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
)

const (
	// Version is that of the state file. Every release reads all earlier ones.
	Version = 3

	fileName = "state.json"
)

// State is the state file.
type State struct {
	Version int      `json:"version"`
	Targets []Target `json:"targets"`
	Disks   []Disk   `json:"disks"`
	// Unfenced lists disks that were given up while a write of ours could still land on them.
	Unfenced []initiator.DiskID `json:"unfenced,omitempty"`
	Twins    []Twin             `json:"twins,omitempty"`
	// Attached holds the operator's choices. A disk that is not in it is attached, unless it is a management LUN.
	Attached map[initiator.DiskID]bool `json:"attached,omitempty"`

	Registrations []Registration `json:"registrations,omitempty"`
}

// A Target is remembered whatever its origin, so that a device in use never loses its way.
type Target struct {
	Name     string            `json:"name"`
	Origin   control.Origin    `json:"origin"`
	Export   config.Export     `json:"export,omitempty"` // Empty follows the config.
	ReadOnly bool              `json:"read_only,omitempty"`
	Sharing  initiator.Sharing `json:"sharing,omitempty"` // As a login has set it.
	Paths    []Path            `json:"paths"`
	// Policy is for a configured target, in case the config drops it while its device is in use.
	Policy *Policy `json:"policy,omitempty"`
}

// A Policy is the settings that must not fall back to their defaults under a live device.
type Policy struct {
	NoFence            bool              `json:"no_fence,omitempty"`
	FUA                bool              `json:"fua,omitempty"`
	Trust              bool              `json:"trust,omitempty"`
	ReadOnly           bool              `json:"read_only,omitempty"`
	ResumeUnidentified bool              `json:"resume_unidentified,omitempty"` // Only read: every such LUN resumes.
	Hold               time.Duration     `json:"hold_ns,omitempty"`
	LUNs               []initiator.LUN   `json:"luns,omitempty"`
	Sharing            initiator.Sharing `json:"sharing,omitempty"`
	Replay             bool              `json:"replay_at_once,omitempty"`
}

// NewPolicy records settings.
func NewPolicy(s initiator.Settings) *Policy {
	return &Policy{
		NoFence: s.Fence == initiator.FenceNone, ReadOnly: s.ReadOnly, Hold: s.Hold, LUNs: s.LUNs, Sharing: s.Sharing,
		FUA: s.Unflushed == initiator.UnflushedFUA, Trust: s.Unflushed == initiator.UnflushedTrust, Replay: s.Unflushed == initiator.UnflushedReplay,
	}
}

// Settings gives the record back.
func (p Policy) Settings() initiator.Settings {
	s := initiator.Settings{ReadOnly: p.ReadOnly, Hold: p.Hold, LUNs: p.LUNs, Sharing: p.Sharing}
	if p.NoFence {
		s.Fence = initiator.FenceNone
	}
	switch {
	case p.FUA:
		s.Unflushed = initiator.UnflushedFUA
	case p.Trust:
		s.Unflushed = initiator.UnflushedTrust
	case p.Replay:
		s.Unflushed = initiator.UnflushedReplay
	}
	return s
}

// A Path is one session.
type Path struct {
	Name     string `json:"name"`
	Spec     string `json:"spec"`
	Disabled bool   `json:"disabled,omitempty"`
	// OwnID is unset for the paths of earlier versions, which keep the initiator port ID zero on iWARP.
	OwnID bool `json:"own_id,omitempty"`
}

// Load reads the state. With no file it is empty.
func (d *Dir) Load() (State, error) {
	path := d.path(fileName)
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return State{}, nil
	} else if err != nil {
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
	if s.Version < 3 {
		s.migrateLocations()
	}
	return s, s.check()
}

// migrateLocations marks those of version 1 as unproven, since it merged paths on their names alone. A disk that is
// left with no proven location is the LUN that it was first found at.
func (s State) migrateLocations() {
	for _, d := range s.Disks {
		for i := range d.Locations {
			d.Locations[i].Unproven = d.Locations[i].Unproven || s.Version == 1
		}
		if len(d.Locations) > 0 && !slices.ContainsFunc(d.Locations, func(h Location) bool { return !h.Unproven }) {
			d.Locations[0].Unproven = false
		}
	}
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
		errs = append(errs, checkWord(t.Export, config.ParseExport), checkWord(t.Sharing, config.ParseSharing))
		if t.Policy != nil {
			errs = append(errs, checkWord(t.Policy.Sharing, config.ParseSharing))
		}
		for _, p := range t.Paths {
			_, _, err := config.ParseTarget(p.Spec)
			errs = append(errs, err, unique("path", p.Name))
		}
	}
	for _, r := range s.Registrations {
		errs = append(errs, unique("registered disk", string(r.ID)), r.check())
	}
	for _, d := range s.Disks {
		errs = append(errs, unique("disk", string(d.ID)), checkWord(d.Export, config.ParseExport))
		if d.BlockBytes < 512 || d.SizeBytes <= 0 || d.SizeBytes%int64(d.BlockBytes) != 0 {
			errs = append(errs, fmt.Errorf("disk %q has %d bytes in blocks of %d", d.ID, d.SizeBytes, d.BlockBytes))
		}
	}
	return errors.Join(errs...)
}

func checkWord[Word ~string](w Word, parse func(string) (Word, error)) error {
	parsed, err := parse(string(w))
	if parsed == w {
		return nil
	}
	return cmp.Or(err, fmt.Errorf("%q should be %q", w, parsed))
}

// Save replaces the state atomically and durably, unless nothing has changed.
func (d *Dir) Save(s State) error {
	s.Version = Version
	data, err := json.MarshalIndent(s, "", "  ")
	if err != nil {
		return err
	}
	data = append(data, '\n')

	defer d.beginWrite()()
	err = d.relock()
	unchanged := bytes.Equal(data, d.saved) && d.has(fileName) || d.saved == nil && len(s.Targets)+len(s.Disks) == 0
	if err == nil && !unchanged {
		if err = d.write(fileName, data); err == nil {
			d.saved = data
		}
	}
	if d.saveErr = nil; err != nil {
		d.saveErr = fmt.Errorf("save the state: %w", err)
	}
	return d.saveErr
}
