package events

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"testing"
)

func TestHistoryIsBoundedAndFollowedAcrossItsFiles(t *testing.T) {
	h, padding, written := History(t.TempDir()), strings.Repeat("x", 10_000), 0
	write := func() {
		written++
		if _, err := fmt.Fprintf(h, "{\"message\": \"%d\", \"error\": %q}\nnot an event\n", written, padding); err != nil {
			t.Fatal(err)
		}
	}
	for range 300 {
		write()
	}
	first, last, enough := 0, 0, errors.New("enough")
	err := h.Read(t.Context(), true, func(e Event) error {
		n, _ := strconv.Atoi(e.Message)
		if first == 0 {
			first, last = n, n-1
		}
		if last++; n != last {
			t.Fatalf("event %d follows %d", n, last-1)
		}
		switch n {
		case 300:
			for range 40 {
				write()
			}
		case 340:
			return enough
		}
		return nil
	})
	if kept := (301 - first) * len(padding); !errors.Is(err, enough) || kept < maxFileBytes*9/10 || kept > 2*maxFileBytes {
		t.Fatalf("%v; %d bytes were kept", err, kept)
	}
}
