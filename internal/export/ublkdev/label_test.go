package ublkdev

import (
	"strings"
	"testing"

	"srpd/initiator"
	"srpd/internal/export/blockdev"
)

// Devices that a released daemon has made carry this.
func TestLabelsNeverChange(t *testing.T) {
	if got := labelOf("abc"); got != 0x5352_ba7816bf8f01 || !isOurs(got) || isOurs(0) {
		t.Errorf("got %#x", got)
	}
}

func TestALabelLeadsOnlyToItsOwnDisk(t *testing.T) {
	names := blockdev.NamesDir(t.TempDir())
	if _, err := names.Write(initiator.Identity{ID: "named"}, ""); err != nil {
		t.Fatal(err)
	}
	l := labels{known: []initiator.DiskID{"known"}, names: names}
	for _, id := range []initiator.DiskID{"known", "named"} {
		if got, _ := l.disk(labelOf(id)); got != id {
			t.Errorf("the label of %s leads to %s", id, got)
		}
	}
	if got, _ := l.disk(labelOf("other")); !strings.HasPrefix(string(got), "unknown-") {
		t.Errorf("a stranger's label leads to %s", got)
	}
}
