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

// work makes rounds until life ends: when woken, and after a round that failed.
func work(life context.Context, log *zap.Logger, woken wake.Signal, round func() error) {
	var next <-chan time.Time
	lastErr := ""
	for {
		select {
		case <-woken:
		case <-next:
		case <-life.Done():
			return
		}
		began := time.Now()
		err := round()
		// However much there is, this takes a small share of the time.
		rest := 4 * time.Since(began)
		next = nil
		if err == nil {
			lastErr = ""
		} else {
			if err.Error() != lastErr {
				log.Error("will keep trying", zap.Error(err))
			}
			next, lastErr = time.After(retryFailed), err.Error()
		}
		select {
		case <-time.After(min(max(roundGap, rest), time.Second)):
		case <-life.Done():
			return
		}
	}
}
