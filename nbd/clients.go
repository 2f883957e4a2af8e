package nbd

import (
	"slices"

	"golang.org/x/sys/unix"
)

// Clients are the Conns of one device. A write of one that has gone runs on, and could land on what
// its successor writes. So until all such writes have ended, the others begin no request.
// The zero value is ready.
type Clients struct {
	all    []*Conn
	polled []unix.PollFd
	paused bool
}

// Add is for a Conn that has yet to read a request. It leaves when it ends.
func (g *Clients) Add(c *Conn) { g.all, c.clients = append(g.all, c), g }

func (g *Clients) remove(c *Conn) {
	if g != nil {
		g.all = slices.DeleteFunc(g.all, func(o *Conn) bool { return o == c })
	}
}

// pauses lets one that has hung up read on to its end.
func (g *Clients) pauses(c *Conn) bool { return g != nil && g.paused && !c.hungUp }

// received looks for hang-ups that came before the bytes which have just been read. Their events may come later.
func (g *Clients) received() {
	if g == nil || len(g.all) < 2 {
		return
	}
	g.polled = g.polled[:0]
	for _, c := range g.all {
		fd := int32(c.fd)
		if c.closed {
			fd = -1
		}
		g.polled = append(g.polled, unix.PollFd{Fd: fd})
	}
	_, _ = unix.Poll(g.polled, 0) // It is interrupted only if it has found nothing.
	for i, c := range g.all {
		c.hungUp = g.polled[i].Revents != 0
		g.paused = g.paused || c.goneButWriting()
	}
}

// resume follows whatever may have ended the pause.
func (g *Clients) resume() {
	if g == nil || !g.paused || slices.ContainsFunc(g.all, (*Conn).goneButWriting) {
		return
	}
	g.paused = false
	for _, c := range g.all {
		c.soon()
	}
}

func (c *Conn) goneButWriting() bool {
	if !c.closed {
		return c.hungUp // Its socket may still hold writes.
	}
	return slices.ContainsFunc(c.slots, func(s *slot) bool {
		return s.stage == running && (s.op == OpWrite || s.op == OpTrim || s.op == OpZero)
	})
}
