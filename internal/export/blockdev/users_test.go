package blockdev

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestDevicesShareACensus(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var cache censusCache
		var taken atomic.Int32
		var failure error
		take := func() (*census, error) {
			taken.Add(1)
			time.Sleep(50 * time.Millisecond)
			return &census{}, failure
		}
		ask := func(holds bool) error {
			_, err := cache.get(t.Context(), take, func(*census) bool { return holds })
			return err
		}
		want := func(what string, n int32) {
			t.Helper()
			if got := taken.Swap(0); got != n {
				t.Errorf("%s took %d, want %d", what, got, n)
			}
		}

		for range 256 {
			_ = ask(true)
		}
		want("256 idle devices, one after another", 1)
		_ = ask(false)
		want("a device that has done I/O since", 1)
		time.Sleep(time.Second)
		_ = ask(true)
		want("a second later", 1)

		var all sync.WaitGroup
		for range 256 {
			all.Go(func() { _ = ask(false) })
			time.Sleep(time.Microsecond)
		}
		all.Wait()
		want("256 claims, of which all but one came after the first census began", 2)

		failure = errors.New("no helper")
		if err := ask(false); !errors.Is(err, failure) {
			t.Errorf("got %v", err)
		}
		failure = nil
		if err := ask(true); err != nil {
			t.Errorf("a failure was kept: %v", err)
		}

		brief, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		if _, err := cache.get(brief, take, func(*census) bool { return false }); err == nil {
			t.Error("a caller that had given up got an answer")
		}
		time.Sleep(time.Second)
	})
}
