package state

import (
	"bytes"
	"errors"
	"os"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"srpd/initiator"
)

func open(t *testing.T, contents []byte) *Dir {
	t.Helper()
	d, err := Open(t.TempDir())
	if err == nil && contents != nil {
		err = os.WriteFile(d.path(fileName), contents, 0o600)
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = d.Close() })
	return d
}

func read(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return data
}

// The file in testdata is a released format: it may never be edited to make this pass.
func TestVersion1OpensWhole(t *testing.T) {
	want := read(t, "testdata/v1.json")
	s, err := open(t, want).Load()
	if err != nil {
		t.Fatal(err)
	}
	s.Disks[0] = NewDisk(s.Disks[0].Info(), s.Disks[0].Homes)
	s.Targets[0].Policy = NewPolicy(s.Targets[0].Policy.Settings())
	fresh := open(t, nil)
	if err := fresh.Save(s); err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(string(want), string(read(t, fresh.path(fileName)))); diff != "" {
		t.Fatal(diff)
	}
}

func TestBadFilesAreReportedAndLeftAlone(t *testing.T) {
	good := string(read(t, "testdata/v1.json"))
	for contents, want := range map[string]string{
		"":                                   "damaged",
		good[:300]:                           "damaged",
		good + good:                          "follows its end",
		"{}":                                 "no version",
		`{"version": 2, "targets": {"a":1}}`: "from a newer srpd",
		strings.Replace(good, `"homes"`, `"hones"`, 1): "hones",
		strings.Replace(good, "dest=", "dets=", 1):     "dets",
		strings.Replace(good, `"login"`, `"logon"`, 1): "logon",
		strings.Replace(good, ": 512", ": 0", 1):       "blocks of 0",
		strings.Replace(good, `"store/1",`, `"",`, 1):  "empty or repeated",
		strings.Replace(good, `"socket"`, `"sock"`, 1): "sock",
	} {
		d := open(t, []byte(contents))
		if _, err := d.Load(); err == nil || !strings.Contains(err.Error(), want) || string(read(t, d.path(fileName))) != contents {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestFolderIsLocked(t *testing.T) {
	if _, err := Open(open(t, nil).path("")); !errors.Is(err, ErrLocked) {
		t.Fatalf("got %v", err)
	}
}

func TestUnflushedWritesAreTakenOnce(t *testing.T) {
	d := open(t, nil)
	want := map[initiator.DiskID]initiator.Leftovers{
		"a": {Writes: []initiator.KeptWrite{{Offset: 512, Length: 3, Data: []byte{1, 2, 3}}, {Offset: 4096, Length: 1 << 30}}},
		"b": {Lost: true},
	}
	if err := d.SaveUnflushed(want); err != nil {
		t.Fatal(err)
	}
	saved := read(t, d.path(unflushedName))
	got, err := d.TakeUnflushed()
	if diff := cmp.Diff(want, got.Disks); err != nil || diff != "" || got.Age == initiator.Forever {
		t.Fatal(err, diff, got.Age)
	}
	if again, err := d.TakeUnflushed(); err != nil || again.Disks != nil {
		t.Fatal(again, err)
	}

	if err := os.WriteFile(d.path(unflushedName), bytes.Replace(saved, []byte{1, 2, 3}, []byte{1, 2, 4}, 1), 0o600); err != nil {
		t.Fatal(err)
	}
	if got, err := d.TakeUnflushed(); err == nil || got.Disks != nil || d.HasUnflushed() {
		t.Fatalf("a changed byte gave %v, %v", got, err)
	}
}
