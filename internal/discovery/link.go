package discovery

// A link's run goroutine only decides: scans and the probes that traps prompt each get a goroutine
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
	// farewell is how long a link waits to unsubscribe, from a manager that may be gone.
	farewell = 200 * time.Millisecond
)

type link struct {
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

func newLink(pw *portWatcher, client *subnet.Client) *link {
	return &link{
		portWatcher: pw, client: client,
		notices: make(chan subnet.Notice, maxNotices), suspect: wake.New(), settled: make(chan error, 1),
	}
}

// run returns nil when the port changes or the watcher stops.
func (l *link) run() error {
	ctx, cancel := context.WithCancel(l.ctx)
	defer l.finish(cancel)
	pkeys := l.parent.sysfs.PKeys(l.name)

	var (
		scanning, suspect bool
		last              time.Time // When the latest scan settled.
		failures          int
	)
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		if !scanning {
			wait := time.Duration(l.parent.interval.Load())
			if failures > 0 {
				wait = min(wait, retry.After(failures))
			} else if suspect {
				wait = min(wait, retry.First)
			}
			if waiters := l.takeWaiters(); len(waiters) > 0 || time.Since(last) >= wait {
				if !slices.Equal(pkeys, l.parent.sysfs.PKeys(l.name)) {
					l.putBack(waiters)
					return nil
				}
				scanning, suspect = true, false
				l.tasks.Go(func() { l.scan(ctx, waiters) })
			} else {
				timer.Reset(wait - time.Since(last))
			}
		}
		select {
		case <-timer.C:
		case <-l.wake:
		case <-l.suspect:
			suspect = true
		case err := <-l.settled:
			scanning, last = false, time.Now()
			if err == nil {
				failures = 0
			} else {
				failures++
			}
		case n := <-l.notices:
			l.takeNotice(ctx, n)
		case <-l.client.Done():
			return errors.New("the port's MAD device has failed")
		case <-l.relink:
			return nil
		case <-ctx.Done():
			return nil
		}
	}
}

func (l *link) finish(cancel context.CancelFunc) {
	cancel()
	l.tasks.Wait()
	l.setTraps(false)
	ctx, cancel := context.WithTimeout(context.Background(), farewell)
	defer cancel()
	_ = l.client.Unsubscribe(ctx) // A manager drops a subscriber that stops answering.
}

// scan looks at the whole subnet. It sends on settled exactly once.
func (l *link) scan(ctx context.Context, waiters []chan struct{}) {
	// Subscribing comes first, so that no change falls between the list and the traps. But an
	// administrator that ignores subscriptions must not hold up the scan.
	subscribed := make(chan struct{})
	l.tasks.Go(func() { l.subscribe(ctx); close(subscribed) })
	select {
	case <-subscribed:
	case <-time.After(patience):
	}

	began := time.Now()
	var changed atomic.Bool
	lids, err := l.client.IOPorts(ctx)
	if err != nil {
		l.settled <- err
	} else {
		changed.Store(l.table.keepOnly(lids, began))
		l.announce(changed.Load())
		probes := make([]*probe, len(lids))
		for i, lid := range lids {
			probes[i] = newProbe(l.client, l.client.Local(), lid)
		}
		l.tasks.Go(func() {
			for _, p := range probes {
				<-p.settled
			}
			l.settled <- nil
		})
		err = sweep(ctx, probes, func(r *Remote) {
			if l.record(r, began) {
				changed.Store(true)
			}
		})
		if err != nil {
			l.suspect.Raise()
		}
	}
	if ctx.Err() != nil {
		l.putBack(waiters) // The next link serves them.
		return
	}
	l.setError(err)
	if err == nil {
		l.countScan(time.Since(began))
	}
	if changed.Load() {
		targets, silent := l.table.count()
		l.log.Info("scanned the subnet", zap.Int("targets", targets), zap.Int("silent_ports", silent))
	}
	release(waiters)
}

// subscribe is repeated for every scan, as a manager that restarts forgets its subscribers.
func (l *link) subscribe(ctx context.Context) {
	if !l.subscribing.TryLock() {
		return
	}
	defer l.subscribing.Unlock()
	if time.Now().Before(l.nextClaim) {
		return
	}
	err := l.client.Subscribe(ctx, func(n subnet.Notice) {
		select {
		case l.notices <- n:
		default:
			l.suspect.Raise()
		}
	})
	l.setTraps(err == nil)
	if errors.Is(err, subnet.ErrTrapsTaken) {
		// The kernel logs each refused claim, so the pause between them doubles.
		l.takenSince = cmp.Or(l.takenSince, time.Now())
		l.nextClaim = time.Now().Add(min(time.Since(l.takenSince), maxClaimPause))
	}
	switch {
	case err == nil:
		l.trapError = ""
	case ctx.Err() == nil && !errors.Is(err, subnet.ErrNoManager) && err.Error() != l.trapError:
		l.trapError = err.Error()
		l.log.Info("no traps on this port; new targets will be found by the timer", zap.Error(err))
	}
}

func (l *link) takeNotice(ctx context.Context, n subnet.Notice) {
	now := time.Now()
	if n.Trap == subnet.TrapPortDown || n.Trap == subnet.TrapCapabilities && !n.IOPort {
		if l.table.forget(now, func(lid subnet.LID, e *entry) bool {
			return lid == n.LID || n.Trap == subnet.TrapPortDown && e.gid == n.GID
		}) {
			l.log.Info("a target port has left the subnet", zap.Stringer("remote", &Remote{LID: n.LID, GID: n.GID}))
			l.announce(true)
		}
		return
	}
	if l.following.Load() >= maxNotices {
		l.suspect.Raise()
		return
	}
	l.following.Add(1)
	l.tasks.Go(func() {
		defer l.following.Add(-1)
		if l.follow(ctx, n, now) {
			return
		}
		// The records, the routes or the target itself may be a moment behind the trap.
		if sleep(ctx, retry.First) {
			l.follow(ctx, n, now)
		}
	})
}

// follow probes the port that a trap names, and reports whether it has targets.
func (l *link) follow(ctx context.Context, n subnet.Notice, heard time.Time) bool {
	lid := n.LID
	if n.Trap == subnet.TrapPortUp {
		var isIO bool
		var err error
		if lid, err = l.client.Locate(ctx, n.GID); err == nil {
			isIO, err = l.client.IsIOPort(ctx, lid)
		}
		if err != nil && !errors.Is(err, subnet.ErrNoRecord) {
			l.suspect.Raise()
		}
		if !isIO {
			return false
		}
	}
	l.table.trapped(lid, heard)
	found, began := false, time.Now()
	if sweep(ctx, []*probe{newProbe(l.client, l.client.Local(), lid)}, func(r *Remote) {
		found = len(r.Found) > 0
		if l.record(r, began) && found {
			l.log.Info("a target port has joined the subnet", zap.Stringer("remote", r))
		}
	}) != nil {
		l.suspect.Raise()
	}
	return found
}
