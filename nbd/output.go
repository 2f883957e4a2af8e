package nbd

import (
	"slices"

	"golang.org/x/sys/unix"
)

type output struct {
	replies []*slot // In the order that they finished.
	sent    int     // Of the first.
	blocked bool    // Until the socket has room.
}

func (s *slot) replyBytes() int {
	if s.buffers == nil {
		return len(s.header)
	}
	return len(s.header) + s.payload
}

// write sends replies straight from the backend's buffers, until the socket is full.
func (c *Conn) write() {
	for len(c.replies) > 0 && !c.blocked {
		offered := c.gatherReplies()
		n := c.transfer(unix.SYS_SENDMSG, unix.MSG_NOSIGNAL)
		if c.closed {
			return
		}
		c.blocked, c.movedAt = n < offered, c.loop.Now()
		c.retire(max(n, 0))
	}
}

// gatherReplies lays out c.iovecs, and says how many bytes they hold.
func (c *Conn) gatherReplies() (offered int) {
	c.iovecs = c.iovecs[:0]
	skip := c.sent
	for _, s := range c.replies {
		if len(c.iovecs) >= maxIovecs {
			break
		}
		skip = c.gather(s.header, skip)
		for _, b := range s.buffers {
			skip = c.gather(b, skip)
		}
		offered += s.replyBytes()
	}
	return offered - c.sent
}

// retire frees the replies that n more bytes have completed.
func (c *Conn) retire(n int) {
	c.sent += n
	done := 0
	for ; done < len(c.replies) && c.sent >= c.replies[done].replyBytes(); done++ {
		c.sent -= c.replies[done].replyBytes()
		c.replies[done].recycle()
	}
	c.replies = slices.Delete(c.replies, 0, done)
}
