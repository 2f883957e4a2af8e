package verbs

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestTurnsAreFewButAHungCallKeepsNone(t *testing.T) {
	defer func(real chan struct{}) { turns = real }(turns)
	synctest.Test(t, func(t *testing.T) {
		turns = make(chan struct{}, cap(turns)) // The fake clock waits only for its own channels.
		began := time.Now()
		for range 3 * callsAtOnce {
			takeTurn()()
		}
		var hung []func()
		for range callsAtOnce {
			hung = append(hung, takeTurn())
		}
		if waited := time.Since(began); waited > 0 {
			t.Errorf("waited %v for a free turn", waited)
		}
		takeTurn()()
		if waited := time.Since(began); waited != turnLimit {
			t.Errorf("waited %v behind hung calls", waited)
		}
		for _, end := range hung {
			end()
		}
	})
}
