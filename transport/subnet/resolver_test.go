package subnet

import (
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"srpd/transport"
	"srpd/transport/ports"
)

func TestResolverKeepsTheLastGoodRecord(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		route := Route{From: transport.NewGID(0xfe80<<48, 0x11), To: transport.NewGID(0xfe80<<48, 0x21), PKey: 0x8001, Service: 7}
		wires := make(chan *fakeWire, 1)
		r := NewResolver("")
		r.open = func(local ports.Port) (*Client, error) {
			w := &fakeWire{make(chan packet, 1), make(chan packet), make(chan struct{})}
			wires <- w
			return newClient(w, local, []transport.PKey{0xffff}, resolveTimeout)
		}

		// The administrator's part.
		type manager func(*fakeWire, packet)
		answers := func(lid LID, pkey transport.PKey, after time.Duration) manager {
			return func(w *fakeWire, p packet) {
				time.Sleep(after)
				reply := slices.Clone(p.mad)
				be.PutUint16(reply[saData+40:], uint16(lid))
				be.PutUint16(reply[saData+50:], uint16(pkey))
				w.answer(p, reply)
			}
		}
		gone := func(*fakeWire, packet) {}
		refuses := func(s status) manager {
			return func(w *fakeWire, p packet) {
				be.PutUint16(p.mad[4:], uint16(s))
				w.answer(p, p.mad)
			}
		}

		for _, step := range []struct {
			name    string
			manager manager
			lid     LID
			err     error
		}{
			{"no manager, and nothing known", gone, 0, ErrNoManager},
			{"only the kernel of its host", refuses(statusUnsupported), 0, ErrNoManager},
			{"another partition", answers(3, 0xffff, 0), 0, ErrMalformed},
			{"a slow first answer", answers(3, 0x0001, 3*time.Second), 3, nil},
			{"a new LID", answers(4, 0x8001, 0), 4, nil},
			{"no manager", gone, 4, nil},
			{"a slow answer", answers(5, 0x8001, 3*time.Second), 4, nil},
			{"serves the next attempt", gone, 5, nil},
			{"no such path", refuses(statusNoRecords), 0, ErrNoRecord},
			{"is not forgotten", gone, 0, ErrNoManager},
		} {
			over := make(chan struct{})
			go func() {
				w := <-wires
				step.manager(w, <-w.sent)
				<-w.closed
				close(over)
			}()
			record, err := r.Resolve(t.Context(), ports.Port{}, route)
			if lid := LID(be.Uint16(record[40:])); !errors.Is(err, step.err) || err == nil && lid != step.lid {
				t.Errorf("%s: LID %d, %v", step.name, lid, err)
			}
			<-over
		}
	})
}
