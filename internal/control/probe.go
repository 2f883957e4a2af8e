package control

import (
	"context"
	"errors"
	"time"
)

const (
	probeTimeout = 5 * time.Second
	// maxProbes bounds the calls that pile up behind a stuck event loop.
	maxProbes = 4
)

var errStuck = errors.New("the daemon's event loop does not answer")

// A Probe asks for the status on behalf of a monitor. A status passes through the event loop, so
// it proves that the data path turns; and if it does not, no context can end the call.
type Probe struct {
	status func(context.Context) (Status, error)
	slots  chan struct{}
}

// NewProbe wraps a Service's Status.
func NewProbe(status func(context.Context) (Status, error)) *Probe {
	return &Probe{status, make(chan struct{}, maxProbes)}
}

// Status gives up after 5 s, even if the call that it made never returns.
func (p *Probe) Status(ctx context.Context) (Status, error) {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	select {
	case p.slots <- struct{}{}:
	case <-ctx.Done():
		return Status{}, errStuck
	}
	var (
		status Status
		err    error
		done   = make(chan struct{})
	)
	go func() {
		status, err = p.status(ctx)
		<-p.slots
		close(done)
	}()
	select {
	case <-done:
		return status, err
	case <-ctx.Done():
		return Status{}, errStuck
	}
}
