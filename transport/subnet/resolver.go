package subnet

import (
	"context"
	"errors"
	"sync"
	"time"

	"srpd/transport/ports"
)

const (
	// resolveTimeout allows for a busy administrator.
	resolveTimeout = 5 * time.Second
	// knownPatience is how long a caller waits for a fresh record when there is an old one.
	knownPatience = 500 * time.Millisecond
)

// A Resolver finds the path records of connections. It always asks the administrator, and keeps each
// answer: routes outlive a subnet manager, so a connection can return while there is none.
// It is safe for concurrent use.
type Resolver struct {
	open func(ports.Port) (*Client, error)

	mu      sync.Mutex
	known   map[Route]PathRecord
	clients map[ports.Port]*sharedClient
}

// A sharedClient is open while queries use it. Sharing keeps them all within one saWindow.
type sharedClient struct {
	open  func() (*Client, error)
	users int
}

// NewResolver returns a resolver that knows no path yet.
func NewResolver(sysfs ports.Sysfs) *Resolver {
	return &Resolver{
		open:  func(local ports.Port) (*Client, error) { return Open(sysfs, local, resolveTimeout) },
		known: map[Route]PathRecord{}, clients: map[ports.Port]*sharedClient{},
	}
}

// Resolve gives a fresh record, or the last good one if the administrator is slow or gone. It gives
// ErrNoRecord if the administrator knows no such path.
func (r *Resolver) Resolve(ctx context.Context, local ports.Port, route Route) (PathRecord, error) {
	// The query outlives the wait, so that a slow answer is there for the next attempt.
	done := make(chan error, 1)
	go func() { done <- r.refresh(context.WithoutCancel(ctx), local, route) }()
	var impatient <-chan time.Time
	if _, ok := r.lookUp(route); ok {
		impatient = time.After(knownPatience)
	}
	err := ErrNoRecord
	select {
	case err = <-done:
	case <-impatient:
	case <-ctx.Done():
		return PathRecord{}, ctx.Err()
	}
	if record, ok := r.lookUp(route); ok {
		return record, nil
	}
	if err == nil { // Another query has just heard otherwise.
		err = ErrNoRecord
	}
	return PathRecord{}, err
}

func (r *Resolver) lookUp(route Route) (PathRecord, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	record, ok := r.known[route]
	return record, ok
}

func (r *Resolver) refresh(ctx context.Context, local ports.Port, route Route) error {
	// This also bounds the wait for a place in the window.
	ctx, cancel := context.WithTimeoutCause(ctx, resolveTimeout+kernelGrace, ErrNoManager)
	defer cancel()
	shared := r.join(local)
	defer r.leave(local, shared)
	client, err := shared.open()
	if err != nil {
		return err
	}
	record, err := client.PathFor(ctx, route)

	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case err == nil:
		r.known[route] = record
	case errors.Is(err, ErrNoRecord):
		delete(r.known, route)
	case r.clients[local] == shared:
		delete(r.clients, local) // Its P_Key table may be outdated, or its adapter replaced.
	}
	return err
}

func (r *Resolver) join(local ports.Port) *sharedClient {
	r.mu.Lock()
	defer r.mu.Unlock()
	shared := r.clients[local]
	if shared == nil {
		shared = &sharedClient{open: sync.OnceValues(func() (*Client, error) { return r.open(local) })}
		r.clients[local] = shared
	}
	shared.users++
	return shared
}

func (r *Resolver) leave(local ports.Port, shared *sharedClient) {
	r.mu.Lock()
	shared.users--
	last := shared.users == 0
	if last && r.clients[local] == shared {
		delete(r.clients, local)
	}
	r.mu.Unlock()
	if client, err := shared.open(); last && err == nil {
		client.Close()
	}
}
