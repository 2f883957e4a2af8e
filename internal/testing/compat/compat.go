// Package compat lists what srpd promises to its users, and holds that against a golden list which
// may only grow. TestCompatibility in cmd/srpd runs it.
package compat

import (
	"os"
	"slices"
	"strings"
)

// A List is a file with one promise a line, sorted.
type List string

// Compare gives the promises that are no longer kept, and the entries that are not yet promised. An
// entry that has changed is one of each.
func (l List) Compare(entries []string) (broken, added []string, err error) {
	promised, err := l.read()
	if err != nil {
		return nil, nil, err
	}
	entries = sorted(entries)
	return without(promised, entries), without(entries, promised), nil
}

// Append promises entries. It never removes one.
func (l List) Append(entries []string) error {
	promised, err := l.read()
	if err != nil {
		return err
	}
	return os.WriteFile(string(l), []byte(strings.Join(sorted(append(promised, entries...)), "\n")+"\n"), 0o644)
}

func (l List) read() ([]string, error) {
	data, err := os.ReadFile(string(l))
	return sorted(strings.FieldsFunc(string(data), func(r rune) bool { return r == '\n' })), err
}

func sorted(entries []string) []string { return slices.Compact(slices.Sorted(slices.Values(entries))) }

func without(all, sortedOthers []string) []string {
	return slices.DeleteFunc(slices.Clone(all), func(entry string) bool {
		_, found := slices.BinarySearch(sortedOthers, entry)
		return found
	})
}
