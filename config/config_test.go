package config

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"time"

	"srpd/initiator"
)

const wholeFile = `metrics_listen = "127.0.0.1:9717"
socket_group = "kvm"
buffer_bytes = "1.5 GiB"
io_threads = 3
log_level = "debug"

[[target]]
name = "array"
paths = [
  "` + specByIP + `",
  "` + specNative + `,comp_vector=2",
]
hold = "forever"
command_timeout = "1min"
path_timeout = "500ms"
fence = "none"
unflushed_writes = "fua"
path_policy = "failover"
read_only = false

luns = [7, "2-3", 0x2]
export = "socket"

[[target]]
name = "plain"
paths = "id_ext=1,ioc_guid=1,dest=192.0.2.2:1"

[defaults]
hold = "90s"
read_only = true
luns = [0]

[discovery]
auto_login = true
interval = "5s"
`

func decode(file string, data []byte) (*Config, error) {
	return decodeFiles([]File{{file, data}}, readRules)
}

func mustTarget(t *testing.T, spec string) initiator.Target {
	t.Helper()
	target, _, err := ParseTarget(spec)
	if err != nil {
		t.Fatal(err)
	}
	return target
}

func TestEveryKey(t *testing.T) {
	defaults := Default().Defaults
	defaults.Hold, defaults.ReadOnly, defaults.LUNs = 90*time.Second, true, []initiator.LUN{0}
	want := &Config{
		MetricsListen: "127.0.0.1:9717", SocketGroup: "kvm", BufferBytes: 3 << 29, IOThreads: 3, LogLevel: "debug",
		Defaults:  defaults,
		Discovery: Discovery{AutoLogin: true, Interval: 5 * time.Second},
		Targets: []Target{
			{"array", []initiator.Target{mustTarget(t, specByIP), mustTarget(t, specNative)}, Options{initiator.Settings{
				Hold: initiator.Forever, CommandTimeout: time.Minute, PathTimeout: 500 * time.Millisecond,
				Fence: initiator.FenceNone, Unflushed: initiator.UnflushedFUA, PathPolicy: initiator.Failover,
				LUNs: []initiator.LUN{2, 3, 7},
			}, ExportSocket, 0}},
			{"plain", []initiator.Target{mustTarget(t, "id_ext=1,ioc_guid=1,dest=192.0.2.2:1")}, defaults},
		},
		Notes: []string{"f:11: comp_vector is ignored: one thread serves every channel"},
	}
	for name, file := range map[string]string{
		"plain":            wholeFile,
		"saved on Windows": "\ufeff" + strings.ReplaceAll(wholeFile, "\n", "\r\n"),
		"UTF-16":           "\xff\xfe" + strings.Join(strings.Split(wholeFile, ""), "\x00") + "\x00",
		"no last newline":  strings.TrimSpace(wholeFile),
	} {
		got, err := decode("f", []byte(file))
		if err != nil {
			t.Fatal(err)
		}
		if line := got.Lines[OptionName{Key: "read_only"}].Line; line == 0 || !strings.Contains(strings.Split(wholeFile, "\n")[line-1], "read_only") {
			t.Errorf("%s: read_only is not on line %d", name, line)
		}
		if got.Lines, got.Sources = nil, (Sources{}); !reflect.DeepEqual(got, want) {
			t.Errorf("%s:\ngot  %+v\nwant %+v", name, got, want)
		}
	}
}

func TestInlineTablesAndDottedKeys(t *testing.T) {
	c, err := decode("f", []byte(`defaults.luns = [1]
target = [{name = "a", paths = ["`+specByIP+`"], luns = []}]`))
	if err != nil || len(c.Defaults.LUNs) != 1 || len(c.Targets) != 1 || len(c.Targets[0].Options.LUNs) != 0 {
		t.Errorf("got %+v, %v", c, err)
	}
}

func TestMistakesGiveLineAndRemedy(t *testing.T) {
	const target = "[[target]]\nname = 'a'\npaths = ['" + specByIP + "']\n"
	for file, want := range map[string]string{
		"[defaults]\nhlod = '1s'":              `f:2: unknown key "hlod"; the nearest valid key is hold`,
		"[defaults]\nreadonly = true":          "f:2: .* nearest valid key is read_only",
		"\n[[targets]]":                        "f:2: .* nearest valid key is target",
		"[[target]]\nname='a'\npath=['x']":     "f:3: .* nearest valid key is paths",
		"hold = '1s'":                          `f:1: hold belongs under \[defaults\] or \[\[target\]\]`,
		"[defaults]\nlog_level = 'warn'":       "f:2: log_level belongs at the top of the file.*",
		"[target]\nname = 'a'":                 "f:1: target: .* in double brackets",
		"[[defaults]]":                         `f:1: defaults: want a table .*`,
		target + "id_ext = 0xf200c0ffee000010": `f:4: id_ext belongs inside .* paths = \["id_ext=0xf200c0ffee000010,..."\]`,
		"[[target]]\nname = 0xf200c0ffee0000":  `f:2: name: .* in quotes, as "0xf200c0ffee0000"`,
		"[[target]]\npaths = [\n0x10]":         "f:3: paths: want target strings in quotes.*",
		"[[target]]\npaths = [\n\n'id_ext=z']": `f:4: paths: id_ext: "z" is not a GUID.*`,
		"[[target]]\nname = 'a'":               "f:1: paths is missing.*",
		"\n[[target]]":                         "f:2: name is missing.*",
		"[[target]]\nname = '../a'":            "f:2: name: .*",
		target + "[[target]]\nname = 'a'":      `f:5: name: "a" is already used on line 2.*`,
		target + "[[target]]\nname = 'b'\npaths = ['" + specByIP + ",queue_size=4']": "f:6: paths: this path is already on line 3.*",

		"[defaults]\nhold = 600":               `f:2: hold: 600 has no unit: for seconds, write "600s".*`,
		"[defaults]\nhold = '0s'":              `f:2: hold: .* write "forever"`,
		"[defaults]\nhold = 10m":               `f:2: not valid TOML at "hold = 10m".* go in quotes.*`,
		"[defaults]\nhold = “10m”":             `f:2: .* use plain quotes.*`,
		"[defaults]\nhold='1s'\nhold='2s'":     `f:3: "hold" is already set on line 2`,
		"[defaults]\npath_timeout = 'forever'": "f:2: path_timeout: want a duration.*",
		"[defaults]\nfence = true":             `f:2: fence: want one of "lun-reset", "none", not true`,
		"[defaults]\nread_only = 'yes'":        `f:2: read_only: want true or false.*`,
		"[defaults]\nluns = [-1]":              "f:2: luns: want LUN numbers.*",
		"[defaults]\nluns = ['0-4096']":        "f:2: luns: more than 4096 LUNs",
		"[defaults]\n\"\\u001b[2J\" = 1":       `f:2: unknown key "\\x1b\[2J".*`,
		"io_threads = 0":                       `f:1: io_threads: want "auto" or a number from 1 to 64, not 0`,
		"buffer_bytes = 512":                   `f:1: buffer_bytes: 512 is not between "128MiB" and "1TiB"`,
		"metrics_listen = 9717":                "f:1: metrics_listen: want an address and a port.*",
		"[discovery]\nrules = ['d',\n'x']":     "f:3: rules: .*",
		"[[lun]]\ntarget = 'a'\nlun = 0":       "f:3: lun .* write number",
		"[[lun]]\ntarget = 'a'\nluns = [0]":    "f:3: luns: .* write number",
		"[[lun]]\nname = 'db'":                 "f:2: name .* write alias .*",
		target + "lun = [0]":                   "f:4: lun .* write luns",
		target + "target = 'b'":                "f:4: target .* write name",
		"[defaults]\rhold = '1s'":              "f:1: .* not CR alone",
		"\n[defaults":                          "f:2: not valid TOML.*",
		"defaults = {}\ndefaults.hold = '1s'":  "f:2: toml: .*",
		"[[target]]\nx = 1\n[defaults]\ny = 1": "f:2: .*\nf:4: .*",
	} {
		if _, err := decode("f", []byte(file)); err == nil || !regexp.MustCompile("^"+want+"$").MatchString(err.Error()) {
			t.Errorf("%q:\ngot  %v\nwant %s", file, err, want)
		}
	}
}

func generatedFile(targets, paths int) []byte {
	var b []byte
	for i := range targets {
		b = fmt.Appendf(b, "[[target]]\nname = 't%d'\npaths = [\n", i)
		for j := range paths {
			b = fmt.Appendf(b, "'%s,initiator_ext=%08x%08x',\n", specNative, i, j)
		}
		b = append(b, "]\n"...)
	}
	return b
}

func writeTestFile(t *testing.T, dir, name string, data []byte) string {
	t.Helper()
	path := filepath.Join(dir, name)
	if err := os.WriteFile(path, data, 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestFileLimits(t *testing.T) {
	dir := t.TempDir()
	c, err := Load(writeTestFile(t, dir, "f", generatedFile(MaxTargets, MaxPaths)))
	if err != nil || len(c.Targets) != MaxTargets {
		t.Fatalf("the largest allowed file: %v", err)
	}
	for want, file := range map[string][]byte{
		"more than 1024 targets": generatedFile(MaxTargets+1, 1),
		"more than 16 paths":     generatedFile(1, MaxPaths+1),
		"larger than 8 MiB":      make([]byte, maxFileBytes+1),
		"and more mistakes":      []byte(strings.Repeat("[[target]]\nx=1\n", 50)),
		"not valid TOML":         []byte("a=" + strings.Repeat("[", 4<<20)),
		"unknown key":            []byte(strings.Repeat("a.", 1000) + "a=1"),
	} {
		if _, err := Load(writeTestFile(t, dir, "f", file)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestOnlyAMissingConfigFileIsErrNotExist(t *testing.T) {
	dir := t.TempDir()
	if _, err := Load(filepath.Join(dir, "none")); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("missing file: %v", err)
	}
	_, err := Load(writeTestFile(t, dir, "f", []byte("[discovery]\nrules_file = 'none'")))
	if err == nil || errors.Is(err, fs.ErrNotExist) || !strings.Contains(err.Error(), ":2: rules_file: ") {
		t.Errorf("missing rules file: %v", err)
	}
}

func TestRulesFileFollowsInlineRules(t *testing.T) {
	dir := t.TempDir()
	writeTestFile(t, dir, "srp_daemon.conf", []byte("d\n"))
	split, err := Load(writeTestFile(t, dir, "f", []byte("[discovery]\nrules_file = 'srp_daemon.conf'\nrules = ['a pkey=8001']")))
	if err != nil {
		t.Fatal(err)
	}
	inline, err := decode("f", []byte("[discovery]\nrules = ['a pkey=8001', 'd']"))
	if err != nil || !reflect.DeepEqual(split.Discovery, inline.Discovery) {
		t.Errorf("got %+v, want %+v, %v", split.Discovery, inline, err)
	}
	if len(split.Notes) != 1 || !strings.Contains(split.Notes[0], "until auto_login = true") {
		t.Errorf("notes are %q", split.Notes)
	}
}

func TestShippedExampleChangesNothing(t *testing.T) {
	const path = "../deploy/srpd.toml"
	shipped, err := Load(path)
	if err != nil {
		t.Fatal(err)
	}
	shipped.Sources = Sources{}
	if !reflect.DeepEqual(shipped, Default()) {
		t.Fatalf("got %+v", shipped)
	}
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	// A setting is commented out with no space after the mark.
	data = regexp.MustCompile(`(?m)^#([^ \n]|  )`).ReplaceAll(data, []byte("$1"))
	c, err := decode(path, data)
	if err != nil {
		t.Fatalf("with its settings switched on: %v", err)
	}
	if len(c.Targets) != 1 || !reflect.DeepEqual(c.Defaults, Default().Defaults) {
		t.Errorf("the example's [defaults] are not the defaults: %+v", c)
	}
}

func FuzzDecode(f *testing.F) {
	f.Add([]byte(wholeFile))
	f.Add([]byte("target = [{name = 'a'}, 1, []]\n[a.b]\n[[a.c]]\nd.e = 1979-05-27"))
	f.Fuzz(func(t *testing.T, data []byte) {
		if strings.Contains(string(data), "file") {
			t.Skip("would read other files")
		}
		c, err := decode("f", data)
		if err != nil {
			if !regexp.MustCompile(`^f:\d+: `).MatchString(err.Error()) {
				t.Fatalf("no place in %q", err)
			}
			return
		}
		for _, target := range c.Targets {
			if CheckName(target.Name) != nil || len(target.Paths) == 0 || target.Options.Hold <= 0 {
				t.Fatalf("accepted %+v", target)
			}
		}
	})
}
