package compat

import (
	"os"
	"path/filepath"
	"slices"
	"testing"
)

func TestListOnlyGrows(t *testing.T) {
	list := List(filepath.Join(t.TempDir(), "list"))
	if err := os.WriteFile(string(list), []byte("changed int\ngone\nkept\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	now := []string{"new", "kept", "changed string"}
	check := func(wantAdded ...string) {
		t.Helper()
		broken, added, err := list.Compare(now)
		if err != nil || !slices.Equal(broken, []string{"changed int", "gone"}) || !slices.Equal(added, wantAdded) {
			t.Fatalf("broken %q, added %q, %v", broken, added, err)
		}
	}
	check("changed string", "new")
	if err := list.Append(now); err != nil {
		t.Fatal(err)
	}
	check()
}
