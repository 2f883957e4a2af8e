// Package daemon wires the engine, the exports, discovery and the state together, behind
// control.Service. None of it runs on the I/O loop.
//
// The model (model.go) says what the daemon has been asked to hold. An edit (edit.go) alters it and
// commands the engine to match; a view (view.go, status.go) reads it beside a snapshot of the engine.
// Each operation is a type in a file of its own, and is given only the parts that it uses: login, remover,
// reload, restore and reservations. Four workers (worker.go) do what is slow and has no one caller: the
// reconciler makes exports, the mover drops old paths, the saver writes the state, and the markWriter the losses.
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
	"srpd/internal/control"
	"srpd/internal/discovery"
	"srpd/internal/engine"
	"srpd/internal/export"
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
	// Root says that this is the daemon of a root filesystem.
	Root bool
	// Withhold says why a disk must get no device, or gives "". It may be nil.
	Withhold func(initiator.Identity) string
	// NewDialer replaces the real adapters, if it is not nil.
	NewDialer func(*reactor.Loop) transport.Dialer
	// Simulation is nil on a real host.
	Simulation *Simulation
}

// A Simulation stands in for all of the host but its files, so that a daemon can run on a fake clock.
type Simulation struct {
	engine.Simulation
	Drivers map[config.Export]export.Driver
	Subnet  Subnet
}

// A Subnet is a discovery.Watcher.
type Subnet interface {
	LocalPorts() []ports.Port
	Found() []discovery.Found
	Ports() []control.DiscoveryPort
	Rescan(context.Context) error
	SetInterval(time.Duration)
	Close()
}

// A Daemon implements control.Service. Its fields are final once Start has returned.
type Daemon struct {
	opts    Options
	log     *zap.Logger
	gate    *gate
	engine  *engine.Engine
	model   *model
	subnet  Subnet
	store   *state.Dir
	records state.Records // Empty if there is nowhere to keep them.

	configs      *configKeeper
	saver        *saver
	markWriter   *markWriter
	remover      *remover
	mover        *mover
	reconciler   *reconciler
	reservations *reservations

	stored    state.State // From Open until Start.
	reloading cancelableLock
	disabling cancelableLock
	workers   sync.WaitGroup
}

// Open reads the config and locks and reads the state, but touches no device or target.
func Open(opts Options) (_ *Daemon, err error) {
	aliases := &logAliases{}
	d := &Daemon{opts: opts, log: aliases.annotate(opts.Log), gate: newGate(), reloading: newCancelableLock(), disabling: newCancelableLock()}
	d.configs = &configKeeper{read: opts.LoadConfig, copyPath: opts.ConfigCopy, log: d.log}
	if d.store, err = openStore(opts.StateDir); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, d.store.Close())
		}
	}()
	if d.stored, err = d.store.Load(); err != nil {
		return nil, err
	}
	cfg, err := d.configs.loadAtStart(func() bool { return len(d.stored.Disks) > 0 })
	if err != nil {
		return nil, err
	}
	d.wire(cfg, aliases)
	if d.engine, err = d.startEngine(cfg.Config, aliases); err != nil {
		return nil, err
	}
	d.model.engine = d.engine
	return d, nil
}

// wire gives each part the others that it uses.
func (d *Daemon) wire(cfg loadedConfig, aliases *logAliases) {
	d.model = newModel(d.gate, d.newDrivers(), cfg)
	d.model.withhold = d.opts.Withhold
	d.saver = &saver{worker: newWorker(d.gate), model: d.model, store: d.store, claiming: newCancelableLock()}
	d.markWriter = &markWriter{worker: newWorker(d.gate), model: d.model, store: d.store}
	d.model.edited = d.pokeWriters
	d.remover = &remover{model: d.model, saver: d.saver, markWriter: d.markWriter, log: d.log}
	d.mover = &mover{worker: newWorker(d.gate), remover: d.remover}
	d.reservations = &reservations{model: d.model, saver: d.saver, log: d.log}
	d.reconciler = &reconciler{
		worker: newWorker(d.gate), model: d.model, saver: d.saver, markWriter: d.markWriter, mover: d.mover,
		reservations: d.reservations, configs: d.configs, aliases: aliases, sysfs: d.opts.Sysfs, log: d.log,
	}
}

func (d *Daemon) newDrivers() drivers {
	if sim := d.opts.Simulation; sim != nil {
		return sim.Drivers
	}
	opts := d.opts
	host := &blockdev.Host{Sysfs: blockSysfs, Log: d.log, Names: blockdev.NamesDir(opts.NamesDir)}
	return drivers{
		config.ExportDevice: &nbddev.Driver{Host: host, Resizes: resize.Dir(opts.ResizeDir), Root: opts.Root},
		config.ExportUblk:   ublkdev.NewDriver(host),
		config.ExportSocket: socket.Driver{Dir: opts.SocketDir, Log: d.log},
	}
}

func openStore(dir string) (*state.Dir, error) {
	for began := time.Now(); ; time.Sleep(lockTimeout / 20) {
		if store, err := state.Open(dir); !errors.Is(err, state.ErrLocked) || time.Since(began) > lockTimeout {
			return store, err
		}
	}
}

func (d *Daemon) startEngine(cfg *config.Config, aliases *logAliases) (*engine.Engine, error) {
	opts, newDialer := d.opts, d.opts.NewDialer
	if newDialer == nil {
		newDialer = func(loop *reactor.Loop) transport.Dialer { return verbs.NewDialer(loop, opts.Sysfs) }
	}
	var twins []initiator.Twin
	for _, t := range d.stored.Twins {
		twins = append(twins, initiator.Twin(t))
	}
	var simulation *engine.Simulation
	if opts.Simulation != nil {
		simulation = &opts.Simulation.Simulation
	}
	return engine.Start(engine.Options{
		Log: opts.Log, NewDialer: newDialer, PoolBytes: cfg.BufferBytes, Threads: cfg.IOThreads, Twins: twins, InUse: d.model.inUse,
		Record: d.openRecord, Uptime: state.Uptime, Simulation: simulation,
		Registrations: d.stored.Keys(),
		Alias:         aliases.ofDisk,
		Changed:       d.changed,
		Shared: func(t initiator.Target, local transport.Endpoint) bool {
			_, held := discovery.KernelHolds(opts.Sysfs, t, local)
			return held
		},
	})
}

// changed runs on the loop.
func (d *Daemon) changed(s engine.Subject) {
	d.model.changed.Raise(s)
	d.reconciler.poke()
	d.saver.poke()
	if s.Disk != "" {
		d.markWriter.poke()
	}
}

func (d *Daemon) pokeWriters() {
	d.saver.poke()
	d.markWriter.poke()
}

func (d *Daemon) openRecord(id initiator.DiskID) initiator.RecordFile {
	if d.records == "" {
		return nil
	}
	return d.records.Open(id)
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
	r := &restore{model: d.model, store: d.store, log: d.log, stored: d.stored}
	d.stored = state.State{}
	if err := r.load(); err != nil {
		return err
	}
	d.records = r.prepareRecords(state.Records(d.opts.RecordDir))
	if err := r.run(); err != nil {
		return err
	}
	_ = d.markWriter.round() // Its worker sees to a failure.
	d.subnet = d.watchSubnet(cfg)
	d.reconciler.subnet = d.subnet
	d.reconciler.poke()
	d.workers.Go(func() { d.reconciler.run(d.log, d.reconciler.round) })
	d.workers.Go(func() { d.mover.run(d.log, d.mover.round) })
	d.workers.Go(func() { d.saver.run(d.log, d.saver.round) })
	d.workers.Go(func() { d.markWriter.run(d.log, d.markWriter.round) })
	d.workers.Go(func() { watchFolder(d.gate.life, d.store, d.pokeWriters) })
	return nil
}

func (d *Daemon) watchSubnet(cfg *config.Config) Subnet {
	if sim := d.opts.Simulation; sim != nil {
		return sim.Subnet
	}
	return discovery.Watch(discovery.Options{Sysfs: d.opts.Sysfs, Interval: cfg.Discovery.Interval, Log: d.log, Changed: d.reconciler.poke})
}

// Ping returns when the event loop has made a turn.
func (d *Daemon) Ping() { d.engine.Ping() }

func setLogLevel(level zap.AtomicLevel, cfg *config.Config) {
	if parsed, err := zapcore.ParseLevel(cfg.LogLevel); err == nil {
		level.SetLevel(parsed)
	}
}
