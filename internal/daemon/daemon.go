// Package daemon wires the initiator, the exports, discovery and the state together, behind
// control.Service.
package daemon

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/discovery"
	"srpd/internal/export"
	"srpd/internal/state"
	"srpd/internal/text"
	"srpd/reactor"
	"srpd/transport"
	"srpd/transport/ports"
	"srpd/transport/verbs"
)

const (
	// A stop waits this long for requests in hand, and as long again for the flush.
	stopTimeout = 5 * time.Second
	// lockPatience covers a killed daemon whose files are still being closed.
	lockPatience = time.Second
)

// Options say where a daemon keeps things.
type Options struct {
	Version    string
	StateDir   string
	SocketDir  string // For socket exports.
	Sysfs      ports.Sysfs
	LoadConfig func() (*config.Config, error)
	Log        *zap.Logger
	LogLevel   zap.AtomicLevel
	// NewDialer replaces the real adapters, if it is not nil.
	NewDialer func(*reactor.Loop) transport.Dialer
}

// A Daemon implements control.Service.
type Daemon struct {
	opts    Options
	log     *zap.Logger
	store   *state.Dir
	stored  state.State // As found at the start.
	loop    *reactor.Loop
	engine  *initiator.Initiator
	host    *export.Host
	watcher *discovery.Watcher

	// life ends when the daemon begins to stop.
	life    context.Context
	end     context.CancelFunc
	wake    chan struct{}
	workers sync.WaitGroup

	// change is held by whoever alters the model, and the alteration itself is made on the loop.
	// So either holding change or being on the loop is enough to read it.
	change sync.Mutex
	model
}

// Open reads the config and locks and reads the state, but touches no device or target.
func Open(opts Options) (*Daemon, error) {
	cfg, err := opts.LoadConfig()
	if err != nil {
		return nil, err
	}
	d := &Daemon{opts: opts, log: opts.Log, wake: make(chan struct{}, 1), model: newModel(cfg)}
	if d.socketGroup, err = lookUpGroup(cfg.SocketGroup); err != nil {
		return nil, err
	}
	for began := time.Now(); ; time.Sleep(lockPatience / 20) {
		if d.store, err = state.Open(opts.StateDir); !errors.Is(err, state.ErrLocked) || time.Since(began) > lockPatience {
			break
		}
	}
	if err != nil {
		return nil, err
	}
	if d.stored, err = d.store.Load(); err == nil {
		d.loop, err = reactor.Start()
	}
	if err != nil {
		return nil, errors.Join(err, d.store.Close())
	}
	var dialer transport.Dialer = verbs.NewDialer(d.loop, opts.Sysfs)
	if opts.NewDialer != nil {
		dialer = opts.NewDialer(d.loop)
	}
	d.engine = initiator.New(d.loop, dialer, initiator.Options{
		PoolBytes: cfg.BufferBytes, Seed: rand.Uint64(), Log: d.logEvent, Changed: d.engineChanged,
		Shared: func(t initiator.Target, local transport.Endpoint) bool {
			_, held := discovery.KernelHolds(opts.Sysfs, t, local)
			return held
		},
	})
	// opts.Sysfs may stand in for the RDMA ports, but NBD devices are always this kernel's.
	d.host = &export.Host{Loop: d.loop, Log: d.log, Sysfs: "/sys", SocketDir: opts.SocketDir}
	d.life, d.end = context.WithCancel(context.Background())
	return d, nil
}

// MetricsListen is the address that the config gave at the start.
func (d *Daemon) MetricsListen() string { return d.config.MetricsListen }

// Start takes over the devices of the last daemon, and begins to log in. It waits for no target.
func (d *Daemon) Start() error {
	d.change.Lock()
	defer d.change.Unlock()
	d.setLogLevel()
	for _, note := range d.config.Notes {
		d.log.Warn(text.Clean(note))
	}
	if err := d.restore(); err != nil {
		return err
	}
	d.watcher = discovery.Watch(discovery.Options{
		Sysfs: d.opts.Sysfs, Interval: d.config.Discovery.Interval, Log: d.log, Changed: d.poke,
	})
	d.poke()
	d.workers.Go(d.reconcileAlways)
	return nil
}

// Ping returns when the event loop has made a turn.
func (d *Daemon) Ping() { d.loop.Call(func() {}) }

// Stop answers the requests in hand and flushes. Kernel devices stay, and wait for the next daemon.
func (d *Daemon) Stop() {
	d.end()
	d.workers.Wait()
	d.change.Lock()
	defer d.change.Unlock()

	var all sync.WaitGroup
	for disk, dev := range d.devices {
		all.Go(func() { d.quiesce(disk, dev) })
	}
	if d.watcher != nil {
		all.Go(d.watcher.Close)
	}
	all.Wait()

	left := map[initiator.DiskID]initiator.Leftovers{}
	closed := make(chan struct{})
	d.loop.Call(func() {
		// The sockets go first, or the kernel would hear of the requests that are about to fail.
		for _, dev := range d.devices {
			if dev.export != nil {
				dev.export.Abort()
			}
		}
		for _, disk := range d.engine.Disks() {
			if l := disk.Leftovers(); l.Lost || len(l.Writes) > 0 {
				left[disk.Info().ID] = l
			}
		}
		d.engine.Close(func() { close(closed) })
	})
	if err := d.store.SaveUnflushed(left); err != nil {
		d.log.Error("acknowledged writes are lost if the target has lost its cache", zap.Error(err))
	} else if len(left) > 0 {
		d.log.Warn("stopping during an outage; unflushed writes are saved for the next daemon", zap.Int("disks", len(left)))
	}
	<-closed
	d.loop.Close()
	_ = d.store.Close()
}

func (d *Daemon) quiesce(disk *initiator.Disk, dev *device) {
	ctx, cancel := context.WithTimeout(context.Background(), stopTimeout)
	defer cancel()
	var st initiator.DiskStatus
	d.loop.Call(func() { st = disk.Status() })
	if st.State != initiator.DiskServing {
		cancel() // Waiting would only lengthen the pause.
	}
	if dev.export != nil {
		dev.export.Drain(ctx)
	}
	if st.State == initiator.DiskServing && !st.ReadOnly {
		ctx, cancel := context.WithTimeout(context.Background(), stopTimeout)
		defer cancel()
		if err := d.flush(ctx, disk, true); err != nil {
			d.log.Warn("cannot flush", zap.String("disk", string(st.ID)), zap.Error(err))
		}
	}
}

// flush flushes a disk for the daemon's own sake. With passOn, a failure is also left for the next
// flush of whoever wrote the data.
func (d *Daemon) flush(ctx context.Context, disk *initiator.Disk, passOn bool) error {
	f := &flush{disk: disk, passOn: passOn, outcome: make(chan error, 1)}
	d.loop.Post(func() {
		f.request = disk.NewRequest(f)
		if _, err := f.request.Begin(initiator.OpFlush, 0, 0, false); err != nil {
			f.outcome <- err
		} else {
			f.request.Start()
		}
	})
	select {
	case err := <-f.outcome:
		return err
	case <-ctx.Done():
		d.loop.Call(func() { f.passOn = true })
		return errors.New("the target did not finish the flush in time")
	}
}

type flush struct {
	disk    *initiator.Disk
	request *initiator.Request
	passOn  bool
	outcome chan error
}

func (f *flush) Ready() {}

func (f *flush) Done(err error) {
	if err != nil && f.passOn {
		f.disk.FailNextFlush()
	}
	f.request.Release()
	f.outcome <- err
}

// lock takes the right to change the model, unless the daemon is stopping. The context ends when it does.
func (d *Daemon) lock(ctx context.Context) (_ context.Context, unlock func(), err error) {
	d.change.Lock()
	if d.life.Err() != nil {
		d.change.Unlock()
		return nil, nil, errStopping
	}
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(d.life, cancel)
	return ctx, func() { stop(); cancel(); d.change.Unlock() }, nil
}

var errStopping = &control.Error{Code: control.CodeFailed, Message: "the daemon is stopping"}

func (d *Daemon) setLogLevel() {
	if level, err := zapcore.ParseLevel(d.config.LogLevel); err == nil {
		d.opts.LogLevel.SetLevel(level)
	}
}

// logEvent runs on the loop.
func (d *Daemon) logEvent(e initiator.Event) {
	level := zap.InfoLevel
	if e.Level == initiator.LevelWarn {
		level = zap.WarnLevel
	}
	subject := ""
	if p := d.bySession[e.Session]; p != nil {
		subject = p.name + ": "
	}
	if dev := d.devices[e.Disk]; dev != nil && dev.export != nil {
		subject += dev.export.Path() + ": "
	} else if e.Disk != nil && e.Session == nil {
		subject += string(e.Disk.Info().ID) + ": "
	}
	d.log.Log(level, text.Clean(subject+e.Message))
}
