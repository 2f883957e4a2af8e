// Package config reads what operators write: the TOML file, target strings and discovery rules.
package config

import (
	"fmt"
	"os/user"
	"strconv"
	"time"

	"srpd/initiator"
)

// DefaultPath is where the daemon looks for its file.
const DefaultPath = "/etc/srpd/srpd.toml"

// Limits on what a daemon holds.
const (
	MaxTargets = 1024
	MaxPaths   = 16 // For each target.
)

const (
	maxLUNs        = 4096
	minBufferBytes = 128 << 20
	maxIOThreads   = 64
	byteOrderMark  = "\ufeff"
)

// An Export says how a disk is offered on this host.
type Export string

// The kinds of export.
const (
	ExportDevice Export = "device" // As /dev/nbdX.
	ExportSocket Export = "socket" // As an NBD server on a unix socket.
	ExportUblk   Export = "ublk"   // As /dev/ublkbN.
)

// ParseExport reads "device", "ublk" or "socket".
func ParseExport(s string) (Export, error) {
	if e := Export(s); e == ExportDevice || e == ExportUblk || e == ExportSocket {
		return e, nil
	}
	return "", fmt.Errorf(`%s is not a kind of export: write "device", "ublk" or "socket"`, quote(s))
}

// Options are what [defaults] sets and each target may override.
type Options struct {
	initiator.Settings
	Export Export
	// ReservationKey is registered on each disk that has no key.
	ReservationKey initiator.Key
}

// A Target is a named group of paths. Its Options already include the defaults.
type Target struct {
	Name    string
	Paths   []initiator.Target
	Options Options
}

// Discovery says what the daemon does about targets on the InfiniBand subnet.
type Discovery struct {
	AutoLogin bool
	Rules     Rules         // Those written in the file, then those of its rules_file.
	Interval  time.Duration // Between scans that no event asked for.
}

// A Config is all its files, checked.
type Config struct {
	Defaults  Options
	Targets   []Target
	LUNs      map[LUNName]LUN
	Discovery Discovery

	MetricsListen string // Empty means no metrics.
	SocketGroup   string // May use socket exports; empty means only root.
	BufferBytes   int64  // The pool that all disks share; 0 means the initiator's default.
	IOThreads     int    // The engine's loop and its front loops; 0 means by the number of processors.
	LogLevel      string // "debug", "info", "warn" or "error".

	// Notes name what was accepted but has no effect.
	Notes []string
	// Lines says where each option is set.
	Lines   map[OptionName]Place
	Sources Sources
}

// An OptionName is a key of a [[target]], or of [defaults] if Target is empty.
type OptionName struct{ Target, Key string }

// Default is the configuration of an empty file.
func Default() *Config {
	return &Config{
		Defaults: Options{
			Settings: initiator.Settings{
				Hold:           initiator.DefaultHold,
				CommandTimeout: initiator.DefaultCommandTimeout,
				PathTimeout:    initiator.DefaultPathTimeout,
			},
			Export: ExportDevice,
		},
		Discovery: Discovery{Interval: time.Minute},
		LogLevel:  "info",
	}
}

// SocketGroupID looks SocketGroup up on this host. It is -1 if there is none.
func (c *Config) SocketGroupID() (int, error) {
	name := c.SocketGroup
	if name == "" {
		return -1, nil
	}
	if group, err := user.LookupGroup(name); err == nil {
		name = group.Gid
	}
	id, err := strconv.ParseUint(name, 10, 31)
	if err != nil {
		return 0, fmt.Errorf("socket_group: this host has no group named %s", quote(name))
	}
	return int(id), nil
}
