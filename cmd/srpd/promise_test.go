package main

// What the manual shows is what later versions must keep, so all of it has to exist. The metrics have their
// own such test.

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"srpd/config"
	"srpd/internal/control"
	"srpd/internal/doctor"
)

// manualPages gives each page's text by its name.
func manualPages(t *testing.T) map[string]string {
	paths, _ := filepath.Glob("../../docs/*.md")
	pages := map[string]string{}
	for _, path := range append(paths, "../../README.md") {
		pages[filepath.Base(path)] = readSource(t, path)
	}
	return pages
}

// section gives what lies between a heading and the next of any level.
func section(t *testing.T, page, heading string) string {
	_, text, found := strings.Cut(page, "# "+heading+"\n")
	if !found {
		t.Fatalf("no section is headed %s", heading)
	}
	text, _, _ = strings.Cut(text, "\n##")
	return text
}

// keysOfTable gives the code words in the first column.
func keysOfTable(t *testing.T, text string) []string {
	keys := groups("`(\\w+)\\??`", strings.Join(groups(`(?m)^\|([^|]*)\|`, text), " "))
	if len(keys) == 0 {
		t.Fatalf("no table has keys in %.80q", text)
	}
	return keys
}

// shownCommands gives the words after each "srpd" that begins a command in code, up to the shell's next one.
func shownCommands(page string) (all [][]string) {
	fenced := regexp.MustCompile("(?s)```\\w*\n(.*?)```")
	prose := fenced.ReplaceAllString(page, "")
	code := slices.Concat(groups(fenced.String(), page), groups("`([^`]+)`", prose), groups(`(?m)^    (srpd .*)`, prose))
	for _, piece := range code {
		piece = strings.ReplaceAll(piece, "\\\n", " ")
		for _, line := range groups(`(?m)(?:^(?:[#$] )?|^ +|sudo |\$\(|[;&|] |(?:^ *|\$\()bin/)srpd +((?:[^\n;&|)#>]|\|[^ ])*)`, piece) {
			all = append(all, strings.Fields(strings.NewReplacer("[", " ", "]", " ").Replace(line)))
		}
	}
	return all
}

func hasFlag(cmd *cobra.Command, flag string) bool {
	cmd.InitDefaultHelpFlag()
	cmd.InitDefaultVersionFlag()
	if long, ok := strings.CutPrefix(flag, "--"); ok {
		return cmd.Flag(long) != nil
	}
	return cmd.Flags().ShorthandLookup(flag[1:]) != nil
}

func TestCommandsAndFlagsOfTheManualExist(t *testing.T) {
	root := newRootCommand()
	root.InitDefaultCompletionCmd()
	flagPattern, checked := regexp.MustCompile(`^(--[a-z-]+|-[a-z]$)`), 0
	for name, page := range manualPages(t) {
		for _, words := range shownCommands(page) {
			if len(words) > 0 && words[0] == "unflushed" { // How that file begins.
				continue
			}
			cmd, rest, err := root.Find(words)
			if err != nil || cmd.HasSubCommands() && len(rest) > 0 && regexp.MustCompile(`^[a-z]`).MatchString(rest[0]) {
				t.Errorf("%s shows srpd %s, which does not exist", name, words)
				continue
			}
			for _, word := range rest {
				if flag := flagPattern.FindString(word); flag != "" && !hasFlag(cmd, flag) {
					t.Errorf("%s shows %s %s, which does not exist", name, cmd.CommandPath(), flag)
				}
			}
			checked++
		}
	}
	if checked < 100 {
		t.Errorf("only %d commands were found", checked)
	}
}

func TestFlagsInTheReferenceExist(t *testing.T) {
	page, root := manualPages(t)["commands.md"], newRootCommand()
	for _, heading := range append(groups(`(?m)^## (srpd .*)`, page), "Common flags") {
		commands := []*cobra.Command{root}
		for name := range strings.SplitSeq(heading, ", ") {
			if cmd, _, err := root.Find(strings.Fields(name)[1:]); err == nil {
				commands = slices.Concat(commands, cmd.Commands(), []*cobra.Command{cmd})
			}
		}
		for _, flag := range groups("`(--[a-z-]+|-[a-z])`", section(t, page, heading)) {
			if !slices.ContainsFunc(commands, func(cmd *cobra.Command) bool { return hasFlag(cmd, flag) }) {
				t.Errorf("%s has no %s", heading, flag)
			}
		}
	}
}

func parseConfig(toml string) error {
	_, err := config.Parse(config.Sources{TOML: []config.File{{Path: "f", Data: []byte(toml)}}})
	return err
}

func TestConfigOfTheManualIsAccepted(t *testing.T) {
	pages := manualPages(t)
	for name, page := range pages {
		for _, example := range groups("(?s)```toml\n(.*?)```", page) {
			if err := parseConfig(example); err != nil {
				t.Errorf("%s: %v", name, err)
			}
		}
	}
	for heading, table := range map[string]string{
		"Top level": "", "Options": "[defaults]", "`[[target]]`": "[[target]]", "`[[lun]]`": "[[lun]]", "`[discovery]`": "[discovery]",
	} {
		for _, key := range keysOfTable(t, section(t, pages["config.md"], heading)) {
			// No key takes a date, so one that exists is refused for its value.
			if err := parseConfig(table + "\n" + key + " = 2000-01-01"); err == nil || !strings.HasPrefix(err.Error(), "f:2: "+key+": ") {
				t.Errorf("%s in %s: %v", key, heading, err)
			}
		}
	}
	for _, key := range keysOfTable(t, section(t, pages["config.md"], "Target strings")) {
		if _, _, err := config.ParseTarget(key + "=1"); err != nil && strings.Contains(err.Error(), "unknown key") {
			t.Error(err)
		}
	}
}

// jsonKeys lists those of a type, at every depth.
func jsonKeys(types ...reflect.Type) (keys []string) {
	for _, of := range types {
		switch of.Kind() {
		case reflect.Pointer, reflect.Slice, reflect.Map:
			keys = append(keys, jsonKeys(of.Elem())...)
		case reflect.Struct:
			for field := range of.Fields() {
				if field.IsExported() {
					key, _, _ := strings.Cut(field.Tag.Get("json"), ",")
					keys = append(append(keys, key), jsonKeys(field.Type)...)
				}
			}
		default:
		}
	}
	return keys
}

func wantKeys(t *testing.T, where string, shown []string, types ...reflect.Type) {
	t.Helper()
	have := jsonKeys(types...)
	for _, key := range shown {
		if !slices.Contains(have, key) {
			t.Errorf("%s shows the key %s, which %v lacks", where, key, types)
		}
	}
}

func TestJSONKeysOfTheManualExist(t *testing.T) {
	pages := manualPages(t)
	api, status := pages["api.md"], reflect.TypeFor[control.Status]()
	for heading, of := range map[string]reflect.Type{
		"Target": reflect.TypeFor[control.Target](), "Path": reflect.TypeFor[control.Path](), "LUN on a path": reflect.TypeFor[control.PathLUN](),
		"Device": reflect.TypeFor[control.Device](), "Reservation": reflect.TypeFor[control.Reservation](),
	} {
		wantKeys(t, heading, keysOfTable(t, section(t, api, heading)), of)
	}
	// Values have no underscore, so any such word is a key.
	_, ofStatus, _ := strings.Cut(api, "\n## Status\n")
	ofStatus = strings.ReplaceAll(ofStatus, "`reservation_key`", "") // The config's.
	wantKeys(t, "Status", groups("`([a-z]+_[a-z_]+)\\??`", ofStatus), status)
	wantKeys(t, "Status", groups("`([a-z_]+)\\??`", section(t, api, "Status")), status)
	for name, page := range pages {
		for _, filter := range groups(`srpd [^|\n]*--json[^|\n]*\| *jq [^'\n]*'([^']*)'`, page) {
			wantKeys(t, name, groups(`\.([a-z_]+)`, filter), status, reflect.TypeFor[control.ShowResult](), reflect.TypeFor[doctor.Report]())
		}
	}
}

func TestRoutesOfTheManualExist(t *testing.T) {
	s := startSimulation(t, "")
	methods := map[string]string{"/v1/path": "SetPath", "/v1/health": "Status"}
	rows := regexp.MustCompile("(?m)^\\| (`(?:GET|POST) [^|]*)\\|([^|]*)\\|([^|]*)\\|").FindAllStringSubmatch(manualPages(t)["api.md"], -1)
	if len(rows) == 0 {
		t.Fatal("the manual has no route")
	}
	keysIn := func(cell string) []string { // Values are in brackets.
		return groups("`([a-z_]+)\\??`", regexp.MustCompile(`\([^)]*\)`).ReplaceAllString(cell, ""))
	}
	for _, row := range rows {
		for _, route := range groups("`([^`]+)`", row[1]) {
			method, path, _ := strings.Cut(route, " ")
			request := map[string]json.RawMessage{}
			for _, key := range keysIn(row[2]) {
				request[key] = json.RawMessage("null")
			}
			body, _ := json.Marshal(request)
			w := httptest.NewRecorder()
			control.Handler(s.daemon).ServeHTTP(w, httptest.NewRequest(method, path, strings.NewReader(string(body))))
			if answer := w.Body.String(); w.Code == http.StatusMethodNotAllowed || strings.Contains(answer, "no route") || strings.Contains(answer, "bad request") {
				t.Errorf("%s with %s: %s", route, body, answer)
			}
			for call := range reflect.TypeFor[control.Service]().Methods() {
				if call.Name == methods[path] || strings.EqualFold("/v1/"+call.Name, path) {
					wantKeys(t, route, keysIn(row[3]), call.Type.Out(0))
				}
			}
		}
	}
}
