package discovery

import (
	"os"
	"path/filepath"
	"strings"
)

// names lists a sysfs folder. One that is missing is empty.
func names(dir string) []string {
	entries, _ := os.ReadDir(dir)
	all := make([]string, len(entries))
	for i, e := range entries {
		all[i] = e.Name()
	}
	return all
}

// attribute reads a sysfs file. One that is missing or refuses is empty.
func attribute(dir, name string) string {
	b, _ := os.ReadFile(filepath.Join(dir, name))
	return strings.TrimSpace(string(b))
}
