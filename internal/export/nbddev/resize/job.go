package resize

import (
	"context"
	"encoding/json"
	"os"
	"time"

	"github.com/google/renameio/v2"

	"srpd/nbd"
)

const lockTimeout = 10 * time.Second

// A Job is the agent's part of a resize.
type Job struct {
	Dir       Dir
	Device    nbd.Device
	SizeBytes int64
	Loans     wireLoans // The daemon's.
}

// Run must be called on the main thread. The others end at a kill, and the kernel lends the descriptors
// of a process only while that one has not.
func (j Job) Run() error {
	ctx, cancel := context.WithTimeout(context.Background(), lockTimeout)
	defer cancel()
	lock, err := j.Dir.lockAlone(ctx)
	if err != nil {
		return err
	}
	defer unlock(lock)
	w, err := j.Loans.borrow()
	if err != nil {
		return err
	}
	defer w.close()
	lent, err := w.lend()
	if err != nil {
		return err
	}
	text, err := json.Marshal(record{j.Device.Backend, lent})
	if err != nil {
		return err
	}
	file := j.Dir.recordFile(j.Device)
	if err := renameio.WriteFile(file, text, 0o600, renameio.WithTempDir(string(j.Dir))); err != nil {
		return err
	}
	defer func() { _ = os.Remove(file) }()
	return j.Device.Resize(j.SizeBytes)
}
