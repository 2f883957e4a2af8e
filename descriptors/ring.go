package descriptors

import (
	"fmt"

	"srpd/transport"
)

// A Ring is a connection's receive descriptors. The zero value is ready for SetUp.
type Ring struct {
	array
	spent []transport.Work // Taken, and not yet posted again.
}

// SetUp makes n descriptors over one array of equal segments, and posts them. If it fails it leaves
// nothing behind, which takes the connection's death once anything has been registered.
func (r *Ring) SetUp(c *Connection, n, segmentBytes int) error {
	if err := r.setUp(c, n, segmentBytes); err != nil {
		return fmt.Errorf("set up the receive ring: %w", err)
	}
	r.spent = make([]transport.Work, n)
	for i := range r.spent {
		r.spent[i] = r.work(i)
	}
	if err := r.Repost(); err != nil {
		r.Destroy()
		return err
	}
	return nil
}

func (r *Ring) work(i int) transport.Work {
	return transport.Work{
		ID: transport.WorkID(i), Opcode: transport.OpRecv,
		Addr: r.addr(i), Length: uint32(r.segment), LKey: r.region.LKey,
	}
}

// Take returns the IU that a completion announces. It is valid until Repost.
func (r *Ring) Take(c transport.Completion) []byte {
	r.spent = append(r.spent, r.work(int(c.ID)))
	return r.bytes(int(c.ID))[:c.Length]
}

// Repost hands every taken descriptor back to the adapter. Call it before spending the credits
// that those IUs brought.
func (r *Ring) Repost() error {
	if len(r.spent) == 0 {
		return nil
	}
	_, err := r.conn.conn.PostRecv(r.spent)
	r.spent = r.spent[:0]
	if err != nil {
		return fmt.Errorf("post receives: %w", err)
	}
	return nil
}

// Destroy closes the connection, and frees the ring once the queue pair is dead. It is harmless
// twice, or before SetUp.
func (r *Ring) Destroy() {
	r.destroy()
	r.spent = nil
}
