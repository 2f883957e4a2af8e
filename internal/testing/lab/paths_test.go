//go:build lab

package lab

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"srpd/config"
)

func TestDownPathsTakeFewThreads(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 16M")
	l.Config = "# Filled in below."
	load := l.StartLoad(l.Login(Spec)[0])
	targets := Pick(16, 128)
	var file strings.Builder
	for n := range targets {
		fmt.Fprintf(&file, "[[target]]\nname = 't%d'\npaths = [", n)
		for host := range config.MaxPaths { // The guest has no route to these.
			fmt.Fprintf(&file, "'id_ext=%x,ioc_guid=1,dest=203.0.113.%d:5555', ", n+1, host+1)
		}
		file.WriteString("]\n")
	}
	l.Must(os.WriteFile(configFile, []byte(file.String()), 0o644))
	l.Srpd("reload")
	l.Await("every path to fail", 4*Patience, func() bool {
		failed := 0
		for _, target := range l.Status().Targets {
			for _, path := range target.Paths {
				failed += min(len(path.LastError), 1)
			}
		}
		return failed >= targets*config.MaxPaths
	})
	load.AwaitProgress()
	threads, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", l.PID()))
	l.Must(err)
	t.Logf("%d threads for %d paths; the longest request took %v", len(threads), targets*config.MaxPaths, load.TakeStall())
	if len(threads) > 100 {
		t.Error("too many threads")
	}
	load.Finish()
	l.Must(os.WriteFile(configFile, nil, 0o644))
	l.Srpd("reload")
}
