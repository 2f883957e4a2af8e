package main

// fio's nbd engine makes several system calls a request, so on a small host it cannot keep a loop busy.
// This client sends its whole queue at once, which is what a loop at its limit finds in a socket.

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"strings"
	"sync"
	"time"

	"srpd/nbd"
)

const (
	nbdRequestBytes = 28
	nbdReplyBytes   = 16
	// nbdGreeting asks for the default export, with no padding; the server's side is nbdWelcomeBytes long.
	nbdGreeting     = "\x00\x00\x00\x03IHAVEOPT\x00\x00\x00\x01\x00\x00\x00\x00"
	nbdWelcomeBytes = 18 + 10
)

// sendQueues loads each of the URIs at once.
func sendQueues(w workload, length time.Duration, uris ...string) error {
	errs := make([]error, len(uris))
	var all sync.WaitGroup
	for i, uri := range uris {
		all.Go(func() { errs[i] = sendQueuesTo(w, time.Now().Add(length), uri) })
	}
	all.Wait()
	return errors.Join(errs...)
}

func sendQueuesTo(w workload, until time.Time, uri string) error {
	_, path, _ := strings.Cut(uri, "socket=")
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: path})
	if err != nil {
		return err
	}
	defer conn.Close()
	if _, err = conn.Write([]byte(nbdGreeting)); err == nil {
		_, err = io.ReadFull(conn, make([]byte, nbdWelcomeBytes))
	}
	if err = errors.Join(err, conn.SetDeadline(until.Add(time.Minute)), conn.SetWriteBuffer(w.depth*w.bytes)); err != nil {
		return err
	}

	op, requestBytes, replyBytes := nbd.OpRead, nbdRequestBytes, nbdReplyBytes+w.bytes
	if w.write {
		op, requestBytes, replyBytes = nbd.OpWrite, nbdRequestBytes+w.bytes, nbdReplyBytes
	}
	requests, replies := make([]byte, w.depth*requestBytes), make([]byte, w.depth*replyBytes)
	be := binary.BigEndian
	for time.Now().Before(until) {
		for i := range w.depth {
			h := requests[i*requestBytes:]
			be.PutUint32(h, 0x25609513)
			be.PutUint16(h[6:], uint16(op))
			be.PutUint64(h[8:], uint64(i))
			be.PutUint64(h[16:], uint64(rand.IntN(spanBytes/w.bytes)*w.bytes))
			be.PutUint32(h[24:], uint32(w.bytes))
		}
		if _, err := conn.Write(requests); err != nil {
			return err
		}
		if _, err := io.ReadFull(conn, replies); err != nil {
			return err
		}
		for i := range w.depth {
			if errno := be.Uint32(replies[i*replyBytes+4:]); errno != 0 {
				return fmt.Errorf("a request failed with %d", errno)
			}
		}
	}
	return nil
}
