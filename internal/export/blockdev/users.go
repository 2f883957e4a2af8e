package blockdev

// A device is open if it has requests in flight, if something has claimed it, or if a census finds an
// opener or cannot rule one out.

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"sync"
	"time"

	"srpd/internal/export"
	"srpd/internal/sysfs"
)

// udevTimeout is how long a logout waits for a brief opener, such as udev's probe, to leave.
const udevTimeout = 2 * time.Second

// InUse implements export.Export. It may miss an opener that is some seconds old, but only if the device
// has done no I/O since that came.
func (k *Keeper) InUse(ctx context.Context) (bool, error) {
	d := k.Device()
	if ours, err := d.has(d.Mark); !ours {
		return err != nil, err
	}
	// An open can wait for I/O, so a caller that keeps asking must not pile them up.
	answer := k.probes.DoChan(d.Name, func() (any, error) { return k.host.inUse(d) })
	select {
	case a := <-answer:
		return a.Val.(bool) || a.Err != nil, a.Err
	case <-ctx.Done():
		return true, fmt.Errorf("cannot tell whether %s is open: %w", d.Path(), ctx.Err())
	}
}

func (h *Host) inUse(d Device) (bool, error) {
	if busy, err := d.hasRequests(); busy || err != nil {
		return true, err
	}
	_, err := h.agent.do(context.Background(), job{Kind: jobProbe, Device: d})
	if errors.Is(err, errClaimed) {
		return true, nil
	} else if err != nil {
		return true, err
	}
	counters, err := d.read("stat")
	if err != nil {
		return true, err
	}
	c, err := h.censuses.get(context.Background(), h.census, func(c *census) bool { return c.Counters[d.Name] == counters })
	if err != nil {
		return true, err
	}
	opener, err := c.openerOf(d)
	return opener != "" || c.Unsure != "", err
}

// Claim implements export.Export.
func (k *Keeper) Claim(ctx context.Context) (release func(), err error) {
	d := k.Device()
	if ours, err := d.has(d.Mark); !ours {
		return func() {}, err
	}
	if at := Mounts(d.Sysfs)[d.Path()]; len(at) > 0 {
		return nil, d.busy("mounted on " + strings.Join(at, ", "))
	}
	if holders := d.holders(); len(holders) > 0 {
		return nil, d.busy("held by " + strings.Join(holders, ", "))
	}
	for deadline := time.Now().Add(udevTimeout); ; time.Sleep(udevTimeout / 20) {
		last := time.Now().After(deadline)
		release, err = k.host.claim(ctx, d)
		if _, busy := errors.AsType[*export.BusyError](err); !busy || last || ctx.Err() != nil {
			return release, err
		}
	}
}

func (h *Host) claim(ctx context.Context, d Device) (release func(), err error) {
	c, err := h.censuses.get(ctx, h.census, func(*census) bool { return false })
	if err != nil {
		return nil, fmt.Errorf("cannot tell whether %s is open: %w", d.Path(), err)
	}
	opener, openerErr := c.openerOf(d)
	hasRequests, err := d.hasRequests()
	switch err = errors.Join(openerErr, err); {
	case err != nil:
		return nil, err
	case opener != "":
		return nil, d.busy("open in " + opener)
	case hasRequests:
		return nil, d.busy("in use: it has requests in flight")
	case c.Unsure != "":
		return nil, fmt.Errorf("cannot tell whether %s is open: %s", d.Path(), c.Unsure)
	}
	release, err = h.agent.claim(ctx, d)
	if errors.Is(err, errClaimed) {
		err = d.busy("in use: mounted in another namespace, or held by swap, ZFS or the like")
	}
	return release, err
}

func (d Device) busy(use string) error { return &export.BusyError{Path: d.Path(), Use: use} }

// hasRequests also shows users that no census finds: one in the kernel, or a process in its last close.
func (d Device) hasRequests() (bool, error) {
	counts, err := d.read("inflight")
	return strings.Trim(counts, " 0") != "", err
}

// openerOf gives "" if neither the device nor a partition of it has one.
func (c *census) openerOf(d Device) (string, error) {
	partitions, err := d.partitionNames()
	if err != nil {
		return "", err
	}
	for _, dir := range append(partitions, ".") {
		number, err := sysfs.NumberOf(d.file(dir))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return "", err
		}
		if opener := c.Openers[number]; err == nil && opener != "" {
			return opener, nil
		}
	}
	return "", nil
}

func (h *Host) census() (*census, error) {
	o, err := h.agent.do(context.Background(), job{Kind: jobCensus, Device: Device{Sysfs: h.Sysfs}})
	return o.Census, err
}

// A censusCache lets all devices share a census, so that its cost does not grow with their number.
type censusCache struct {
	mu   sync.Mutex
	last *censusRun
}

type censusRun struct {
	began time.Time
	done  chan struct{}

	// Set before done is closed.
	census  *census
	err     error
	staleAt time.Time
}

// get gives a census that began after this call did, or a recent one that stillHolds.
func (cc *censusCache) get(ctx context.Context, take func() (*census, error), stillHolds func(*census) bool) (*census, error) {
	asked := time.Now()
	for run := cc.after(nil, take); ; run = cc.after(run, take) {
		select {
		case <-run.done:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
		if !run.began.Before(asked) || run.err == nil && asked.Before(run.staleAt) && stillHolds(run.census) {
			return run.census, run.err
		}
	}
}

// after gives the latest run, and first starts one if that is the one that the caller has seen.
func (cc *censusCache) after(seen *censusRun, take func() (*census, error)) *censusRun {
	cc.mu.Lock()
	defer cc.mu.Unlock()
	if cc.last == seen {
		run := &censusRun{began: time.Now(), done: make(chan struct{})}
		cc.last = run
		go func() {
			defer close(run.done)
			run.census, run.err = take()
			// Even with very many processes, asking again and again takes a tenth of a processor.
			run.staleAt = run.began.Add(max(time.Second, 10*time.Since(run.began)))
		}()
	}
	return cc.last
}
