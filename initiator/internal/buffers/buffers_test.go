package buffers

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

func newPool(chunks, perAccount int64) *Pool {
	return NewPool(func() time.Duration { return time.Second }, chunks*ChunkBytes, perAccount*ChunkBytes)
}

func TestBuffersNeverOverlapAndAllComeBack(t *testing.T) {
	pool, random := newPool(4, 4), rand.New(rand.NewPCG(1, 0))
	account, held := pool.NewAccount(func() {}), map[byte]Buffer{}
	release := func(mark byte) {
		if b := held[mark]; !b.None() && bytes.Count(b.Bytes(), []byte{mark}) != int(b.Len()) {
			t.Fatalf("buffer %d was overwritten", mark)
		}
		held[mark].Release()
		delete(held, mark)
	}
	for range 2000 {
		mark := byte(random.IntN(40))
		release(mark)
		if b, ok := account.Take(1 + random.Int64N(ChunkBytes>>random.IntN(8))); ok {
			held[mark] = b
			copy(b.Bytes(), bytes.Repeat([]byte{mark}, int(b.Len())))
		}
		if account.Bytes() > 4*ChunkBytes {
			t.Fatalf("%d bytes are borrowed", account.Bytes())
		}
	}
	for mark := range held {
		release(mark)
	}
	account.Shrink(0)
	if pages, borrowed := pool.Outstanding(); pages != 0 || borrowed != 0 {
		t.Errorf("%d pages and %d bytes are out", pages, borrowed)
	}
}

func TestADiskHasItsReserveWhenOthersHoldThePoolAndSeesNoneOfTheirBytes(t *testing.T) {
	pool := newPool(1, 1)
	first, second := pool.NewAccount(func() {}), pool.NewAccount(func() {})
	secret, _ := first.Take(ChunkBytes)
	copy(secret.Bytes(), "secret")
	if _, ok := second.Take(ChunkBytes); ok || !second.Short() || !pool.RanShort() {
		t.Fatal("the pool lends more than it has, or does not say that it is out")
	}
	if _, ok := second.TakeReserve(ChunkBytes); !ok {
		t.Fatal("there is no reserve")
	}
	secret.Release()
	first.Shrink(0)
	if b, ok := second.Take(ChunkBytes); !ok || slices.Max(b.Bytes()) != 0 {
		t.Error("the chunk is not lent again, or not as zeroes")
	}
}

func TestAQuarantinedBufferIsNotLentUntilItsConnectionIsDead(t *testing.T) {
	account := newPool(1, 1).NewAccount(func() {})
	b, _ := account.Take(ChunkBytes)
	b.Retain().Quarantine()
	b.Release()
	if _, ok := account.Take(ChunkBytes); ok || account.Quarantined() != ChunkBytes {
		t.Fatal("it is lent again")
	}
	b.EndQuarantine()
	if _, ok := account.Take(ChunkBytes); !ok {
		t.Error("it is never lent again")
	}
}
