// Package config reads what operators write: the TOML file, target strings and discovery rules.
package config

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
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
	maxFileBytes   = 8 << 20 // Holds MaxTargets with MaxPaths each.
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

// A Config is a whole file, checked.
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
	Lines map[OptionName]int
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

// Load reads and checks a file. The error has a line for each mistake, with its place. It wraps
// fs.ErrNotExist only if that very file is missing.
func Load(path string) (*Config, error) {
	data, err := readFile(path)
	if err != nil {
		if cause, ok := errors.AsType[*fs.PathError](err); ok {
			err = cause.Err
		}
		return nil, fmt.Errorf("read %s: %w", path, err)
	}
	return decode(path, data)
}

func readFile(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, maxFileBytes+1))
	if len(data) > maxFileBytes {
		return nil, fmt.Errorf("the file is larger than %d MiB", maxFileBytes>>20)
	}
	return data, err
}
