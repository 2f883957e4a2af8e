package nbd

// Taking a request off the socket frees the kernel's send buffer, which wakes the driver's receiver
// with nothing to receive. At depth 1 that is two context switches a request. So requests that come
// one at a time are only peeked at, and a later read takes many of them off at once, to be thrown away.
//
// Peeked bytes keep the socket readable, so meanwhile it is watched for new bytes only. That is
// sound only while every event leaves nothing unseen; whatever might do otherwise calls stop.

import "golang.org/x/sys/unix"

const (
	// peekAfter lone requests in a row show that the client waits for each.
	peekAfter = 8
	// Each peek walks over those before it.
	maxPeeks = 32
	// A peeked payload is copied twice.
	peekWriteBytes = 4096
	maxStaleBytes  = 64 << 10
)

// bin takes the stale bytes of every socket. Nothing reads it.
var bin [maxStaleBytes + peekWriteBytes + stagingBytes]byte

type peeker struct {
	allowed bool
	lone    int // Requests in a row that came with no other in hand, up to peekAfter.
	peeks   int // Since the last read.
	bytes   int // Seen by those peeks, and still at the head of the socket.
}

// setUp allows peeks if the socket has a peek offset, as a kernel device's has. Any other client might
// have too small a buffer for what is left in it.
func (p *peeker) setUp(fd int) {
	if offset, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PEEK_OFF); err == nil && offset == 0 {
		p.allowed = true
	}
}

func (p *peeker) note(lone bool) {
	if p.lone = min(p.lone+1, peekAfter); !lone {
		p.stop()
	}
}

func (p *peeker) stop()    { p.lone = 0 }
func (p *peeker) on() bool { return p.allowed && p.lone == peekAfter }

func (p *peeker) next() bool { return p.on() && p.peeks < maxPeeks && p.bytes < maxStaleBytes }

// stale is where the next call must put the bytes that have been seen already.
func (p *peeker) stale() []byte {
	if p.next() {
		return nil
	}
	return bin[:p.bytes]
}

// taken notes that n bytes have left the socket, and says how many of them are new.
func (p *peeker) taken(n int) int {
	stale := min(n, p.bytes)
	p.peeks, p.bytes = 0, p.bytes-stale
	return n - stale
}

// receive fills c.iovecs, which begin with c.peek.stale() and have room for so many bytes after it.
// It returns the number of new bytes: 0 at the end of the stream, and -1 if there are none yet.
func (c *Conn) receive(room int) (n int) {
	p := &c.peek
	if p.next() {
		n = c.transfer(unix.SYS_RECVMSG, unix.MSG_PEEK)
		p.peeks++
		p.bytes += max(n, 0)
	} else if n = c.transfer(unix.SYS_RECVMSG, 0); n > 0 {
		if n = p.taken(n); n == 0 {
			n = -1
		}
	}
	if n == room {
		p.stop()
	}
	return n
}
