package daemon

import "context"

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

// A gate lets in one operation at a time, of those that alter the model. Logins, claims and flushes are
// waited for outside it. Saving the state and making exports happen inside, so nothing that must answer
// promptly passes through it.
type gate struct {
	cancelableLock
	// life ends, by shut, when the daemon begins to stop.
	life context.Context
	shut context.CancelFunc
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

func (g *gate) untilShut(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(g.life, cancel)
	return ctx, func() { stop(); cancel() }
}
