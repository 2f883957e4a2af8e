package discovery

// A probe asks one remote port for its targets: for each local partition a path, and over each
// path the unit's slots, each controller's profile and its services. A sweep probes many ports.

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"srpd/transport"
	"srpd/transport/subnet"
)

const (
	// DefaultTimeout is how long one request may go unanswered, as in srp_daemon.
	DefaultTimeout = 5 * time.Second
	// sweepWidth bounds the ports probed at once, well below the kernel's 512 receive buffers.
	sweepWidth = 128
	// patience is how long a port may keep a request waiting before the sweep goes on without it.
	// Its probe carries on.
	patience = 500 * time.Millisecond
	// maxProblems bounds what one port can put in a log.
	maxProblems = 8
)

// A fabric is the subnet as seen from one local port.
type fabric interface {
	Partitions() []transport.PKey
	PathTo(ctx context.Context, lid subnet.LID, pkey transport.PKey) (subnet.Path, error)
	Slots(ctx context.Context, to subnet.Path) ([]subnet.Slot, error)
	Controller(ctx context.Context, to subnet.Path, slot subnet.Slot) (subnet.Controller, error)
	Services(ctx context.Context, to subnet.Path, ioc subnet.Controller, first int) ([]subnet.Service, error)
}

// A Remote is what one port on the subnet had to say.
type Remote struct {
	Local transport.PortName
	LID   subnet.LID
	GID   transport.GID // Zero if no path leads to it.
	// Found has an entry for each partition and service, in ibsrpdm's order.
	Found []Found
	// Problems say what was dropped, and why.
	Problems []error
	// Silent means that a request timed out.
	Silent bool

	// unsure lists the partitions in which a request failed, so that Found may lack something.
	unsure []transport.PKey
}

// String names the port for messages.
func (r *Remote) String() string {
	if r.GID == (transport.GID{}) {
		return fmt.Sprintf("LID %d", r.LID)
	} else if r.LID == 0 {
		return transport.Address{DGID: r.GID}.String()
	}
	return fmt.Sprintf("%v (LID %d)", transport.Address{DGID: r.GID}, r.LID)
}

type probe struct {
	fabric fabric
	local  transport.Endpoint
	lid    subnet.LID
	// settled is closed once there is no point in waiting for the probe: it is done or it is late.
	settled chan struct{}
	settle  func()
	done    chan struct{} // Closed once result is set.
	result  Remote
}

func newProbe(f fabric, local transport.Endpoint, lid subnet.LID) *probe {
	p := &probe{fabric: f, local: local, lid: lid, settled: make(chan struct{}), done: make(chan struct{})}
	p.settle = sync.OnceFunc(func() { close(p.settled) })
	return p
}

func (p *probe) isDone() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// run fills in result. It calls abort if the subnet manager is gone, as every other probe would
// wait for it in turn.
func (p *probe) run(ctx context.Context, abort context.CancelCauseFunc) {
	pkeys := p.fabric.Partitions()
	parts := make([]Remote, len(pkeys))
	var others sync.WaitGroup
	for i, pkey := range pkeys {
		ask := func() {
			if err := p.askPartition(ctx, pkey, &parts[i]); errors.Is(err, subnet.ErrNoManager) {
				abort(err)
			} else if err != nil {
				parts[i].fail(pkey, err)
			}
		}
		if i == len(pkeys)-1 {
			ask()
		} else {
			others.Go(ask)
		}
	}
	others.Wait()

	r := Remote{Local: p.local.Port, LID: p.lid}
	for _, part := range parts {
		if part.GID != (transport.GID{}) {
			r.GID = part.GID
		}
		r.Found = append(r.Found, part.Found...)
		r.Problems = append(r.Problems, part.Problems...)
		r.unsure = append(r.unsure, part.unsure...)
		r.Silent = r.Silent || part.Silent
	}
	if more := len(r.Problems) - maxProblems; more > 0 {
		r.Problems = append(r.Problems[:maxProblems:maxProblems], fmt.Errorf("and %d more problems", more))
	}
	p.result = r
}

func (r *Remote) fail(pkey transport.PKey, err error) {
	r.Problems = append(r.Problems, fmt.Errorf("P_Key %v: %w", pkey, err))
	r.Silent = r.Silent || errors.Is(err, subnet.ErrTimeout)
	r.unsure = append(r.unsure, pkey)
}

func (p *probe) askPartition(ctx context.Context, pkey transport.PKey, r *Remote) error {
	path, err := p.fabric.PathTo(ctx, p.lid, pkey)
	if errors.Is(err, subnet.ErrNoRecord) {
		return nil
	} else if err != nil {
		return fmt.Errorf("find a path: %w", err)
	}
	r.GID = path.GID

	late := time.AfterFunc(patience, p.settle)
	defer late.Stop()
	slots, err := p.fabric.Slots(ctx, path)
	if err != nil {
		return fmt.Errorf("list controllers: %w", err)
	}
	for _, slot := range slots {
		if err := p.askController(ctx, path, slot, late, r); err != nil {
			err = fmt.Errorf("controller %d: %w", slot, err)
			if errors.Is(err, subnet.ErrTimeout) || ctx.Err() != nil {
				return err // Up to 254 more would take as long.
			}
			r.fail(pkey, err)
		}
	}
	return nil
}

func (p *probe) askController(ctx context.Context, path subnet.Path, slot subnet.Slot, late *time.Timer, r *Remote) error {
	late.Reset(patience)
	ioc, err := p.fabric.Controller(ctx, path, slot)
	if err != nil {
		return err
	}
	if ioc.Text.Cut {
		r.Problems = append(r.Problems, fmt.Errorf("controller %d: dropped its description, which does not end in a NUL", slot))
	}
	for next := 0; next < ioc.Services; {
		late.Reset(patience)
		services, err := p.fabric.Services(ctx, path, ioc, next)
		if err != nil {
			return fmt.Errorf("read services: %w", err)
		}
		for _, s := range services {
			if f, isSRP, err := newFound(p.local, path, ioc, s); err != nil {
				r.Problems = append(r.Problems, fmt.Errorf("controller %d: dropped service %d: %w", slot, next, err))
			} else if isSRP {
				r.Found = append(r.Found, f)
			}
			next++
		}
	}
	return nil
}

// sweep runs the probes and returns when all are done. finished hears of each, from any goroutine,
// unless the sweep has failed by then.
func sweep(ctx context.Context, probes []*probe, finished func(*Remote)) error {
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	places := make(chan struct{}, sweepWidth)
	var running sync.WaitGroup
	for _, p := range probes {
		places <- struct{}{}
		running.Go(func() {
			// A slow port gives up its place early, so that even sweepWidth of them hold nobody up.
			leave := sync.OnceFunc(func() { <-places })
			defer leave()
			defer time.AfterFunc(patience/10, leave).Stop()
			p.run(ctx, abort)
			if ctx.Err() == nil {
				finished(&p.result)
			} else {
				p.result = Remote{}
			}
			close(p.done)
			p.settle()
		})
	}
	running.Wait()
	return context.Cause(ctx)
}
