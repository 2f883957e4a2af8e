package nbdbackend

import (
	"time"

	"srpd/internal/engine"
	"srpd/nbd"
)

// A Conn is one client of a disk. Its methods belong to the engine's loop, whichever loop makes its
// socket calls.
type Conn struct {
	*nbd.Conn
}

// Serve serves a disk on a socket, as nbd.Serve does. It and ended run on the engine's loop.
func Serve(disk *engine.Disk, fd int, limitBytes int64, ended func(nbd.Ending)) *Conn {
	var unplace func()
	c := nbd.Serve(disk.Loop(), fd, Backend{Disk: disk}, limitBytes, func(e nbd.Ending) {
		unplace()
		ended(e)
	})
	unplace = disk.Place(client{c})
	return &Conn{c}
}

// A client implements engine.Client.
type client struct{ *nbd.Conn }

func (c client) TakeUsage() (socketTime time.Duration, serial bool) {
	u := c.Conn.TakeUsage()
	return u.SocketTime, 2*u.Overlapped < u.Requests
}
