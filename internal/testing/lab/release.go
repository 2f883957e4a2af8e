//go:build lab

package lab

import (
	"flag"
	"os"
	"path/filepath"
	"regexp"
)

// releases are the commits whose daemons this one must take over from.
var releases = []string{"577923c", "3d1b9e1"}

// buildReleases builds each from the repository's history, once, if a test that needs them is to run.
func (h *host) buildReleases() error {
	if wanted, _ := regexp.MatchString(flag.Lookup("test.run").Value.String(), "TestNBDTakeoverFromEachRelease"); !wanted {
		return nil
	}
	for _, commit := range releases {
		const script = `source scripts/lab/common.sh; built=$cache/releases/$1
			if [[ ! -x $built/srpd ]]; then
				mkdir -p "$2.src"; git archive "$1" | tar -x -C "$2.src"
				go build -C "$2.src" -buildvcs=false -o "$built/srpd" ./cmd/srpd
			fi
			ln -s "$built" "$2"`
		if err := h.run(nil, "bash", "-euo", "pipefail", "-c", script, "build", commit, h.path(commit)); err != nil {
			return err
		}
	}
	return nil
}

// releaseDir holds a release's srpd.
func releaseDir(commit string) string { return filepath.Join(os.Getenv(workVariable), commit) }
