package config

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"
)

// configDir takes pairs of a name and its content, and gives the main file's path.
func configDir(t *testing.T, files ...string) string {
	dir := t.TempDir()
	if err := os.Mkdir(filepath.Join(dir, dropInDir), 0o700); err != nil {
		t.Fatal(err)
	}
	for ; len(files) > 0; files = files[2:] {
		writeTestFile(t, dir, files[0], []byte(files[1]))
	}
	return filepath.Join(dir, "srpd.toml")
}

const (
	targetA = "[[target]]\nname = 'a'\npaths = ['" + specByIP + "']\n"
	targetB = "[[target]]\nname = 'b'\npaths = ['" + specNative + "']\n"
)

func TestDropInsAddToTheMainFile(t *testing.T) {
	main := configDir(t, "srpd.toml", "[defaults]\nhold = '1h'\n[discovery]\nrules_file = 'rules'\n"+targetA, "rules", "d",
		"conf.d/b.toml", targetB+"[[lun]]\ntarget = 'b'\nnumber = 1\nalias = 'db'", "conf.d/c.TOML", "[defaults]\nread_only = true",
		"conf.d/.b.toml", "no", "conf.d/b.toml.dpkg-old", "no")
	c, err := Load(main)
	if err != nil {
		t.Fatal(err)
	}
	if len(c.Targets) != 2 || c.Targets[1].Options.Hold != time.Hour || !c.Targets[0].Options.ReadOnly {
		t.Errorf("got %+v", c.Targets)
	}
	if at := c.LUNs[LUNName{Target: "b", Number: 1}].At.String(); at != "line 4 of conf.d/b.toml" {
		t.Errorf("the table is on %s", at)
	}
	if err := os.RemoveAll(filepath.Dir(main)); err != nil {
		t.Fatal(err)
	}
	if again, err := Parse(c.Sources); err != nil || !reflect.DeepEqual(again, c) {
		t.Errorf("its sources give %+v, %v", again, err)
	}
}

func TestDropInsNeedNoMainFile(t *testing.T) {
	if c, missing, err := LoadOptional(configDir(t, "conf.d/a.toml", targetA)); err != nil || !missing || len(c.Targets) != 1 {
		t.Errorf("got %+v, %v, %v", c, missing, err)
	}
}

func TestMistakesNameTheirDropIn(t *testing.T) {
	for dropIn, want := range map[string]string{
		"[defaults]\nhlod = 1":            `conf.d/x.toml:2: unknown key "hlod"`,
		"\n[defaults":                     "conf.d/x.toml:2: not valid TOML",
		"[defaults]\nhold = '2h'":         `conf.d/x.toml:2: "hold" is already set on line 2 of srpd.toml`,
		targetA:                           `conf.d/x.toml:2: name: "a" is already used on line 4 of srpd.toml`,
		strings.Repeat(" ", maxFileBytes): "read conf.d/x.toml: the files together are larger than 8 MiB",
	} {
		main := configDir(t, "srpd.toml", "[defaults]\nhold = '1h'\n"+targetA, "conf.d/x.toml", dropIn)
		if _, err := Load(main); err == nil || !strings.HasPrefix(strings.ReplaceAll(err.Error(), filepath.Dir(main)+"/", ""), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
	main := configDir(t, "srpd.toml", "")
	if err := os.Symlink("nowhere", filepath.Join(filepath.Dir(main), "conf.d/x.toml")); err != nil {
		t.Fatal(err)
	}
	if _, err := Load(main); err == nil || errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a dangling link gives %v", err)
	}
}
