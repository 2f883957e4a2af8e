package blockdev

import (
	"fmt"
	"maps"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestTableIsReadAsLinuxReadsIt(t *testing.T) {
	const listed = "1 2048 104 dos 0x83\n2 4096 9000 dos 0x5\n3 16000 9000 dos 0x83\n4 20000 8 dos 0x83\n5 8192 104 dos 0x83\n"
	for blockSectors, extended := range map[int64]int64{1: 2, 8: 8} {
		want := table{1: {2048, 104}, 2: {4096, extended}, 3: {16000, 4000}, 5: {8192, 104}}
		if got := parseTable(listed, 20000, blockSectors); !maps.Equal(got, want) {
			t.Errorf("with %d sectors a block, got %v, want %v", blockSectors, got, want)
		}
	}
}

func TestOnlyPartitionsThatDifferAreTouched(t *testing.T) {
	have := table{1: {2048, 100}, 5: {8192, 100}}
	ops := map[int32]string{unix.BLKPG_ADD_PARTITION: "add", unix.BLKPG_DEL_PARTITION: "delete", unix.BLKPG_RESIZE_PARTITION: "resize"}
	for want, listed := range map[string]table{
		"":                          {1: {2048, 100}, 5: {8192, 100}},
		"add 6":                     {1: {2048, 100}, 5: {8192, 100}, 6: {9000, 100}},
		"delete 5":                  {1: {2048, 100}},
		"delete 5, resize 1, add 5": {1: {2048, 200}, 5: {8192, 50}},
		"delete 1, add 1":           {1: {2000, 100}, 5: {8192, 100}},
	} {
		var steps []string
		for _, c := range have.changesTo(listed) {
			steps = append(steps, fmt.Sprint(ops[c.op], " ", c.number))
		}
		if got := strings.Join(steps, ", "); got != want {
			t.Errorf("for %v, got %q, want %q", listed, got, want)
		}
	}
}
