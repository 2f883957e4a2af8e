package durable_test

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"srpd/initiator/internal/durable"
)

const logBytes = 2 << 20

// A model is a disk after some writes. Nil blocks are those that a replay must leave alone.
type model [256][]byte

func (m *model) apply(w durable.Write) {
	for at := int64(0); at < w.Length; at += 4096 {
		switch block := &m[(w.Offset+at)/4096]; w.Kind {
		case durable.Data:
			*block = w.Data[at:][:4096]
		case durable.Zeroes:
			*block = make([]byte, 4096)
		case durable.Superseded:
			*block = nil
		}
	}
}

func modelOf(writes []durable.Write) (m model) {
	for _, w := range writes {
		m.apply(w)
	}
	return m
}

func TestTheNextProcessReplaysEachBlocksNewestBytes(t *testing.T) {
	for seed := range uint64(10) {
		random, file := rand.New(rand.NewPCG(seed, 0)), &durable.Heap{}
		record, _ := durable.Open(file, 4*logBytes)
		record.Seal()
		var kept []durable.Write
		for i := range 200 {
			w := durable.Write{Offset: random.Int64N(200) * 4096, Length: (1 + random.Int64N(56)) * 4096, Kind: durable.Kind(random.IntN(3))}
			if w.Kind == durable.Data {
				w.Data = bytes.Repeat([]byte{byte(i + 1), byte(w.Offset >> 12), 7}, int(w.Length))[:w.Length]
			}
			if !record.Log.Append(w) {
				t.Fatalf("seed %d: no room with %d bytes kept", seed, record.Log.Bytes())
			}
			kept = append(kept, w)
			if record.Log.FlushDue() || random.IntN(20) == 0 {
				record.Log.Forget(record.Log.Len())
				kept = nil
			}
			if random.IntN(5) == 0 {
				var found bool
				if record, found = durable.Open(file, 4*logBytes); !found {
					t.Fatalf("seed %d: the record is not found", seed)
				}
			}
			got, want := modelOf(record.Log.Newest()), modelOf(kept)
			if !slices.EqualFunc(got[:], want[:], bytes.Equal) {
				t.Fatalf("seed %d: wrong bytes after write %d", seed, i)
			}
		}
	}
}

func TestAFullLogRefusesWrites(t *testing.T) {
	record, _ := durable.Open(&durable.Heap{}, logBytes)
	w := durable.Write{Length: 4096, Data: make([]byte, 4096)}
	for record.Log.Append(w) {
	}
	if log := &record.Log; log.MemoryBytes() > logBytes || log.Bytes() < logBytes*9/10 {
		t.Errorf("%d bytes are kept in %d", log.Bytes(), log.MemoryBytes())
	}
}

func TestOnlyASealedRecordCounts(t *testing.T) {
	file := &durable.Heap{}
	for _, sealed := range []bool{false, true} {
		record, _ := durable.Open(file, logBytes)
		record.SetFence(durable.FenceAtOnce)
		record.RecordLoss("why")
		if sealed {
			record.Seal()
		}
		next, found := durable.Open(file, logBytes)
		if reason, _ := next.Loss(); found != sealed || (reason == "why") != sealed || (next.Fence() == durable.FenceAtOnce) != sealed {
			t.Errorf("sealed: %v; found: %v, with the loss %q and the fence %d", sealed, found, reason, next.Fence())
		}
	}
}
