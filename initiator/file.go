package initiator

// The blocking face of the package, for programs that use a LUN like a file. These methods may be
// called from any goroutines but the loop's, for as long as the loop runs.

import (
	"context"
	"fmt"
	"io"

	"srpd/initiator/internal/buffers"
)

// Open logs in and returns the session with its disks, in LUN order. A failure leaves nothing
// behind; after a success the session reconnects until it is closed.
func (in *Initiator) Open(ctx context.Context, t Target, settings Settings) (*Session, []*Disk, error) {
	var s *Session
	var disks []*Disk
	outcome := make(chan error, 1)
	in.env.Sched.Post(func() {
		s = in.Connect(t, settings)
		s.AwaitLogin(func(err error) {
			if err != nil {
				s.Close(func() { outcome <- err })
				return
			}
			disks = s.disks()
			outcome <- nil
		})
	})
	var err error
	select {
	case err = <-outcome:
		if err == nil {
			return s, disks, nil
		}
	case <-ctx.Done():
		err = ctx.Err()
		in.env.Sched.Post(func() {
			for _, d := range s.disks() {
				if len(d.g.Paths) == 1 {
					d.Close()
				}
			}
			s.Close(func() {})
		})
	}
	return nil, nil, fmt.Errorf("log in to %s: %w", t.Address, err)
}

// Size returns the disk's size in bytes.
func (d *Disk) Size() (int64, error) {
	info, closed := d.snapshot()
	if closed {
		return 0, ErrClosed
	}
	return info.SizeBytes, nil
}

// Sync makes every write that has returned durable.
func (d *Disk) Sync() error { return d.do(OpFlush, nil, 0) }

// ReadAt implements io.ReaderAt, at any offset and length.
func (d *Disk) ReadAt(p []byte, offset int64) (int, error) {
	info, _ := d.snapshot()
	if offset < 0 {
		return 0, ErrInvalid
	}
	inside := p[:max(min(int64(len(p)), info.SizeBytes-offset), 0)]
	n, err := inPieces(inside, offset, info.BlockBytes, func(piece []byte, at int64, skip int) error {
		if len(piece) >= info.BlockBytes {
			return d.do(OpRead, piece, at)
		}
		block := make([]byte, info.BlockBytes)
		err := d.do(OpRead, block, at)
		copy(piece, block[skip:])
		return err
	})
	if err == nil && n < len(p) {
		err = io.EOF
	}
	return n, err
}

// WriteAt implements io.WriterAt, at any offset and length. Part of a block costs a read as well.
func (d *Disk) WriteAt(p []byte, offset int64) (int, error) {
	info, _ := d.snapshot()
	if offset < 0 || offset > info.SizeBytes-int64(len(p)) {
		return 0, ErrInvalid
	}
	return inPieces(p, offset, info.BlockBytes, func(piece []byte, at int64, skip int) error {
		if len(piece) >= info.BlockBytes {
			d.partial.RLock()
			defer d.partial.RUnlock()
			return d.do(OpWrite, piece, at)
		}
		d.partial.Lock()
		defer d.partial.Unlock()
		block := make([]byte, info.BlockBytes)
		if err := d.do(OpRead, block, at); err != nil {
			return err
		}
		copy(block[skip:], piece)
		return d.do(OpWrite, block, at)
	})
}

// inPieces cuts p into whole blocks, a chunk at most, and the parts of a block at its ends. at is
// where a piece's first block starts, and skip how far into that the piece does.
func inPieces(p []byte, offset int64, block int, each func(piece []byte, at int64, skip int) error) (done int, err error) {
	for done < len(p) {
		left, skip := len(p)-done, int((offset+int64(done))%int64(block))
		n := min(left, buffers.ChunkBytes) &^ (block - 1)
		if skip > 0 || n == 0 {
			n = min(left, block-skip)
		}
		if err := each(p[done:][:n], offset+int64(done-skip), skip); err != nil {
			return done, err
		}
		done += n
	}
	return done, nil
}

func (d *Disk) snapshot() (info Info, closed bool) {
	done := make(chan struct{})
	d.in.env.Sched.Post(func() { info, closed = d.g.Info, d.g.Closed; close(done) })
	<-done
	return info, closed
}

// A call is one request of a blocked goroutine.
type call struct {
	request *Request
	op      Op
	data    []byte
	outcome chan error
}

func (d *Disk) do(op Op, data []byte, offset int64) error {
	c := &call{op: op, data: data, outcome: make(chan error, 1)}
	d.in.env.Sched.Post(func() {
		c.request = d.NewRequest(c)
		if ready, err := c.request.Begin(op, offset, int64(len(data)), false); err != nil {
			c.outcome <- err
		} else if ready {
			c.Ready()
		}
	})
	return <-c.outcome
}

func (c *call) Ready() {
	for _, b := range c.request.Buffers() {
		if c.op == OpWrite {
			c.data = c.data[copy(b, c.data):]
		}
	}
	c.request.Start()
}

func (c *call) Done(err error) {
	if err == nil && c.op == OpRead {
		for _, b := range c.request.Buffers() {
			c.data = c.data[copy(c.data, b):]
		}
	}
	c.request.Release()
	c.outcome <- err
}
