package resize

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"
)

func TestCallsAndResizesExcludeEachOther(t *testing.T) {
	dir := Dir(filepath.Join(t.TempDir(), "new"))
	must(t, dir.Netlink(func() error {
		ctx, cancel := context.WithTimeout(t.Context(), 10*lockPoll)
		defer cancel()
		if _, err := dir.lockAlone(ctx); err == nil {
			t.Fatal("a resize began during a call")
		}
		return nil
	}))

	lock, err := dir.lockAlone(t.Context())
	must(t, err)
	must(t, os.Chtimes(lock.Name(), time.Time{}, time.Now().Add(10*lockPoll-stuckAfter)))
	called := false
	call := func() error { called = true; return nil }
	if err := dir.Netlink(call); called || !errors.Is(err, errStuck) {
		t.Fatalf("during a resize: called is %v, with %v", called, err)
	}
	unlock(lock)
	if must(t, dir.Netlink(call)); !called {
		t.Fatal("no call was made after the resize")
	}
}
