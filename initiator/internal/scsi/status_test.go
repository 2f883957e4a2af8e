package scsi

import (
	"fmt"
	"testing"
)

func TestLBAStatusIsBelievedOnlyAsFarAsItIsInOrder(t *testing.T) {
	type descriptor struct {
		lba    uint64
		blocks uint32
		status byte
	}
	for want, descriptors := range map[string][]descriptor{
		"[{5 true} {15 false}]": {{90, 15, 1}, {105, 100, 0}, {205, 5, 1}},
		"[{5 false} {5 false}]": {{100, 5, 2}, {105, 5, 4}}, // Anchored, and unknown.
		"[{5 true}]":            {{100, 5, 1}, {106, 5, 1}},
		"[{6 true}]":            {{100, 6, 1}, {104, 9, 1}},
		"[{7 true}]":            {{100, 7, 1}, {107, 0, 1}},
		"[]":                    {{101, 5, 1}},
	} {
		data := be.AppendUint64(nil, uint64(4+16*len(descriptors))<<32)
		for _, d := range descriptors {
			data = append(be.AppendUint32(be.AppendUint64(data, d.lba), d.blocks), d.status, 0, 0, 0)
		}
		if got := fmt.Sprint(ParseLBAStatus(data, 100, 20)); got != want {
			t.Errorf("%v gives %s, want %s", descriptors, got, want)
		}
		for n := range data {
			if runs := ParseLBAStatus(data[:n], 100, 20); len(runs) > max(n-8, 0)/16 {
				t.Errorf("%d bytes give %v", n, runs)
			}
		}
	}
}
