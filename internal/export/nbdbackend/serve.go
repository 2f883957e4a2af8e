package nbdbackend

import (
	"srpd/internal/engine"
	"srpd/nbd"
)

// A Conn is one client of a disk. Its methods belong to the engine's loop.
type Conn = nbd.Conn

// Serve serves a disk on a socket, as nbd.Serve does. It and ended run on the engine's loop.
func Serve(disk *engine.Disk, fd int, limitBytes int64, ended func(nbd.Ending)) *Conn {
	return nbd.Serve(disk.Loop(), fd, Backend{Disk: disk}, limitBytes, ended)
}
