package nbd

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
)

// newDeviceRig serves the kind of socket that a kernel device gets.
func newDeviceRig(t *testing.T, size int) *rig {
	ours, theirs, err := socketPair()
	if err != nil {
		t.Fatal(err)
	}
	return newRigOn(t, [2]int{ours, theirs}, size, MaxPayloadBytes)
}

// startPeeking sends lone requests until one has been left in the socket.
func (r *rig) startPeeking() {
	r.Helper()
	for range 4 * peekAfter {
		r.send(header(OpFlush, 0, 0, 0, 0))
		r.want(0, OK, nil)
		peeking := false
		if r.loop.Call(func() { peeking = r.conn.peek.on() && r.conn.peek.bytes > 0 }); peeking {
			return
		}
	}
	r.Fatal("lone requests were not peeked at")
}

func TestPeekedBytesAreServedExactlyOnce(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	model := make([]byte, 1<<20)
	r := newDeviceRig(t, len(model))
	cookie := uint64(0)
	// exchange sends n requests at once, cut at random, and checks their replies.
	exchange := func(n, maxBytes int) {
		var stream []byte
		replies := make([][]byte, n)
		for i := range replies {
			length := 1 + random.IntN(maxBytes)
			at := random.IntN(len(model) - length)
			if random.IntN(2) == 0 {
				replies[i] = slices.Clone(model[at:][:length])
				stream = append(stream, header(OpRead, 0, cookie+uint64(i), uint64(at), length)...)
			} else {
				copy(model[at:], noise(byte(random.Int()), length))
				stream = slices.Concat(stream, header(OpWrite, 0, cookie+uint64(i), uint64(at), length), model[at:][:length])
			}
		}
		sent := make(chan struct{})
		cut := random.IntN(len(stream))
		go func() { r.send(stream[:cut]); r.send(stream[cut:]); close(sent) }()
		for _, data := range replies {
			r.want(cookie, OK, data)
			cookie++
		}
		<-sent
	}
	for range 100 {
		r.startPeeking()
		for range random.IntN(3 * maxPeeks) {
			exchange(1, peekWriteBytes)
		}
		exchange(1+random.IntN(1<<random.IntN(7)), 1<<random.IntN(19))
	}
	r.send(header(OpRead, 0, cookie, 0, len(model)))
	r.want(cookie, OK, model)
}

// Nothing more arrives after these bytes, so no later event can make up for a lost one.
func TestPeekingMissesNothingThatCameTogether(t *testing.T) {
	t.Run("a hang-up", func(t *testing.T) {
		r := newDeviceRig(t, 512)
		r.startPeeking()
		r.loop.Call(func() {
			r.hold = true
			r.send(header(OpFlush, 0, 1, 0, 0))
			_ = r.client.Close()
		})
		r.until(func() bool { return r.conn.closed })
		r.loop.Call(func() {
			for _, request := range r.started {
				request.finish()
			}
		})
		if e := <-r.ended; !errors.Is(e.Err, ErrHungUp) {
			t.Errorf("ended with %+v", e)
		}
	})
	t.Run("more than one read takes", func(t *testing.T) {
		data := noise(5, stagingBytes+20_000)
		r := newDeviceRig(t, len(data))
		r.startPeeking()
		r.loop.Call(func() { r.send(header(OpWrite, 0, 1, 0, len(data)), data, header(OpRead, 0, 2, 0, len(data))) })
		r.want(1, OK, nil)
		r.want(2, OK, data)
	})
	t.Run("a payload that waits for buffers", func(t *testing.T) {
		data := noise(6, 512)
		r := newDeviceRig(t, len(data))
		r.startPeeking()
		r.loop.Call(func() { r.starve = true })
		r.send(header(OpWrite, 0, 1, 0, len(data)))
		r.until(func() bool { return len(r.starved) == 1 })
		r.send(data, header(OpRead, 0, 2, 0, len(data)))
		r.loop.Call(func() { r.starve = false; r.starved[0].waiter.Ready() })
		r.want(1, OK, nil)
		r.want(2, OK, data)
	})
}
