package blockdev

import (
	"fmt"
	"testing"
)

func TestOnlyPartitionsThatDifferAreTouched(t *testing.T) {
	const have = "1 2048 100\n2 4096 2\n5 8192 100\n"
	for listed, want := range map[string]string{
		"1 2048 100\n2 4096 9000\n5 8192 100\n":             "[]",
		"1 2048 100\n2 4096 9000\n5 8192 100\n6 9000 100\n": "[[--add]]",
		"1 2048 100\n2 4096 9000\n":                         "[[--delete --nr 5]]",
		"1 2048 200\n2 4096 9000\n5 8192 50\n":              "[[--delete --nr 5] [--update --nr 1] [--add]]",
		"1 2000 100\n2 4096 9000\n5 8192 100\n":             "[[--delete --nr 1] [--add]]",
	} {
		if got := fmt.Sprint(parseTable(have).changesTo(parseTable(listed))); got != want {
			t.Errorf("for\n%sgot %s, want %s", listed, got, want)
		}
	}
}
