package simtarget

// The host's end of a connection: what its adapter does, and the rules of the transport interface.
// Sends wait in a queue until pump carries them to the target's channel; what the channel says
// waits in another until pump finds a posted receive for it. A wire that is not open only stops
// the queues, as a reliable connection's retransmission makes it seem.

import (
	"errors"
	"fmt"

	"srpd/transport"
)

// ErrCut is how a connection fails when its queue pair goes into error.
var ErrCut = errors.New("transport retry counter exceeded")

var errMisuse = errors.New("sim: the call broke a rule; see Fabric.Err")

type connState uint8

const (
	dialling connState = iota
	connected
	failed
	closing
	destroyed
)

func (s connState) String() string {
	return [...]string{"dialling", "connected", "failed", "closing", "destroyed"}[s]
}

type region struct {
	transport.Region
	mem    []byte
	access transport.Access
	posted int // Work requests that point into it.
}

func (r *region) slice(addr uint64, length uint32) []byte {
	start := addr - r.Addr
	if addr < r.Addr || start > uint64(len(r.mem)) || uint64(length) > uint64(len(r.mem))-start {
		return nil
	}
	return r.mem[start : start+uint64(length)]
}

type work struct {
	id        transport.WorkID
	region    *region
	mem       []byte
	signalled bool
}

// An ack is the far adapter's receipt for a signalled send.
type ack struct {
	id    transport.WorkID
	frees int // Places in the send queue.
}

type conn struct {
	fabric  *Fabric
	id      int
	req     transport.DialRequest
	handler transport.Handler
	state   connState
	port    *Port // Nil until a route is known.
	login   login
	channel *channel // Nil until the target has accepted.
	fault   error    // The queue pair's error, for the handler to hear.

	regions      map[uint32]*region // By local key.
	sends, recvs queue[work]
	acks         queue[ack]
	sendsHeld    int // Places taken in the send queue.
	unsignalled  int // Sends delivered since the last signalled one.
	done         []transport.Completion

	pumpFunc  func()
	scheduled bool
}

func (c *conn) violate(format string, args ...any) {
	c.fabric.violate("connection %d: %s", c.id, fmt.Sprintf(format, args...))
}

func (c *conn) usable(call string) bool {
	if c.state != connected {
		c.violate("%s on a connection that is %v", call, c.state)
	}
	return c.state == connected
}

func (c *conn) Register(mem []byte, access transport.Access) (transport.Region, error) {
	f := c.fabric
	if !c.usable("Register") {
		return transport.Region{}, errMisuse
	}
	if f.MemlockBytes > 0 && f.pinned+len(mem) > f.MemlockBytes {
		return transport.Region{}, fmt.Errorf("register %d bytes: %w", len(mem), transport.ErrMemlock)
	}
	f.pinned += len(mem)
	f.lastKey += 2 // Keys and addresses are never used twice, and the two keys differ.
	key := f.lastKey
	r := transport.Region{Addr: uint64(key) << 32, LKey: transport.LKey(key), RKey: transport.RKey(key + 1)}
	c.regions[key] = &region{Region: r, mem: mem, access: access}
	return r, nil
}

func (c *conn) Deregister(r transport.Region) error {
	if !c.usable("Deregister") {
		return errMisuse
	}
	known := c.regions[uint32(r.LKey)]
	if known == nil || known.Region != r || known.posted > 0 {
		c.violate("Deregister of region %+v, which is unknown or has work posted", r)
		return errMisuse
	}
	c.fabric.pinned -= len(known.mem)
	delete(c.regions, uint32(r.LKey))
	return nil
}

// remote is the memory that a descriptor lets the target reach, or nil.
func (c *conn) remote(d descriptor) []byte {
	r := c.regions[d.key-1]
	if r == nil || r.access != transport.RemoteReadWrite {
		return nil
	}
	return r.slice(d.addr, d.length)
}

func (c *conn) local(w transport.Work, want transport.Opcode) (work, bool) {
	r := c.regions[uint32(w.LKey)]
	switch {
	case w.Opcode != want:
		c.violate("work %+v is on the wrong queue", w)
	case r == nil || w.Length == 0 || r.slice(w.Addr, w.Length) == nil:
		c.violate("work %+v has a wrong key or leaves its region", w)
	case r.access != transport.LocalWrite:
		c.violate("work %+v is in memory that the target can reach", w)
	default:
		r.posted++
		return work{w.ID, r, r.slice(w.Addr, w.Length), w.Signalled}, true
	}
	return work{}, false
}

func (c *conn) PostSend(all []transport.Work) (int, error) {
	if !c.usable("PostSend") {
		return 0, errMisuse
	}
	c.kick()
	for i := range all {
		if c.sendsHeld == c.req.SendDepth {
			c.violate("the send queue of %d overflows", c.req.SendDepth)
			return i, errMisuse
		}
		w, ok := c.local(all[i], transport.OpSend)
		if !ok {
			return i, errMisuse
		}
		c.sendsHeld++
		c.channel.spend(w.mem[0])
		c.sends.push(w)
	}
	return len(all), nil
}

func (c *conn) PostRecv(all []transport.Work) (int, error) {
	if !c.usable("PostRecv") {
		return 0, errMisuse
	}
	if c.channel.outbox.len() > 0 {
		c.kick()
	}
	for i := range all {
		if c.recvs.len() == c.req.RecvDepth {
			c.violate("the receive queue of %d overflows", c.req.RecvDepth)
			return i, errMisuse
		}
		w, ok := c.local(all[i], transport.OpRecv)
		if !ok {
			return i, errMisuse
		}
		c.recvs.push(w)
	}
	return len(all), nil
}

func (c *conn) Close(done func()) {
	if c.state >= closing {
		c.violate("Close was called twice")
		return
	}
	c.state = closing
	c.fabric.after(c.fabric.CloseDelay, func() {
		c.destroy()
		if done != nil {
			done()
		}
	})
}

func (c *conn) destroy() {
	c.state = destroyed
	c.trace("destroyed")
	c.fabric.conns--
	for _, r := range c.regions {
		c.fabric.pinned -= len(r.mem)
	}
	c.regions = nil
	if c.channel != nil {
		c.channel.close(false)
		for c.channel.outbox.len() > 0 {
			if m := c.channel.outbox.pop(); m.errorOf != nil {
				m.errorOf.errorLost()
			}
		}
	}
	if c.port != nil {
		c.port.conns = without(c.port.conns, c)
	}
}

func (c *conn) trace(what string) {
	if c.fabric.Trace != nil {
		c.fabric.Trace("conn %d: %s", c.id, what)
	}
}

func (c *conn) fail(err error) {
	if c.state > connected {
		return
	}
	c.state = failed
	c.trace(err.Error())
	var local transport.Endpoint
	if c.port != nil {
		local = c.port.endpoint(c.req.Address)
	}
	c.handler.Failed(local, err)
}

// cut fails the connection from a later step, since the caller may be inside one of its calls.
func (c *conn) cut(err error) {
	if c.fault == nil {
		c.fault = err
		c.kick()
	}
}

func (c *conn) kick() {
	if !c.scheduled {
		c.scheduled = true
		c.fabric.after(c.port.Latency, c.pumpFunc)
	}
}

// pump moves whatever the wire lets through, in both directions.
func (c *conn) pump() {
	if c.state == destroyed {
		return
	}
	if c.fault != nil {
		c.fail(c.fault)
	}
	if c.state == dialling || c.channel == nil {
		c.scheduled = false
		c.advanceLogin()
		return
	}
	ch, wire := c.channel, c.port.wire
	earlierAcks := c.acks.len()
	// The adapter reads a send's memory only now, and goes on until the queue pair is destroyed.
	for wire.reachesTarget() && !ch.closed && c.sends.len() > 0 {
		w := c.sends.pop()
		w.region.posted--
		if c.unsignalled++; w.signalled {
			c.acks.push(ack{w.id, c.unsignalled})
			c.unsignalled = 0
		}
		ch.receive(w.mem)
	}
	ch.resumeTransfers()
	c.scheduled = false
	if c.fault != nil {
		c.fail(c.fault)
	}
	if c.state != connected || !wire.reachesHost() {
		return
	}
	if !c.port.LateAcks {
		earlierAcks = c.acks.len()
	}
	c.complete(earlierAcks)
	if c.acks.len() > 0 {
		c.kick()
	}
	if ch.disconnected {
		c.fail(transport.ErrDisconnected)
	}
}

func (c *conn) complete(acks int) {
	c.done = c.done[:0]
	for range acks {
		a := c.acks.pop()
		c.sendsHeld -= a.frees
		c.done = append(c.done, transport.Completion{ID: a.id, Opcode: transport.OpSend})
	}
	ch := c.channel
	for ch.outbox.len() > 0 && c.recvs.len() > 0 {
		m, w := ch.outbox.pop(), c.recvs.pop()
		w.region.posted--
		iu := m.bytes()
		if len(iu) > len(w.mem) {
			if m.raw == nil {
				c.violate("a receive of %d bytes is too small for a response of %d", len(w.mem), len(iu))
			}
			c.cut(errors.New("local length error"))
			ch.close(false)
			ch.outbox.reset()
			break
		}
		ch.credits += m.credits
		c.done = append(c.done, transport.Completion{ID: w.id, Length: uint32(copy(w.mem, iu)), Opcode: transport.OpRecv})
	}
	if len(c.done) > 0 {
		c.handler.Completed(c.done)
	}
}
