package daemon

import (
	"context"
	"sync"
)

// A gate lets in one operation at a time, of those that alter the model. An operation may wait for
// a flush or the state file while inside, so nothing that must answer promptly passes through it.
type gate struct {
	sync.Mutex
	// life ends, by shut, when the daemon begins to stop.
	life context.Context
	shut context.CancelFunc
}

func newGate() *gate {
	g := &gate{}
	g.life, g.shut = context.WithCancel(context.Background())
	return g
}

// enter waits its turn, and fails if the daemon is stopping. The context ends when it does.
func (g *gate) enter(ctx context.Context) (_ context.Context, leave func(), err error) {
	g.Lock()
	if g.life.Err() != nil {
		g.Unlock()
		return nil, nil, errStopping
	}
	ctx, cancel := g.untilShut(ctx)
	return ctx, func() { cancel(); g.Unlock() }, nil
}

func (g *gate) untilShut(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(g.life, cancel)
	return ctx, func() { stop(); cancel() }
}
