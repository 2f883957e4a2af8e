// Package daemon wires the engine, the exports, discovery and the state together, behind
// control.Service. None of it runs on the I/O loop.
//
// The model (model.go) says what the daemon has been asked to hold. An edit (edit.go) alters it and
// commands the engine to match; a view (view.go, status.go) reads it beside a snapshot of the engine.
// Each operation is a type in a file of its own: login, removal, reload, restore, shutdown and
// reconciler. The ledger keeps the state folder's record of lost writes.
package daemon

import (
	"errors"
	"sync"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/discovery"
	"srpd/internal/engine"
	"srpd/internal/export/blockdev"
	"srpd/internal/export/nbddev"
	"srpd/internal/export/nbddev/resize"
	"srpd/internal/export/socket"
	"srpd/internal/export/ublkdev"
	"srpd/internal/state"
	"srpd/internal/text"
	"srpd/reactor"
	"srpd/transport"
	"srpd/transport/ports"
	"srpd/transport/verbs"
)

const (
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
	RecordDir  string // For what a kill leaves of each disk. It is used only if it is on a tmpfs.
	NamesDir   string // For udev.
	ResizeDir  string // For the helpers that resize devices.
	Sysfs      ports.Sysfs
	LoadConfig func() (*config.Config, error)
	// ConfigCopy is the file for the last good config. It belongs under /run, so that a boot forgets it.
	ConfigCopy string
	// MetricsErr says why the metrics are not served. It may be nil.
	MetricsErr func() error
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
	ledger     *ledger
	configs    *configKeeper
	aliases    *logAliases
	records    state.Records // Empty if there is nowhere to keep them.
}

// A Daemon implements control.Service.
type Daemon struct {
	*parts
	stored  state.State // From Open until Start.
	workers sync.WaitGroup
}

// Open reads the config and locks and reads the state, but touches no device or target.
func Open(opts Options) (*Daemon, error) {
	d := &Daemon{parts: &parts{opts: opts, gate: newGate(), aliases: &logAliases{}}}
	d.log = d.aliases.annotate(opts.Log)
	d.configs = &configKeeper{read: opts.LoadConfig, copyPath: opts.ConfigCopy, log: d.log}
	d.reconciler, d.ledger = newReconciler(d.parts), newLedger(d.parts)
	host := &blockdev.Host{Sysfs: blockSysfs, Log: d.log, Names: blockdev.NamesDir(opts.NamesDir)}
	d.drivers = drivers{
		config.ExportDevice: &nbddev.Driver{Host: host, Resizes: resize.Dir(opts.ResizeDir)},
		config.ExportUblk:   ublkdev.NewDriver(host),
		config.ExportSocket: socket.Driver{Dir: opts.SocketDir, Log: d.log},
	}
	var err error
	if d.store, err = openStore(opts.StateDir); err != nil {
		return nil, err
	}
	var cfg loadedConfig
	if d.stored, err = d.store.Load(); err == nil {
		cfg, err = d.configs.loadAtStart(func() bool { return len(d.stored.Disks) > 0 })
	}
	if err == nil {
		d.engine, err = d.startEngine(cfg.Config)
	}
	if err != nil {
		return nil, errors.Join(err, d.store.Close())
	}
	d.model = newModel(d.engine, cfg.Config, cfg.exports)
	return d, nil
}

func openStore(dir string) (*state.Dir, error) {
	for began := time.Now(); ; time.Sleep(lockTimeout / 20) {
		if store, err := state.Open(dir); !errors.Is(err, state.ErrLocked) || time.Since(began) > lockTimeout {
			return store, err
		}
	}
}

func (d *Daemon) startEngine(cfg *config.Config) (*engine.Engine, error) {
	opts, newDialer := d.opts, d.opts.NewDialer
	if newDialer == nil {
		newDialer = func(loop *reactor.Loop) transport.Dialer { return verbs.NewDialer(loop, opts.Sysfs) }
	}
	var twins []initiator.Twin
	for _, t := range d.stored.Twins {
		twins = append(twins, initiator.Twin(t))
	}
	return engine.Start(engine.Options{
		Log: opts.Log, NewDialer: newDialer, PoolBytes: cfg.BufferBytes, Threads: cfg.IOThreads, Twins: twins, InUse: d.inUse,
		Record: d.openRecord, Uptime: state.Uptime,
		Registrations: d.stored.Keys(),
		Alias:         d.aliases.ofDisk,
		Changed:       func() { d.reconciler.poke(); d.ledger.poke() },
		Shared: func(t initiator.Target, local transport.Endpoint) bool {
			_, held := discovery.KernelHolds(opts.Sysfs, t, local)
			return held
		},
	})
}

func (p *parts) openRecord(id initiator.DiskID) initiator.RecordFile {
	if p.records == "" {
		return nil
	}
	return p.records.Open(id)
}

// MetricsListen is the address that the config gives. Ask before Start.
func (d *Daemon) MetricsListen() string { return d.model.config.MetricsListen }

// Start takes over the devices of the last daemon, and begins to log in. It waits for no target.
func (d *Daemon) Start() error {
	d.gate.Lock()
	defer d.gate.Unlock()
	cfg := d.model.config
	d.forgetLeftSockets()
	d.configs.keepCopy(loadedConfig{cfg, d.model.exportSettings})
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
	d.workers.Go(d.ledger.run)
	return nil
}

// Ping returns when the event loop has made a turn.
func (d *Daemon) Ping() { d.engine.Ping() }

func setLogLevel(level zap.AtomicLevel, cfg *config.Config) {
	if parsed, err := zapcore.ParseLevel(cfg.LogLevel); err == nil {
		level.SetLevel(parsed)
	}
}
