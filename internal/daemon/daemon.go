// Package daemon wires the engine, the exports, discovery and the state together, behind
// control.Service. None of it runs on the I/O loop.
//
// The model (model.go) says what the daemon has been asked to hold. An edit (edit.go) alters it and
// commands the engine to match; a view (view.go, status.go) reads it beside a snapshot of the engine.
// Each operation is a type in a file of its own: login, removal, reload, restore and reconciler.
package daemon

import (
	"context"
	"errors"
	"sync"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/discovery"
	"srpd/internal/engine"
	"srpd/internal/export/nbddev"
	"srpd/internal/export/socket"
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
	// lockTimeout covers a killed daemon whose files are still being closed.
	lockTimeout = time.Second
	// blockSysfs shows this kernel's devices, even where Options.Sysfs stands in for the RDMA ports.
	blockSysfs = "/sys"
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

// parts is what every operation works with. Its fields are final once Start has returned.
type parts struct {
	opts       Options
	log        *zap.Logger
	gate       *gate
	model      *model
	engine     *engine.Engine
	store      *state.Dir
	drivers    drivers
	watcher    *discovery.Watcher
	reconciler *reconciler
}

// A Daemon implements control.Service.
type Daemon struct {
	*parts
	stored  state.State // From Open until Start.
	workers sync.WaitGroup
}

// Open reads the config and locks and reads the state, but touches no device or target.
func Open(opts Options) (*Daemon, error) {
	cfg, err := opts.LoadConfig()
	if err != nil {
		return nil, err
	}
	settings, err := exportSettings(cfg)
	if err != nil {
		return nil, err
	}
	d := &Daemon{parts: &parts{opts: opts, log: opts.Log, gate: newGate()}}
	d.reconciler = newReconciler(d.parts)
	d.drivers = drivers{
		config.ExportDevice: &nbddev.Driver{Sysfs: blockSysfs, Log: d.log},
		config.ExportSocket: socket.Driver{Dir: opts.SocketDir, Log: d.log},
	}
	if d.store, err = openStore(opts.StateDir); err != nil {
		return nil, err
	}
	if d.stored, err = d.store.Load(); err == nil {
		d.engine, err = startEngine(opts, cfg, d.reconciler.poke)
	}
	if err != nil {
		return nil, errors.Join(err, d.store.Close())
	}
	d.model = newModel(d.engine, cfg, settings)
	return d, nil
}

func openStore(dir string) (*state.Dir, error) {
	for began := time.Now(); ; time.Sleep(lockTimeout / 20) {
		if store, err := state.Open(dir); !errors.Is(err, state.ErrLocked) || time.Since(began) > lockTimeout {
			return store, err
		}
	}
}

func startEngine(opts Options, cfg *config.Config, changed func()) (*engine.Engine, error) {
	newDialer := opts.NewDialer
	if newDialer == nil {
		newDialer = func(loop *reactor.Loop) transport.Dialer { return verbs.NewDialer(loop, opts.Sysfs) }
	}
	return engine.Start(engine.Options{
		Log: opts.Log, NewDialer: newDialer, PoolBytes: cfg.BufferBytes, Changed: changed,
		Shared: func(t initiator.Target, local transport.Endpoint) bool {
			_, held := discovery.KernelHolds(opts.Sysfs, t, local)
			return held
		},
	})
}

// MetricsListen is the address that the config gives. Ask before Start.
func (d *Daemon) MetricsListen() string { return d.model.config.MetricsListen }

// Start takes over the devices of the last daemon, and begins to log in. It waits for no target.
func (d *Daemon) Start() error {
	d.gate.Lock()
	defer d.gate.Unlock()
	cfg := d.model.config
	setLogLevel(d.opts.LogLevel, cfg)
	for _, note := range cfg.Notes {
		d.log.Warn(text.Clean(note))
	}
	r := &restore{parts: d.parts, stored: d.stored}
	d.stored = state.State{}
	if err := r.run(); err != nil {
		return err
	}
	d.watcher = discovery.Watch(discovery.Options{
		Sysfs: d.opts.Sysfs, Interval: cfg.Discovery.Interval, Log: d.log, Changed: d.reconciler.poke,
	})
	d.reconciler.poke()
	d.workers.Go(d.reconciler.run)
	return nil
}

// Ping returns when the event loop has made a turn.
func (d *Daemon) Ping() { d.engine.Ping() }

// Stop answers the requests in hand and flushes. Kernel devices stay, and wait for the next daemon.
func (d *Daemon) Stop() {
	d.gate.shut()
	d.workers.Wait()
	d.gate.Lock()
	defer d.gate.Unlock()

	var all sync.WaitGroup
	for id, dev := range d.model.devices {
		all.Go(func() { d.quiesce(id, dev) })
	}
	if d.watcher != nil {
		all.Go(d.watcher.Close)
	}
	all.Wait()

	d.engine.Close(func(unflushed map[initiator.DiskID]initiator.Leftovers) {
		if err := d.store.SaveUnflushed(unflushed); err != nil {
			d.log.Error("acknowledged writes are lost if the target has lost its cache", zap.Error(err))
		} else if len(unflushed) > 0 {
			d.log.Warn("stopping during an outage; unflushed writes are saved for the next daemon", zap.Int("disks", len(unflushed)))
		}
	})
	_ = d.store.Close()
}

func (d *Daemon) quiesce(id initiator.DiskID, dev device) {
	ctx, cancel := context.WithTimeout(context.Background(), stopTimeout)
	defer cancel()
	st := d.engine.DiskStatus(id)
	if st.State != initiator.DiskServing {
		cancel() // Waiting would only lengthen the pause.
	}
	if dev.export != nil {
		dev.export.Drain(ctx)
	}
	if st.State == initiator.DiskServing && !st.ReadOnly {
		ctx, cancel := context.WithTimeout(context.Background(), stopTimeout)
		defer cancel()
		if err := d.engine.Flush(ctx, id, engine.TellWriterToo); err != nil {
			d.log.Warn("cannot flush", zap.String("disk", string(id)), zap.Error(err))
		}
	}
}

func setLogLevel(level zap.AtomicLevel, cfg *config.Config) {
	if parsed, err := zapcore.ParseLevel(cfg.LogLevel); err == nil {
		level.SetLevel(parsed)
	}
}
