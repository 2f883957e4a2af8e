package discovery

import (
	"os"
	"path/filepath"
	"strings"
)

// attribute reads a sysfs file. One that is missing or refuses is empty.
func attribute(dir, name string) string {
	b, _ := os.ReadFile(filepath.Join(dir, name))
	return strings.TrimSpace(string(b))
}
