package daemon

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"srpd/internal/engine"
)

// forceFronts is for a test that is not parallel.
func forceFronts(t *testing.T, on bool) {
	before := engine.ForceFronts
	engine.ForceFronts = on
	t.Cleanup(func() { engine.ForceFronts = before })
}

func TestIOThreadsSetsTheLoopsAtTheNextStart(t *testing.T) {
	forceFronts(t, false)
	s := newSite(t, "")
	s.must(os.WriteFile(filepath.Join(s.dir, "srpd.toml"), []byte("io_threads = 2"), 0o600))
	result, err := s.Reload(t.Context())
	if s.must(err); !slices.Contains(result.Notes, "a new io_threads takes effect when the daemon restarts") {
		t.Errorf("the reload said %q", result.Notes)
	}
	s.stop()
	s.start()
	if loops := s.status().Loops; len(loops) != 2 || loops[0].Name != "engine" || loops[0].BusySeconds <= 0 || loops[1].Name != "front1" {
		t.Errorf("the loops are %+v", loops)
	}
}

// These read a client's state and act on it in one turn of the engine's loop.
func TestWithFrontLoops(t *testing.T) {
	forceFronts(t, true)
	t.Run("stuck clients", TestStuckClientsStarveNobody)
	t.Run("a stop in an outage", TestStopInAnOutageHandsUnflushedWritesOnOnce)
	t.Run("a forced logout", TestForcedLogoutFlushesAfterTheLastWriter)
}
