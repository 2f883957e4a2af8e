package process

import "testing"

func TestMemoryIsShortWhenWhatIsAvailableIsDirty(t *testing.T) {
	const start = "MemTotal:  200000 kB\nMemAvailable:   40000 kB\n"
	for meminfo, want := range map[string]bool{
		"": false,
		start + "Dirty: 100 kB\nWriteback: 0 kB\nWritebackTmp: 39000 kB": false,
		start + "Dirty: 4000 kB\nWriteback: 30000 kB":                    true,
	} {
		if got := shortOf(meminfo); got != want {
			t.Errorf("%q: got %v", meminfo, got)
		}
	}
}
