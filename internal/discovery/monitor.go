package discovery

// A monitor's run goroutine only decides: scans and the probes that traps prompt each get a goroutine
// of their own, so that none waits for another.

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"srpd/internal/wake"
	"srpd/transport/subnet"
)

const (
	// maxNotices bounds the traps being followed at once. Any more turn into one scan.
	maxNotices = 64
	// maxClaimPause bounds the wait between tries for traps that another program has.
	maxClaimPause = time.Hour
	// unsubscribeTimeout is how long a monitor waits to unsubscribe, from a manager that may be gone.
	unsubscribeTimeout = 200 * time.Millisecond
)

type monitor struct {
	*portWatcher
	client *subnet.Client
	tasks  sync.WaitGroup

	notices   chan subnet.Notice
	following atomic.Int32
	suspect   wake.Signal // A trap could not be followed up, so a scan is due.
	settled   chan error  // The scan is over, but for late ports.

	subscribing sync.Mutex // Guards the rest, and keeps Subscribe to one caller.
	trapError   string
	takenSince  time.Time // When another program was first found to have the traps.
	nextClaim   time.Time
}

func newMonitor(pw *portWatcher, client *subnet.Client) *monitor {
	return &monitor{
		portWatcher: pw, client: client,
		notices: make(chan subnet.Notice, maxNotices), suspect: wake.New(), settled: make(chan error, 1),
	}
}

// run returns nil when the port changes or the watcher stops.
func (m *monitor) run() error {
	ctx, cancel := context.WithCancel(m.ctx)
	defer m.finish(cancel)
	pkeys := m.parent.sysfs.PKeys(m.name)

	var (
		scanning, suspect bool
		last              time.Time // When the latest scan settled.
		failures          int
	)
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		if !scanning {
			wait := time.Duration(m.parent.interval.Load())
			if failures > 0 {
				wait = min(wait, retry.After(failures))
			} else if suspect {
				wait = min(wait, retry.First)
			}
			if waiters := m.takeWaiters(); len(waiters) > 0 || time.Since(last) >= wait {
				if !slices.Equal(pkeys, m.parent.sysfs.PKeys(m.name)) {
					m.putBack(waiters)
					return nil
				}
				scanning, suspect = true, false
				m.tasks.Go(func() { m.scan(ctx, waiters) })
			} else {
				timer.Reset(wait - time.Since(last))
			}
		}
		select {
		case <-timer.C:
		case <-m.wake:
		case <-m.suspect:
			suspect = true
		case err := <-m.settled:
			scanning, last = false, time.Now()
			if err == nil {
				failures = 0
			} else {
				failures++
			}
		case n := <-m.notices:
			m.takeNotice(ctx, n)
		case <-m.client.Done():
			return errors.New("the port's MAD device has failed")
		case <-m.restart:
			return nil
		case <-ctx.Done():
			return nil
		}
	}
}

func (m *monitor) finish(cancel context.CancelFunc) {
	cancel()
	m.tasks.Wait()
	m.setTraps(false)
	ctx, cancel := context.WithTimeout(context.Background(), unsubscribeTimeout)
	defer cancel()
	_ = m.client.Unsubscribe(ctx) // A manager drops a subscriber that stops answering.
}

// scan looks at the whole subnet. It sends on settled exactly once.
func (m *monitor) scan(ctx context.Context, waiters []chan struct{}) {
	// Subscribing comes first, so that no change falls between the list and the traps. But an
	// administrator that ignores subscriptions must not hold up the scan.
	subscribed := make(chan struct{})
	m.tasks.Go(func() { m.subscribe(ctx); close(subscribed) })
	select {
	case <-subscribed:
	case <-time.After(patience):
	}

	began := time.Now()
	var changed atomic.Bool
	lids, err := m.client.IOPorts(ctx)
	if err != nil {
		m.settled <- err
	} else {
		changed.Store(m.table.keepOnly(lids, began))
		m.announce(changed.Load())
		probes := make([]*probe, len(lids))
		for i, lid := range lids {
			probes[i] = newProbe(m.client, m.client.Local(), lid)
		}
		m.tasks.Go(func() {
			for _, p := range probes {
				<-p.settled
			}
			m.settled <- nil
		})
		err = sweep(ctx, probes, func(r *Remote) {
			if m.record(r, began) {
				changed.Store(true)
			}
		})
		if err != nil {
			m.suspect.Raise()
		}
	}
	if ctx.Err() != nil {
		m.putBack(waiters) // The next monitor serves them.
		return
	}
	m.setError(err)
	if err == nil {
		m.countScan(time.Since(began))
	}
	if changed.Load() {
		targets, silent := m.table.count()
		m.log.Info("scanned the subnet", zap.Int("targets", targets), zap.Int("silent_ports", silent))
	}
	release(waiters)
}

// subscribe is repeated for every scan, as a manager that restarts forgets its subscribers.
func (m *monitor) subscribe(ctx context.Context) {
	if !m.subscribing.TryLock() {
		return
	}
	defer m.subscribing.Unlock()
	if time.Now().Before(m.nextClaim) {
		return
	}
	err := m.client.Subscribe(ctx, func(n subnet.Notice) {
		select {
		case m.notices <- n:
		default:
			m.suspect.Raise()
		}
	})
	m.setTraps(err == nil)
	if errors.Is(err, subnet.ErrTrapsTaken) {
		// The kernel logs each refused claim, so the pause between them doubles.
		m.takenSince = cmp.Or(m.takenSince, time.Now())
		m.nextClaim = time.Now().Add(min(time.Since(m.takenSince), maxClaimPause))
	}
	switch {
	case err == nil:
		m.trapError = ""
	case ctx.Err() == nil && !errors.Is(err, subnet.ErrNoManager) && err.Error() != m.trapError:
		m.trapError = err.Error()
		m.log.Info("no traps on this port; new targets will be found by the timer", zap.Error(err))
	}
}

func (m *monitor) takeNotice(ctx context.Context, n subnet.Notice) {
	now := time.Now()
	if n.Trap == subnet.TrapPortDown || n.Trap == subnet.TrapCapabilities && !n.IOPort {
		if m.table.forget(now, func(lid subnet.LID, e *entry) bool {
			return lid == n.LID || n.Trap == subnet.TrapPortDown && e.gid == n.GID
		}) {
			m.log.Info("a target port has left the subnet", zap.Stringer("remote", &Remote{LID: n.LID, GID: n.GID}))
			m.announce(true)
		}
		return
	}
	if m.following.Load() >= maxNotices {
		m.suspect.Raise()
		return
	}
	m.following.Add(1)
	m.tasks.Go(func() {
		defer m.following.Add(-1)
		if m.follow(ctx, n, now) {
			return
		}
		// The records, the routes or the target itself may be a moment behind the trap.
		if sleep(ctx, retry.First) {
			m.follow(ctx, n, now)
		}
	})
}

// follow probes the port that a trap names, and reports whether it has targets.
func (m *monitor) follow(ctx context.Context, n subnet.Notice, heard time.Time) bool {
	lid := n.LID
	if n.Trap == subnet.TrapPortUp {
		var isIO bool
		var err error
		if lid, err = m.client.Locate(ctx, n.GID); err == nil {
			isIO, err = m.client.IsIOPort(ctx, lid)
		}
		if err != nil && !errors.Is(err, subnet.ErrNoRecord) {
			m.suspect.Raise()
		}
		if !isIO {
			return false
		}
	}
	m.table.trapped(lid, heard)
	found, began := false, time.Now()
	if sweep(ctx, []*probe{newProbe(m.client, m.client.Local(), lid)}, func(r *Remote) {
		found = len(r.Found) > 0
		if m.record(r, began) && found {
			m.log.Info("a target port has joined the subnet", zap.Stringer("remote", r))
		}
	}) != nil {
		m.suspect.Raise()
	}
	return found
}
