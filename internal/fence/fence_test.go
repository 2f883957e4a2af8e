package fence

import (
	"context"
	"slices"
	"sync"
	"testing"

	"srpd/internal/control"
)

func TestALoserOfTheFirstDeviceLeavesTheOthersAlone(t *testing.T) {
	for code, want := range map[control.Code][]string{control.CodeConflict: {"a"}, control.CodeFailed: {"a", "b", "c"}} {
		var mu sync.Mutex
		var asked []string
		agent := Agent{Call: func(_ context.Context, req control.ReservationRequest) (_ control.ReservationResult, err error) {
			mu.Lock()
			defer mu.Unlock()
			if asked = append(asked, req.Device); req.Device == "a" {
				err = &control.Error{Code: code}
			}
			return control.ReservationResult{}, err
		}}
		err := agent.Run(t.Context(), Options{Action: "off", Devices: "a,b,c", Plug: "b2"})
		if slices.Sort(asked); err == nil || !slices.Equal(asked, want) {
			t.Errorf("after %s it preempted on %v, and gave %v", code, asked, err)
		}
	}
}

func TestOnWaitsForTheDaemonAndTheDevice(t *testing.T) {
	errs := []error{control.ErrNoDaemon, &control.Error{Code: control.CodeNotFound}}
	agent := Agent{Call: func(context.Context, control.ReservationRequest) (_ control.ReservationResult, err error) {
		if len(errs) > 0 {
			err, errs = errs[0], errs[1:]
		}
		return control.ReservationResult{Device: control.Device{ID: "d"}}, err
	}, Watched: WatchList(t.TempDir())}
	if err := agent.Run(t.Context(), Options{Action: "on", Devices: "a", Plug: "a1"}); err != nil {
		t.Error(err)
	}
}
