package main

import (
	"errors"
	"flag"
	"slices"
	"strings"
	"testing"

	"srpd/internal/testing/compat"
)

var appendPromises = flag.Bool("append", false, "add new entries to the list of what srpd promises")

func TestCompatibility(t *testing.T) {
	const list = compat.List("../../internal/testing/compat/promised.txt")
	source, sourceErr := compat.Source()
	metrics, metricsErr := compat.Metrics(t.TempDir())
	broken, added, err := list.Compare(slices.Concat(source, metrics, compat.Commands(newRootCommand())))
	if err := errors.Join(sourceErr, metricsErr, err); err != nil {
		t.Fatal(err)
	}
	switch {
	case len(broken) > 0:
		t.Errorf("users rely on these, which are gone or have changed:\n%s", strings.Join(broken, "\n"))
		if len(added) > 0 {
			t.Logf("these are new:\n%s", strings.Join(added, "\n"))
		}
	case len(added) > 0 && *appendPromises:
		if err := list.Append(added); err != nil {
			t.Fatal(err)
		}
	case len(added) > 0:
		t.Errorf("these are new:\n%s\nTo promise them for good, run: go test ./cmd/srpd -run TestCompatibility -append", strings.Join(added, "\n"))
	}
}
