package discovery

// One goroutine, run, follows the local ports and keeps a portWatcher on each InfiniBand one.
// Another, announce, tells the daemon of changes.

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"srpd/internal/control"
	"srpd/internal/wake"
	"srpd/transport"
	"srpd/transport/ports"
)

const (
	// defaultInterval is the time between scans that nothing prompts.
	defaultInterval = time.Minute
	// pollInterval is how often sysfs is read for ports that come, go or change.
	pollInterval = time.Second
	// announceGap merges the changes of a large scan into few calls of Changed.
	announceGap = 50 * time.Millisecond
	// logBurst is how often one kind of message is logged in a minute.
	logBurst = 20
)

var errClosed = errors.New("discovery has stopped")

// Options configure a Watcher.
type Options struct {
	Sysfs    ports.Sysfs
	Interval time.Duration // Zero means defaultInterval.
	Log      *zap.Logger
	// Changed is called, from any goroutine, when the set of Found changes or a local port of any
	// kind comes, goes or changes state. It must not call Close.
	Changed func()
}

// A Watcher keeps a list of the targets that this host can reach. It is safe for concurrent use.
type Watcher struct {
	sysfs    ports.Sysfs
	log      *zap.Logger
	interval atomic.Int64
	ctx      context.Context
	stop     context.CancelFunc
	running  sync.WaitGroup
	changed  wake.Signal
	pollNow  wake.Signal

	pollMu sync.Mutex // Makes polls take turns.

	mu       sync.Mutex
	seen     []ports.Port
	watchers map[transport.PortName]*portWatcher
}

// sleep reports whether the whole time passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return true
	case <-ctx.Done():
		return false
	}
}

// Watch starts to follow every InfiniBand port, present or future.
func Watch(opts Options) *Watcher {
	w := &Watcher{
		sysfs: opts.Sysfs, changed: wake.New(), pollNow: wake.New(),
		watchers: map[transport.PortName]*portWatcher{},
		log: cmp.Or(opts.Log, zap.NewNop()).WithOptions(zap.WrapCore(func(core zapcore.Core) zapcore.Core {
			return zapcore.NewSamplerWithOptions(core, time.Minute, logBurst, 0)
		})),
	}
	w.ctx, w.stop = context.WithCancel(context.Background())
	w.SetInterval(opts.Interval)
	w.seen = w.sysfs.List() // The ports that are here at the start are no change.
	w.poll()
	w.running.Go(w.run)
	if opts.Changed != nil {
		w.running.Go(func() { w.announce(opts.Changed) })
	}
	return w
}

func (w *Watcher) run() {
	ticker := time.NewTicker(pollInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
		case <-w.pollNow:
		case <-w.ctx.Done():
			return
		}
		w.poll()
	}
}

func (w *Watcher) announce(changed func()) {
	for {
		select {
		case <-w.changed:
			changed()
			sleep(w.ctx, announceGap)
		case <-w.ctx.Done():
			return
		}
	}
}

// poll brings the port watchers into line with sysfs.
func (w *Watcher) poll() {
	w.pollMu.Lock()
	defer w.pollMu.Unlock()
	if w.ctx.Err() != nil {
		return
	}
	now, err := w.sysfs.Scan()
	if err != nil && len(w.portWatchers()) > 0 {
		return // A port that cannot be read has not gone.
	}
	if !slices.Equal(now, w.LocalPorts()) {
		defer w.changed.Raise()
	}

	w.mu.Lock()
	defer w.mu.Unlock()
	w.seen = now
	for name, pw := range w.watchers {
		if !slices.ContainsFunc(now, func(p ports.Port) bool { return p.Port == name && p.InfiniBand }) {
			pw.log.Info("InfiniBand port has gone")
			pw.stop()
			delete(w.watchers, name)
		}
	}
	for _, p := range now {
		if pw := w.watchers[p.Port]; pw != nil {
			pw.update(p)
		} else if p.InfiniBand {
			pw = newPortWatcher(w, p)
			w.watchers[p.Port] = pw
			w.running.Go(pw.run)
		}
	}
}

func (w *Watcher) portWatchers() []*portWatcher {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.SortedFunc(maps.Values(w.watchers), func(a, b *portWatcher) int {
		return cmp.Or(cmp.Compare(a.name.Device, b.name.Device), cmp.Compare(a.name.Number, b.name.Number))
	})
}

// LocalPorts lists the ports of every kind, as the latest poll saw them. It never waits for an adapter.
func (w *Watcher) LocalPorts() []ports.Port {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.seen
}

// Found lists every way to every target, by local port and then by LID.
func (w *Watcher) Found() []Found {
	var all []Found
	for _, pw := range w.portWatchers() {
		all = append(all, pw.table.found()...)
	}
	return all
}

// Ports says how each InfiniBand port fares. It is never nil.
func (w *Watcher) Ports() []control.DiscoveryPort {
	all := []control.DiscoveryPort{}
	for _, pw := range w.portWatchers() {
		all = append(all, pw.status())
	}
	return all
}

// Rescan returns when a fresh scan of every port is done. A port that cannot be scanned is no
// error here: Ports gives the cause.
func (w *Watcher) Rescan(ctx context.Context) error {
	w.poll()
	var scans []<-chan struct{}
	for _, pw := range w.portWatchers() {
		scans = append(scans, pw.rescan())
	}
	for _, done := range scans {
		select {
		case <-done:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	if w.ctx.Err() != nil {
		return errClosed
	}
	return nil
}

// SetInterval changes the time between scans, counted from the last one. Zero means
// defaultInterval.
func (w *Watcher) SetInterval(d time.Duration) {
	if d <= 0 {
		d = defaultInterval
	}
	w.interval.Store(int64(d))
	for _, pw := range w.portWatchers() {
		pw.wake.Raise()
	}
}

// Close stops everything. Changed is not called after it returns.
func (w *Watcher) Close() {
	w.pollMu.Lock() // No poll may start a port watcher behind the Wait.
	w.stop()
	w.pollMu.Unlock()
	w.running.Wait()
}
