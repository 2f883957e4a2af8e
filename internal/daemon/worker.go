package daemon

import (
	"context"
	"time"

	"go.uber.org/zap"

	"srpd/internal/state"
	"srpd/internal/wake"
)

const (
	// roundGap batches the changes of a target with many LUNs.
	roundGap    = 50 * time.Millisecond
	retryFailed = 2 * time.Second
	// checkFolderEvery is how soon a state folder that has been deleted is noticed.
	checkFolderEvery = 5 * time.Second
)

// watchFolder tells when something has been deleted from the state folder.
func watchFolder(life context.Context, store *state.Dir, damaged func()) {
	check := time.NewTicker(checkFolderEvery)
	defer check.Stop()
	for {
		select {
		case <-check.C:
			if !store.Intact() {
				damaged()
			}
		case <-life.Done():
			return
		}
	}
}

// A worker does one slow job in rounds, on its own goroutine, so that whoever waits for it can give up.
// Each round begins from the model as it then is, so one serves all who asked before it.
type worker struct {
	life    context.Context
	woken   wake.Signal
	callers chan chan<- error
}

func newWorker(g *gate) worker { return worker{g.life, wake.New(), make(chan chan<- error)} }

// poke asks for a round, and never blocks.
func (w worker) poke() { w.woken.Raise() }

// await gives the outcome of a round that begins after the call. The caller is outside the gate.
func (w worker) await(ctx context.Context) error {
	outcome := make(chan error, 1)
	for callers := w.callers; ; {
		select {
		case callers <- outcome:
			callers = nil
		case err := <-outcome:
			return err
		case <-w.life.Done():
			return errStopping
		case <-ctx.Done():
			if w.life.Err() != nil {
				return errStopping
			}
			w.poke()
			return ctx.Err()
		}
	}
}

// run makes rounds until the daemon stops: when asked, and after a round that failed.
func (w worker) run(log *zap.Logger, round func() error) {
	var rested, retry <-chan time.Time
	lastErr := ""
	for {
		callers := w.next(rested, retry)
		if w.life.Err() != nil {
			return
		}
		began := time.Now()
		err := round()
		if w.life.Err() != nil {
			return
		}
		for _, outcome := range callers {
			outcome <- err
		}
		// However much there is, rounds that nobody waits for take a small share of the time.
		rested, retry = time.After(min(max(roundGap, 4*time.Since(began)), time.Second)), nil
		if err == nil {
			lastErr = ""
			continue
		}
		if err.Error() != lastErr {
			log.Error("will keep trying", zap.Error(err))
		}
		retry, lastErr = time.After(retryFailed), err.Error()
	}
}

// next waits until a round is due, and gives those who wait for it. They need not sit out the rest.
func (w worker) next(rested, retry <-chan time.Time) (callers []chan<- error) {
	for due := false; !due; {
		woken := w.woken
		if rested != nil {
			woken = nil
		}
		due = true
		select {
		case <-rested:
			rested, due = nil, false
		case outcome := <-w.callers:
			callers = append(callers, outcome)
		case <-woken:
		case <-retry:
		case <-w.life.Done():
		}
	}
	for {
		select {
		case outcome := <-w.callers:
			callers = append(callers, outcome)
		default:
			return callers
		}
	}
}
