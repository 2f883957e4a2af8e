package seeds

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// An edit switches a rule off, in a copy of one file of the initiator.
type edit struct{ file, old, new string }

// The shipped code has no switches, so each rule is taken out of its source, and the seeds are built anew.
func TestTwoHostsFailWithARuleSwitchedOff(t *testing.T) {
	for name, test := range map[string]struct {
		edit
		want string
	}{
		"a write is answered when it is stored":          {edit{"durable/commit.go", "case stored:", "case stored || true:"}, "wrong data"},
		"a write is sent again if the cache may be lost": {edit{"path/path.go", "p.voidedAt = p.env.LastTag", ""}, "wrong data"},
		"a loss fails every flush":                       {edit{"durable/flush.go", "!r.Own() && s.record.Lost()", "false"}, "wrong data"},
		"something must vouch for a path":                {edit{"identity/admit.go", "SamePlace: slices.Contains(m.places, placeOf(p))", "SamePlace: true"}, "wrong data"},
		"other data is a veto":                           {edit{"identity/veto.go", "len(known) < vetoAt", "true"}, "wrong data"},
		"an unknown outcome is fenced":                   {edit{"durable/store.go", "{ s.Fence.Owe(FenceAtOnce, p) }", "{}"}, "wrong data"},
		"nothing else is":                                {edit{"durable/takeover.go", "Owe(s.record.Fence(),", "Owe(FenceAtOnce,"}, "wrong reset"},
		"no reset under a reservation":                   {edit{"durable/fence.go", "if f.keys.KeptOut() {", "if false {"}, "wrong reset"},
	} {
		t.Run(name, func(t *testing.T) {
			seeds := exec.CommandContext(t.Context(), "go", "test", "-vet=off", "-overlay", test.overlay(t), ".",
				"-run", "TestSeeds/two-hosts", "-seeds", "5000", "-until", test.want)
			out, err := seeds.CombinedOutput()
			if err == nil || !strings.Contains(string(out), test.want) {
				t.Fatalf("no seed found %s: %v\n%.2000s", test.want, err, out)
			}
		})
	}
}

func (e edit) overlay(t *testing.T) string {
	must := func(err error) {
		if t.Helper(); err != nil {
			t.Fatal(err)
		}
	}
	original, err := filepath.Abs(filepath.Join("../../../initiator/internal", e.file))
	must(err)
	source, err := os.ReadFile(original)
	must(err)
	if n := strings.Count(string(source), e.old); n != 1 {
		t.Fatalf("%s has %q %d times; say where the rule now is", e.file, e.old, n)
	}
	edited, overlay := filepath.Join(t.TempDir(), "edited.go"), filepath.Join(t.TempDir(), "overlay.json")
	must(os.WriteFile(edited, []byte(strings.Replace(string(source), e.old, e.new, 1)), 0o600))
	text, err := json.Marshal(map[string]map[string]string{"Replace": {original: edited}})
	must(err)
	must(os.WriteFile(overlay, text, 0o600))
	return overlay
}
