package main

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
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

var linkTarget = regexp.MustCompile(`]\(([^):#]*)(?:#([^)]*))?\)`)

func TestManualHasNoDeadLinks(t *testing.T) {
	pages, _ := filepath.Glob("../../docs/*.md")
	for _, page := range append(pages, "../../README.md", "../../CONTRIBUTING.md") {
		for _, link := range linkTarget.FindAllStringSubmatch(readSource(t, page), -1) {
			to := filepath.Join(filepath.Dir(page), cmp.Or(link[1], filepath.Base(page)))
			if _, err := os.Stat(to); err != nil || link[2] != "" && !slices.Contains(anchors(readSource(t, to)), link[2]) {
				t.Errorf("%s: %s leads nowhere", page, link[0])
			}
		}
	}
}

func anchors(page string) (all []string) {
	for _, heading := range regexp.MustCompile(`(?m)^#+ (.*)`).FindAllStringSubmatch(page, -1) {
		words := regexp.MustCompile(`[^\w -]`).ReplaceAllString(strings.ToLower(heading[1]), "")
		all = append(all, strings.ReplaceAll(words, " ", "-"))
	}
	return all
}

func TestLibraryBuildsOutsideTheCheckoutAsTheManualSays(t *testing.T) {
	checkout, err := filepath.Abs("../..")
	dir := t.TempDir()
	program := strings.NewReplacer("package initiator_test", "package main", "func Example()", "func main()").
		Replace(readSource(t, "../../initiator/example_test.go"))
	if err = errors.Join(err, os.WriteFile(filepath.Join(dir, "main.go"), []byte(program), 0o600)); err != nil {
		t.Fatal(err)
	}
	steps := regexp.MustCompile("(?s)```sh\n(go mod init .*?)```").FindStringSubmatch(readSource(t, "../../docs/architecture.md"))
	cmd := exec.Command("sh", "-ec", steps[1])
	cmd.Dir, cmd.Env = dir, append(os.Environ(), "CHECKOUT="+checkout)
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
}

// man folds everything but a table or an example.
func TestConfigManPageFitsATerminal(t *testing.T) {
	const columns, indent = 80, 7
	file := filepath.Join(t.TempDir(), "srpd.toml.5")
	if err := writeConfigPage("../../docs/config.md", file); err != nil {
		t.Fatal(err)
	}
	page := readSource(t, file)
	if strings.Contains(page, "\n.TS\n") || !strings.Contains(page, "Default: ") {
		t.Error("its tables are not lists")
	}
	examples := groups(`(?s)\n\.EX\n(.*?)\n\.EE\n`, page)
	if len(examples) == 0 {
		t.Error("it has no example")
	}
	for line := range strings.Lines(strings.Join(examples, "\n")) {
		if line = strings.TrimRight(strings.ReplaceAll(line, `\\`, `\`), "\n"); indent+len(line) > columns-2 {
			t.Errorf("too wide: %s", line)
		}
	}
}
