package main

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/spf13/pflag"
)

func readSource(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func TestEveryCommandHasAnExampleAndIsInTheManual(t *testing.T) {
	manual := readSource(t, "../../docs/commands.md")
	for queue := newRootCommand().Commands(); len(queue) > 0; queue = queue[1:] {
		cmd := queue[0]
		if queue = append(queue, cmd.Commands()...); cmd.Hidden || cmd.HasSubCommands() {
			continue
		}
		if cmd.Example == "" {
			t.Errorf("%s has no example", cmd.CommandPath())
		}
		if !strings.Contains(manual, cmd.CommandPath()) {
			t.Errorf("docs/commands.md lacks %s", cmd.CommandPath())
		}
		cmd.LocalFlags().VisitAll(func(f *pflag.Flag) {
			if !f.Hidden && !strings.Contains(manual, "--"+f.Name) {
				t.Errorf("docs/commands.md lacks %s --%s", cmd.CommandPath(), f.Name)
			}
		})
	}
}

// People search that page for the words that they saw, so a reworded message must change there too.
func TestTroubleshootingQuotesRealMessages(t *testing.T) {
	var source strings.Builder
	err := filepath.WalkDir("../..", func(path string, _ fs.DirEntry, err error) error {
		if strings.HasSuffix(path, ".go") && !strings.HasSuffix(path, "_test.go") {
			source.WriteString(readSource(t, path))
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	_, page, _ := strings.Cut(readSource(t, "../../docs/troubleshooting.md"), "\n## ")
	cells := regexp.MustCompile("(?m)^\\| `(.*?)` \\|").FindAllStringSubmatch(page, -1)
	if len(cells) == 0 {
		t.Fatal("the page quotes no message")
	}
	for _, cell := range cells {
		for _, words := range regexp.MustCompile("`, `| ?… ?").Split(cell[1], -1) {
			if !strings.Contains(source.String(), words) {
				t.Errorf("no message says %q", words)
			}
		}
	}
}
