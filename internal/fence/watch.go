package fence

// The watchdog's check covers only devices that "on" has registered since the boot. After its reboot a fenced
// host is still preempted until the cluster lets it in, and must not be rebooted again meanwhile.

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"srpd/initiator"
	"srpd/internal/control"
)

// ErrFenced is the outcome of a check on a host whose key is gone.
var ErrFenced = errors.New("this host has been fenced")

// A WatchList is a folder under /run, with an empty file for each disk's ID.
type WatchList string

func (w WatchList) add(id string) error {
	if err := os.MkdirAll(string(w), 0o755); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(string(w), filepath.Base(id)), nil, 0o644)
}

// Check goes by the daemon's status, which has read the keys within the last 5 s.
func (w WatchList) Check(ctx context.Context, status func(context.Context) (control.Status, error)) error {
	watched, err := os.ReadDir(string(w))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	now, err := status(ctx)
	if err != nil {
		return err
	}
	for _, d := range now.Devices {
		isWatched := slices.ContainsFunc(watched, func(e fs.DirEntry) bool { return e.Name() == d.ID })
		if isWatched && d.Reservation != nil && d.Reservation.State == string(initiator.KeyPreempted) {
			return fmt.Errorf("%w: key %s is gone from %s", ErrFenced, d.Reservation.Key, d.Label())
		}
	}
	return nil
}
