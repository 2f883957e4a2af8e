package state

import (
	"bytes"
	"errors"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/google/renameio/v2"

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

// The files in testdata are released formats: they may never be edited to make a test pass.
func TestVersion1OpensWhole(t *testing.T) {
	old := string(read(t, "testdata/v1.json"))
	s, err := open(t, []byte(old)).Load()
	if err != nil {
		t.Fatal(err)
	}
	d := s.Disks[0]
	s.Disks[0] = NewDisk(d.Info(), d.Names(), d.Export, d.Locations)
	s.Registrations = NewRegistrations(s.Keys())
	s.Targets[0].Policy = NewPolicy(s.Targets[0].Policy.Settings())
	fresh := open(t, nil)
	if err := fresh.Save(s); err != nil {
		t.Fatal(err)
	}
	want := strings.NewReplacer(`"version": 1,`, `"version": 3,`, "        \"resume_unidentified\": true,\n", "").Replace(old)
	if diff := cmp.Diff(want, string(read(t, fresh.path(fileName)))); diff != "" {
		t.Fatal(diff)
	}
}

// retired matches what version 3 has no use for. Beside "fua", "replay_at_once" meant nothing.
var retired = regexp.MustCompile(`,\s*"(resume_unidentified|replay_at_once)": true|,\s*"witnesses": \[[^]]*\]`)

func TestVersion2OpensWhole(t *testing.T) {
	old := string(read(t, "testdata/v2.json"))
	s, err := open(t, []byte(old)).Load()
	if err != nil {
		t.Fatal(err)
	}
	d := s.Disks[0]
	s.Disks[0] = NewDisk(d.Info(), d.Names(), d.Export, d.Locations)
	s.Targets[0].Policy = NewPolicy(s.Targets[0].Policy.Settings())
	fresh := open(t, nil)
	if err := fresh.Save(s); err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(retired.ReplaceAllString(strings.Replace(old, `"version": 2`, `"version": 3`, 1), ""), string(read(t, fresh.path(fileName)))); diff != "" {
		t.Fatal(diff)
	}
}

func TestReleasedUnflushedFilesOpenWhole(t *testing.T) {
	const first, second = "36001405f000000000000000000000000-8235c6cf9637", "36001405ecd0000000000000000000000-0e4fb5518340"
	nines := func(n int) []initiator.KeptWrite {
		return []initiator.KeptWrite{{Length: int64(n), Data: bytes.Repeat([]byte{9}, n)}}
	}
	for release, want := range map[string]map[initiator.DiskID]Leftovers{
		"577923c": {first: {Leftovers: initiator.Leftovers{Writes: nines(1024)}}},
		"3d1b9e1": {
			first:  {Leftovers: initiator.Leftovers{Fenced: true, Tracked: true, Writes: nines(4096)}},
			second: {Leftovers: initiator.Leftovers{Fenced: true, Tracked: true}, Lost: true},
		},
	} {
		d, sample := open(t, nil), read(t, "testdata/"+release+"/unflushed")
		var f unflushedFile
		if err := errors.Join(f.decode(sample), os.WriteFile(d.path(unflushedName), sample, 0o600)); err != nil {
			t.Fatal(err)
		}
		setClock(t, strings.TrimSpace(f.Boot), f.Uptime+time.Minute)
		got, err := d.TakeUnflushed()
		if diff := cmp.Diff(want, got.Disks, cmpopts.IgnoreFields(initiator.KeptWrite{}, "Age")); err != nil || diff != "" || got.Age != time.Minute {
			t.Errorf("%s: %v, age %v\n%s", release, err, got.Age, diff)
		}
	}
}

func TestRecordsAreOnlyEverInMemory(t *testing.T) {
	if err := Records("testdata").Prepare(false); err == nil {
		t.Skip("SKIPPED: the source is on a tmpfs")
	} else if !strings.Contains(err.Error(), "not on a tmpfs") {
		t.Fatal(err)
	}
}

func setClock(t *testing.T, boot string, up time.Duration) {
	realBoot, realUptime := bootID, uptime
	t.Cleanup(func() { bootID, uptime = realBoot, realUptime })
	bootID, uptime = func() string { return boot }, func() time.Duration { return up }
}

func TestUnflushedWritesOfAnotherBootAreForeverOld(t *testing.T) {
	d := open(t, nil)
	setClock(t, "one", time.Second)
	if err := d.SaveUnflushed(Unflushed{Disks: map[initiator.DiskID]Leftovers{"a": {}}}); err != nil {
		t.Fatal(err)
	}
	setClock(t, "two", 2*time.Second)
	if got, err := d.TakeUnflushed(); err != nil || got.Age != initiator.Forever {
		t.Fatal(got.Age, err)
	}
}

func TestMarksAreReadBackWhateverTheID(t *testing.T) {
	d := open(t, nil)
	for _, want := range []map[initiator.DiskID]Mark{
		{"a": {}, "../b.lost": {Standing: AtRisk}, "c": {Lost, "why"}},
		{"a": {Lost, "since"}, "../b.lost": {}},
		{},
	} {
		if err := d.SetMarks(want); err != nil {
			t.Fatal(err)
		}
		got, rebooted, err := (&Dir{name: d.name, marks: map[initiator.DiskID]Mark{}}).LoadMarks()
		if diff := cmp.Diff(want, got); err != nil || diff != "" || rebooted {
			t.Fatal(err, diff)
		}
	}
}

func TestLargeStateIsReadBack(t *testing.T) {
	padded := append(bytes.Repeat([]byte{' '}, 65<<20), read(t, "testdata/v1.json")...)
	if s, err := open(t, padded).Load(); err != nil || len(s.Disks) != 1 {
		t.Fatal(s, err)
	}
}

func TestBadFilesAreReportedAndLeftAlone(t *testing.T) {
	good := string(read(t, "testdata/v1.json"))
	for contents, want := range map[string]string{
		"":                                   "damaged",
		good[:300]:                           "damaged",
		good + good:                          "follows its end",
		"{}":                                 "no version",
		`{"version": 4, "targets": {"a":1}}`: "from a newer srpd",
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

func TestAFaultThatLastsReadsTheSameAndLeavesNoFile(t *testing.T) {
	d := open(t, nil)
	if err := os.MkdirAll(d.path(fileName+"/x"), 0o700); err != nil {
		t.Fatal(err)
	}
	s := State{Targets: []Target{{Name: "a"}}}
	first, second := d.Save(s), d.Save(s)
	if files, _ := os.ReadDir(d.name); first == nil || second == nil || first.Error() != second.Error() || len(files) != 1 {
		t.Errorf("got %v, then %v, and the files %v", first, second, files)
	}
}

func TestOnlyWhatAKillLeftHalfWrittenIsClearedAway(t *testing.T) {
	d := open(t, []byte("{}"))
	for _, name := range []string{fileName, unflushedName} {
		left, err := renameio.TempFile(d.name, d.path(name))
		if err != nil || left.File.Close() != nil {
			t.Fatal(err)
		}
	}
	if err := errors.Join(os.WriteFile(d.path("state.json.1"), nil, 0o600), d.Close()); err != nil {
		t.Fatal(err)
	}
	next, err := Open(d.name)
	if err != nil {
		t.Fatal(err)
	}
	if files, _ := os.ReadDir(d.name); next.Close() != nil || len(files) != 2 || !next.has(fileName) || !next.has("state.json.1") {
		t.Errorf("it left %v", files)
	}
}

func TestFolderIsLocked(t *testing.T) {
	if _, err := Open(open(t, nil).path("")); !errors.Is(err, ErrLocked) {
		t.Fatalf("got %v", err)
	}
}

func TestUnflushedWritesAreTakenOnce(t *testing.T) {
	d := open(t, nil)
	want := map[initiator.DiskID]Leftovers{"abc": {Lost: true}, "b": {Leftovers: initiator.Leftovers{Fenced: true, Tracked: true, Kept: true}}}
	if err := d.SaveUnflushed(Unflushed{Disks: want}); err != nil {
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

	if err := os.WriteFile(d.path(unflushedName), bytes.Replace(saved, []byte("abc"), []byte("abd"), 1), 0o600); err != nil {
		t.Fatal(err)
	}
	if got, err := d.TakeUnflushed(); err == nil || got.Disks != nil || d.HasUnflushed() {
		t.Fatalf("a changed byte gave %v, %v", got, err)
	}
}
