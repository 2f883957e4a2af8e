package daemon

import (
	"time"

	"srpd/internal/wake"

	"go.uber.org/zap"
)

const (
	// roundGap batches the changes of a target with many LUNs.
	roundGap    = 50 * time.Millisecond
	retryFailed = 2 * time.Second
	// checkFolderEvery is how soon a state folder that has been deleted is noticed.
	checkFolderEvery = 5 * time.Second
)

// work makes rounds until the daemon stops: when woken, after a round that failed, and
// when something has been deleted from the state folder.
func (p *parts) work(woken wake.Signal, round func() error) {
	checkFolder := time.NewTicker(checkFolderEvery)
	defer checkFolder.Stop()
	var next <-chan time.Time
	lastErr := ""
	for {
		select {
		case <-woken:
		case <-next:
		case <-checkFolder.C:
			if !p.store.Intact() {
				p.reconciler.poke()
				p.ledger.poke()
			}
			continue
		case <-p.gate.life.Done():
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
				p.log.Error("will keep trying", zap.Error(err))
			}
			next, lastErr = time.After(retryFailed), err.Error()
		}
		select {
		case <-time.After(min(max(roundGap, rest), time.Second)):
		case <-p.gate.life.Done():
			return
		}
	}
}
