package subnet

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"srpd/transport"
	"srpd/transport/ports"
)

// A fakeWire lets a test play the kernel and the subnet.
type fakeWire struct {
	sent, arriving chan packet
	closed         chan struct{}
}

func (w *fakeWire) register(c class, _ bool) (agent, error) { return agent(c), nil }
func (w *fakeWire) close()                                  { close(w.closed) }

func (w *fakeWire) send(p packet, _ time.Duration, _ int) error {
	p.mad = slices.Clone(p.mad)
	w.sent <- p
	return nil
}

func (w *fakeWire) receive() (packet, error) {
	select {
	case p := <-w.arriving:
		return p, nil
	case <-w.closed:
		return packet{}, os.ErrClosed
	}
}

// answer replies to p with the header of its request and the payload of body.
func (w *fakeWire) answer(p packet, body mad) {
	reply := slices.Clone(body)
	copy(reply, p.mad[:headerBytes])
	reply[3] = byte(p.mad.method().response())
	be.PutUint32(reply[8:], 0xdeadbeef) // The kernel's half of the transaction ID.
	w.arriving <- packet{mad: reply}
}

func withClient(t *testing.T, test func(*testing.T, *Client, *fakeWire)) {
	synctest.Test(t, func(t *testing.T) {
		w := &fakeWire{make(chan packet, 1000), make(chan packet), make(chan struct{})}
		c, err := newClient(w, ports.Port{LID: 2, SMLID: 1, SMSL: 3}, []transport.PKey{0x8001, 0x8000, 0x7fff, 0xffff, 0, 0x8001}, time.Second)
		if err != nil {
			t.Fatal(err)
		}
		defer c.Close()
		test(t, c, w)
	})
}

func TestRepliesFindTheirCallersInAnyOrder(t *testing.T) {
	withClient(t, func(t *testing.T, c *Client, w *fakeWire) {
		const calls = 200
		var callers sync.WaitGroup
		for slot := range Slot(calls) {
			callers.Go(func() {
				ioc, err := c.Controller(t.Context(), Path{LID: 9, PKey: 0x7fff, sl: 5}, slot)
				if err != nil || ioc.Services != int(slot) {
					t.Errorf("slot %d got %+v, %v", slot, ioc, err)
				}
			})
		}
		var requests []packet
		for range calls {
			requests = append(requests, <-w.sent)
		}
		w.arriving <- packet{mad: mad{1, 2, 3}}
		for _, p := range slices.Backward(requests) {
			if p.agent != agent(classDM) || p.lid != 9 || p.pkeyIndex != 2 || p.sl != 5 || p.qp != 1 {
				t.Fatalf("sent %+v", p)
			}
			body := slices.Clone(sampleProfile)
			body[dmData+54] = p.mad[23]
			w.answer(p, body)
			w.answer(p, sampleProfile) // A duplicate is nobody's.
		}
		callers.Wait()
	})
}

func TestAdministratorIsNotFlooded(t *testing.T) {
	withClient(t, func(t *testing.T, c *Client, w *fakeWire) {
		if got := c.Partitions(); !slices.Equal(got, []transport.PKey{0x8001, 0x7fff, 0xffff}) {
			t.Errorf("partitions %v", got)
		}
		var callers sync.WaitGroup
		for range 3 * saWindow {
			callers.Go(func() {
				if _, err := c.PathTo(t.Context(), 9, 0x8001); err != nil {
					t.Error(err)
				}
			})
		}
		synctest.Wait()
		if len(w.sent) != saWindow {
			t.Errorf("%d requests at once", len(w.sent))
		}
		for range 3 * saWindow {
			p := <-w.sent
			if p.lid != 1 || p.sl != 3 || p.pkeyIndex != 3 {
				t.Fatalf("sent %+v", p)
			}
			w.answer(p, samplePath)
		}
		callers.Wait()
	})
}

func TestEveryRequestEnds(t *testing.T) {
	withClient(t, func(t *testing.T, c *Client, w *fakeWire) {
		to := Path{LID: 9, PKey: 0xffff}
		go func() { p := <-w.sent; p.timedOut = true; w.arriving <- p }()
		if _, err := c.Slots(t.Context(), to); !errors.Is(err, ErrTimeout) {
			t.Errorf("the kernel's timeout: %v", err)
		}
		if _, err := c.Slots(t.Context(), to); !errors.Is(err, ErrTimeout) {
			t.Errorf("no word from the kernel: %v", err)
		}
		if _, err := c.IOPorts(t.Context()); !errors.Is(err, ErrNoManager) {
			t.Errorf("a silent administrator: %v", err)
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		if _, err := c.Slots(ctx, to); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("a cancelled request: %v", err)
		}
		if len(c.waiting) != 0 {
			t.Errorf("%d requests are left", len(c.waiting))
		}
	})
}

func TestReportsAreAcknowledged(t *testing.T) {
	withClient(t, func(t *testing.T, c *Client, w *fakeWire) {
		go func() {
			for range 3 {
				w.answer(<-w.sent, make(mad, madBytes))
			}
		}()
		var heard []Notice
		if err := c.Subscribe(t.Context(), func(n Notice) { heard = append(heard, n) }); err != nil {
			t.Fatal(err)
		}
		for _, report := range []mad{sampleNotice, sampleNotice[:30]} {
			w.arriving <- packet{agent: 7, lid: 1, qp: 1, pkeyIndex: 2, mad: report}
			if p := <-w.sent; p.mad[3] != 0x86 || len(p.mad) != madBytes || p.agent != 7 || p.lid != 1 || p.pkeyIndex != 2 {
				t.Errorf("acknowledged with %+v", p)
			}
		}
		synctest.Wait()
		if !slices.Equal(heard, []Notice{{Trap: TrapCapabilities, LID: 9, IOPort: true}}) {
			t.Errorf("heard %+v", heard)
		}
	})
}
