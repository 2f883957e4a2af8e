package daemon

import (
	"context"
	"sync"
)

// A cancelableLock is one that a caller can give up waiting for.
type cancelableLock chan struct{}

func newCancelableLock() cancelableLock { return make(cancelableLock, 1) }

func (t cancelableLock) Lock()   { t <- struct{}{} }
func (t cancelableLock) Unlock() { <-t }

// lockUnless fails if ctx has ended, even if the lock is free.
func (t cancelableLock) lockUnless(ctx context.Context) error {
	select {
	case t <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	if ctx.Err() != nil {
		t.Unlock()
		return ctx.Err()
	}
	return nil
}

// A gate lets in one operation at a time, of those that alter the model. Nothing waits inside it for a
// target, a device or the state folder: an operation leaves, waits, and comes in again.
type gate struct {
	cancelableLock
	// life ends, by shut, when the daemon begins to stop.
	life context.Context
	shut context.CancelFunc
	// reserved counts the operations that are outside, and must come in again.
	reserved sync.WaitGroup
}

func newGate() *gate {
	g := &gate{cancelableLock: newCancelableLock()}
	g.life, g.shut = context.WithCancel(context.Background())
	return g
}

// enter waits its turn. It fails if the daemon is stopping or the caller has given up, so that an
// operation never runs after that.
func (g *gate) enter(ctx context.Context) (leave func(), _ error) {
	ctx, cancel := g.untilShut(ctx)
	defer cancel()
	err := g.lockUnless(ctx)
	if g.life.Err() != nil {
		if err == nil {
			g.Unlock()
		}
		return nil, errStopping
	}
	return g.Unlock, err
}

// do runs f inside the gate.
func (g *gate) do(ctx context.Context, f func() error) error {
	leave, err := g.enter(ctx)
	if err != nil {
		return err
	}
	defer leave()
	return f()
}

// reserve is for a caller inside the gate, who is about to do outside it what cannot be undone. reenter
// must be called once. It runs its function inside the gate, even if the daemon is stopping.
func (g *gate) reserve() (reenter func(func())) {
	g.reserved.Add(1)
	return func(f func()) {
		defer g.reserved.Done()
		g.Lock()
		defer g.Unlock()
		f()
	}
}

// close shuts the gate, and returns when no operation will come in again.
func (g *gate) close() {
	g.Lock() // Whoever is inside may yet reserve.
	g.shut()
	g.Unlock()
	g.reserved.Wait()
}

func (g *gate) untilShut(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(g.life, cancel)
	return ctx, func() { stop(); cancel() }
}
