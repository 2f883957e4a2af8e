// Package events keeps the daemon's log in its state folder, where it outlives a restart and can be read
// with no daemon. It is two files of JSON lines, so its size is bounded.
package events

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"go.uber.org/zap/zapcore"
)

const (
	newerName, olderName = "events", "events.old"
	maxFileBytes         = 512 << 10
	pollEvery            = 200 * time.Millisecond
)

// An Event is a line of the log.
type Event struct {
	Time    time.Time `json:"time"`
	Level   string    `json:"level"`
	Message string    `json:"message"`
	// Disk, Device, Alias and Error are there if the line has them apart from its message.
	Disk   string `json:"disk,omitempty"`
	Device string `json:"device,omitempty"`
	Alias  string `json:"alias,omitempty"`
	Error  string `json:"error,omitempty"`
}

// Encoder writes lines that decode as Events.
func Encoder() zapcore.Encoder {
	return zapcore.NewJSONEncoder(zapcore.EncoderConfig{
		TimeKey: "time", LevelKey: "level", MessageKey: "message",
		EncodeTime: zapcore.RFC3339NanoTimeEncoder, EncodeLevel: zapcore.LowercaseLevelEncoder, EncodeDuration: zapcore.StringDurationEncoder,
	})
}

// A History is the state folder that holds one.
type History string

func (h History) path(name string) string { return filepath.Join(string(h), name) }

// Write appends whole lines. It opens the file each time, since the folder may have been made anew.
func (h History) Write(lines []byte) (int, error) {
	if info, err := os.Stat(h.path(newerName)); err == nil && info.Size()+int64(len(lines)) > maxFileBytes {
		if err := os.Rename(h.path(newerName), h.path(olderName)); err != nil {
			return 0, err
		}
	}
	file, err := os.OpenFile(h.path(newerName), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return 0, err
	}
	n, err := file.Write(lines)
	return n, errors.Join(err, file.Close())
}

// Read shows each event, oldest first. With follow it goes on until ctx ends or show fails.
func (h History) Read(ctx context.Context, follow bool, show func(Event) error) error {
	older, newer := &reader{}, &reader{}
	defer older.close()
	defer newer.close()
	if err := older.catchUp(h.path(olderName), show); err != nil {
		return err
	}
	for {
		if err := newer.catchUp(h.path(newerName), show); err != nil || !follow {
			return err
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(pollEvery):
		}
	}
}

type reader struct {
	file    *os.File
	lines   *bufio.Reader
	partial []byte
}

func (r *reader) close() {
	if r.file != nil {
		_ = r.file.Close()
	}
}

// catchUp finishes a file that has been renamed before it turns to the new one.
func (r *reader) catchUp(path string, show func(Event) error) error {
	next, err := os.Open(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("read the events: %w", err)
	}
	if err := r.drain(show); err != nil || next == nil {
		return err
	}
	was, _ := r.file.Stat()
	if is, _ := next.Stat(); os.SameFile(was, is) {
		return next.Close()
	}
	r.close()
	*r = reader{file: next, lines: bufio.NewReader(next)}
	return r.drain(show)
}

// drain passes over a line that a full disk or a crash has cut short.
func (r *reader) drain(show func(Event) error) error {
	for r.file != nil {
		part, err := r.lines.ReadBytes('\n')
		if r.partial = append(r.partial, part...); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return fmt.Errorf("read the events: %w", err)
		}
		var e Event
		line := r.partial
		if r.partial = nil; json.Unmarshal(line, &e) == nil {
			if err := show(e); err != nil {
				return err
			}
		}
	}
	return nil
}
