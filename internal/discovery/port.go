package discovery

// A portWatcher follows one local port. Its run goroutine serves one monitor after another: a monitor
// lasts while the port's state, LID, partitions and subnet manager stay the same.

import (
	"context"
	"errors"
	"sync"
	"time"

	"go.uber.org/zap"

	"srpd/internal/backoff"
	"srpd/internal/control"
	"srpd/internal/wake"
	"srpd/transport"
	"srpd/transport/ports"
	"srpd/transport/subnet"
)

var retry = backoff.Schedule{First: time.Second, Limit: 30 * time.Second}

const (
	// eventGap merges the burst of events with which a subnet manager sets up a port.
	eventGap = 200 * time.Millisecond
)

type portWatcher struct {
	parent  *Watcher
	name    transport.PortName
	log     *zap.Logger
	ctx     context.Context
	stop    context.CancelFunc
	table   table
	restart wake.Signal // The port is no longer as the monitor knows it.
	wake    wake.Signal // A rescan is wanted, or the interval is new.

	mu      sync.Mutex
	local   ports.Port
	waiters []chan struct{} // Rescans that no scan has begun to serve.
	ended   bool
	stats   control.DiscoveryPort
}

func newPortWatcher(parent *Watcher, local ports.Port) *portWatcher {
	pw := &portWatcher{
		parent: parent, name: local.Port, local: local, restart: wake.New(), wake: wake.New(),
		log:   parent.log.With(zap.Stringer("port", local.Port)),
		stats: control.DiscoveryPort{Port: local.Port.String()},
	}
	pw.ctx, pw.stop = context.WithCancel(parent.ctx)
	return pw
}

func (pw *portWatcher) run() {
	var events sync.WaitGroup
	events.Go(pw.watchEvents)
	for failures := 0; pw.ctx.Err() == nil; {
		waiters := pw.takeWaiters()
		err := pw.serve(waiters)
		if err == nil {
			failures = 0
			sleep(pw.ctx, eventGap)
			continue
		}
		failures++
		select {
		case <-time.After(retry.After(failures)):
		case <-pw.restart:
			sleep(pw.ctx, eventGap)
		case <-pw.wake:
		case <-pw.ctx.Done():
		}
	}
	events.Wait()
	pw.mu.Lock()
	pw.ended = true
	pw.mu.Unlock()
	release(pw.takeWaiters())
}

// serve runs one monitor. It returns nil if the port has changed.
func (pw *portWatcher) serve(waiters []chan struct{}) error {
	select {
	case <-pw.restart: // About to be read afresh.
	default:
	}
	local, _ := pw.parent.sysfs.Find(pw.name)
	pw.mu.Lock()
	pw.local = local
	pw.mu.Unlock()
	if !local.Active() {
		pw.announce(pw.table.forget(time.Now(), func(subnet.LID, *entry) bool { return true }))
	}
	client, err := subnet.Open(pw.parent.sysfs, local, DefaultTimeout)
	if err != nil {
		if local.InfiniBand { // Otherwise it has just gone, and the next poll says so.
			pw.setError(err)
		}
		release(waiters)
		return err
	}
	defer client.Close()
	pw.putBack(waiters)
	if err = newMonitor(pw, client).run(); err != nil {
		pw.setError(err)
	}
	return err
}

// watchEvents hears of changes sooner than the poll of sysfs, and of a restarted subnet manager.
func (pw *portWatcher) watchEvents() {
	for {
		err := subnet.WatchPort(pw.ctx, pw.name, func() {
			pw.restart.Raise()
			pw.parent.pollNow.Raise()
		})
		if pw.ctx.Err() == nil {
			pw.log.Debug("no port events; relying on sysfs", zap.Error(err))
		}
		if !sleep(pw.ctx, retry.Limit) {
			return
		}
	}
}

// update takes the port as the latest poll saw it.
func (pw *portWatcher) update(local ports.Port) {
	pw.mu.Lock()
	defer pw.mu.Unlock()
	if local != pw.local {
		pw.local = local
		pw.restart.Raise()
	}
}

// rescan returns a channel that is closed when a scan begun after the call has ended.
func (pw *portWatcher) rescan() <-chan struct{} {
	done := make(chan struct{})
	pw.putBack([]chan struct{}{done})
	pw.wake.Raise()
	return done
}

func (pw *portWatcher) takeWaiters() []chan struct{} {
	pw.mu.Lock()
	defer pw.mu.Unlock()
	waiters := pw.waiters
	pw.waiters = nil
	return waiters
}

func (pw *portWatcher) putBack(waiters []chan struct{}) {
	pw.mu.Lock()
	defer pw.mu.Unlock()
	if pw.ended {
		release(waiters)
	} else {
		pw.waiters = append(pw.waiters, waiters...)
	}
}

func release(waiters []chan struct{}) {
	for _, done := range waiters {
		close(done)
	}
}

func (pw *portWatcher) announce(changed bool) {
	if changed {
		pw.parent.changed.Raise()
	}
}

// record takes the result of a probe that began at asked.
func (pw *portWatcher) record(r *Remote, asked time.Time) (changed bool) {
	u := pw.table.record(r, asked)
	if u.newProblems != "" {
		pw.log.Warn("a port on the subnet answers badly", zap.Stringer("remote", r), zap.String("problems", u.newProblems))
	}
	pw.announce(u.changed)
	return u.changed
}

// setError logs a failure only when it differs from the last.
func (pw *portWatcher) setError(err error) {
	message := ""
	if err != nil {
		message = err.Error()
	}
	pw.mu.Lock()
	before := pw.stats.LastError
	pw.stats.LastError = message
	pw.mu.Unlock()
	switch {
	case message == before:
	case err == nil:
		pw.log.Info("discovery works again")
	case errors.Is(err, subnet.ErrLinkDown): // Usual for a port with no cable.
		pw.log.Info("no discovery on this port", zap.Error(err))
	default:
		pw.log.Warn("no discovery on this port", zap.Error(err))
	}
}

func (pw *portWatcher) setTraps(subscribed bool) {
	pw.mu.Lock()
	defer pw.mu.Unlock()
	pw.stats.Traps = subscribed
}

func (pw *portWatcher) countScan(took time.Duration) {
	pw.mu.Lock()
	defer pw.mu.Unlock()
	pw.stats.Scans++
	pw.stats.ScanSeconds = took.Seconds()
}

func (pw *portWatcher) status() control.DiscoveryPort {
	pw.mu.Lock()
	stats := pw.stats
	pw.mu.Unlock()
	stats.Targets, stats.SilentPorts = pw.table.count()
	return stats
}
