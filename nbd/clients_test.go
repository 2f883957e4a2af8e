package nbd

import (
	"testing"

	"golang.org/x/sys/unix"
)

// withRival gives a rig whose backend holds requests, and the socket of a second client.
func withRival(t *testing.T) (r *rig, rival int) {
	r = newRig(t, 4096, MaxPayloadBytes)
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	r.loop.Call(func() {
		clients := &Clients{}
		clients.Add(r.conn)
		clients.Add(Serve(r.loop, fds[0], r.memory, MaxPayloadBytes, func(Ending) {}))
		r.hold = true
	})
	return r, fds[1]
}

func (r *rig) sendOn(fd int, request []byte) {
	if _, err := unix.Write(fd, request); err != nil {
		r.Error(err)
	}
}

func TestNothingStartsUntilTheWritesOfAClientThatHasGoneHaveEnded(t *testing.T) {
	requests := map[Op][]byte{
		OpWrite: append(header(OpWrite, 0, 9, 0, 512), noise(1, 512)...),
		OpTrim:  header(OpTrim, 0, 9, 0, 512),
		OpZero:  header(OpZero, 0, 9, 0, 512),
	}
	for op, old := range requests {
		for _, unread := range []bool{false, true} {
			r, rival := withRival(t)
			if !unread {
				r.sendOn(rival, old)
				r.until(func() bool { return len(r.started) == 1 })
			}
			newer := noise(2, 512)
			r.loop.Call(func() {
				r.send(header(OpWrite, 0, 1, 0, 512)[:1]) // So that its event comes before the hang-up's.
				if unread {
					r.sendOn(rival, old)
				}
				closeFD(rival)
				r.send(header(OpWrite, 0, 1, 0, 512)[1:], newer)
			})
			r.until(func() bool { return len(r.started) > 0 && r.conn.end > 0 && r.conn.clients.all[1].closed })
			r.loop.Call(func() {
				if len(r.started) != 1 {
					t.Errorf("op %d, unread %v: %d requests run together", op, unread, len(r.started))
				}
				r.hold = false
				for _, request := range r.started {
					request.finish()
				}
			})
			r.want(1, OK, nil)
			r.send(header(OpRead, 0, 2, 0, 512))
			r.want(2, OK, newer)
		}
	}
}

func TestTheReadOfAClientThatHasGoneHoldsUpNobody(t *testing.T) {
	r, rival := withRival(t)
	r.sendOn(rival, header(OpRead, 0, 9, 0, 512))
	r.until(func() bool { return len(r.started) == 1 })
	r.loop.Call(func() {
		r.hold = false
		closeFD(rival)
		r.send(header(OpZero, 0, 1, 0, 512))
	})
	r.want(1, OK, nil)
	r.loop.Call(r.started[0].finish)
	r.until(func() bool { return len(r.conn.clients.all) == 1 })
}
