package blockdev

import (
	"context"
	"strconv"
	"sync"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"srpd/internal/backoff"
	"srpd/internal/wake"
)

var retry = backoff.Schedule{First: 100 * time.Millisecond, Limit: time.Minute}

const (
	// recheckEvery is how soon a write protection that somebody has cleared is set again.
	recheckEvery = 5 * time.Second
)

var tuning = []Attribute{
	{File: "queue/io_timeout", Value: "900"}, // How soon a request is resent to a new daemon. It fails nothing.
	{File: "queue/scheduler", Value: "none"},
	{File: "queue/max_sectors_kb", Value: "1024"}, // A request then always fits the disk's reserve.
	{File: "queue/io_timeout", Value: "1000"},     // This value marks a device as set up.
}

// A blockAgent does the jobs that open a device or change its queue.
type blockAgent interface {
	Prepare(context.Context, Device, Setup) (warning string, err error)
	SetReadOnly(context.Context, Device, bool) error
}

// A keeper tunes a device's queue and makes its read-only flag follow the disk, and tries until it has.
// Its jobs can wait for I/O, which can wait for the supervisor, so it has a goroutine of its own.
type keeper struct {
	agent blockAgent
	log   *zap.Logger
	wake  wake.Signal
	done  chan struct{}

	mu         sync.Mutex
	want       deviceState
	have       deviceState // As of the last round that succeeded.
	failures   int         // In a row.
	err        error
	event      string // A warning that stays until the first rescan after it was shown.
	eventShown bool

	// protected says that the flag is ours to clear, and not an administrator's. run owns it until done
	// is closed.
	protected bool
}

// A deviceState is what a device should be like, or is.
type deviceState struct {
	device       Device
	connects     int // How many devices this daemon has made for the disk.
	readOnly     bool
	optimalBytes int64
}

// freshTuning adds what an administrator may change later: read-ahead of two optimal transfers, as Linux gives a SCSI disk.
func (w deviceState) freshTuning() []Attribute {
	const defaultKiB, mostKiB = 128, 32 << 10
	readAhead := strconv.FormatInt(min(max(2*w.optimalBytes>>10, defaultKiB), mostKiB), 10)
	return append([]Attribute{{File: "queue/read_ahead_kb", Value: readAhead}}, tuning...)
}

func newKeeper(agent blockAgent, log *zap.Logger, want deviceState, protected bool) *keeper {
	return &keeper{agent: agent, log: log, wake: wake.New(), done: make(chan struct{}), want: want, protected: protected}
}

// change never waits for a job, so the loop may call it.
func (k *keeper) change(edit func(*deviceState)) {
	k.mu.Lock()
	defer k.mu.Unlock()
	edit(&k.want)
	k.wake.Raise()
}

func (k *keeper) run(ctx context.Context) {
	defer close(k.done)
	for {
		k.mu.Lock()
		want, have := k.want, k.have
		k.mu.Unlock()
		err := k.apply(ctx, want, have)
		if ctx.Err() != nil {
			return
		}
		var again <-chan time.Time
		if failures := k.record(want, err); failures > 0 {
			again = time.After(retry.After(failures))
		} else if want.readOnly {
			again = time.After(recheckEvery)
		}
		select {
		case <-k.wake:
		case <-again:
		case <-ctx.Done():
			return
		}
	}
}

func (k *keeper) apply(ctx context.Context, want, have deviceState) (err error) {
	if fresh := want.connects != have.connects; fresh {
		k.protected = want.readOnly
		err = k.prepare(ctx, want.device, Setup{Tuning: want.freshTuning(), Fresh: true, ReadOnly: want.readOnly})
	} else if want.device != have.device {
		err = k.prepare(ctx, want.device, Setup{Tuning: tuning})
	}
	flag, flagErr := want.device.ReadOnly()
	switch {
	case flagErr != nil:
		return flagErr
	case flag == want.readOnly:
		k.protected = k.protected && flag
	case want.readOnly || k.protected:
		k.protected = true
		if err := k.agent.SetReadOnly(ctx, want.device, want.readOnly); err != nil {
			return err
		}
		k.protected = want.readOnly
	}
	return err
}

func (k *keeper) prepare(ctx context.Context, d Device, s Setup) error {
	warning, err := k.agent.Prepare(ctx, d, s)
	if warning != "" {
		k.warn(zap.WarnLevel, warning)
	}
	return err
}

func (k *keeper) warn(level zapcore.Level, event string) {
	k.log.Log(level, event)
	k.mu.Lock()
	defer k.mu.Unlock()
	k.event, k.eventShown = event+" ('srpd rescan' clears this)", false
}

func (k *keeper) dropShownEvent() {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.eventShown {
		k.event = ""
	}
}

func (k *keeper) record(did deviceState, err error) (failures int) {
	if err != nil && k.failures == 0 {
		k.log.Warn("cannot set the device up; trying again", zap.Error(err))
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.err = err; err == nil {
		k.have, k.failures = did, 0
	} else {
		k.failures++
	}
	return k.failures
}

// settled reports whether the device is as wanted, and gives an error that a second try has not cured.
func (k *keeper) settled() (bool, error) {
	k.mu.Lock()
	want, have, failures, err := k.want, k.have, k.failures, k.err
	k.mu.Unlock()
	if failures > 1 {
		return false, err
	}
	if want != have || failures > 0 {
		return false, nil
	}
	if want.readOnly {
		return want.device.ReadOnly()
	}
	return true, nil
}

// Warning says what is wrong that may stay so.
func (k *keeper) Warning() string {
	k.mu.Lock()
	want, have, event, err := k.want, k.have, k.event, k.err
	k.eventShown = err == nil
	k.mu.Unlock()
	if err != nil {
		return "cannot set the device up: " + err.Error()
	}
	if event != "" || want != have || want.readOnly {
		return event
	}
	if flag, _ := want.device.ReadOnly(); flag {
		return "the LUN is writable, but the kernel's device is read-only; 'blockdev --setrw " + want.device.Path() + "' clears that"
	}
	return ""
}
