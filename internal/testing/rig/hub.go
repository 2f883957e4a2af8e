package rig

import (
	"net"
	"slices"
	"sync"
	"syscall"
	"time"
)

// The hub plays the kernel's part behind every umad file: agents, transaction IDs, timeouts,
// retries and whole RMPP replies. Subnet management packets go through ibsim. All other MADs pass
// from node to node here, because ibsim would cut them at 256 bytes.
type hub struct {
	nodes, hosts, targets []*node
	managers              [2]*node
	noMaskMatch           bool

	mu           sync.Mutex
	manager      *node
	agents       map[uint16]*agent // By tag.
	lastTag      uint16
	waiting      map[uint64]*request // By mad.key.
	hostRequests int
}

type agent struct {
	node      *node
	out       *queue
	id, class byte
	tag       uint16 // Goes into the upper half of its transaction IDs.
	rmpp      bool
	qp        uint32
	methods   []byte // A bitmap of the requests it accepts.
}

type request struct {
	agent *agent
	timer *time.Timer
}

// agentMessage is the size of struct agent_msg in shim/umad.c.
const agentMessage = 24

func (h *hub) serveUMAD(n *node, c *net.UnixConn) {
	_ = c.SetWriteBuffer(4 << 20) // A reply is one datagram. The default is enough for 2,900 ports.
	out, mine, buf := newQueue(c), map[byte]*agent{}, make([]byte, 1<<20)
	defer func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		for _, a := range mine {
			h.unregister(a)
		}
		out.close()
	}()
	for {
		size, err := c.Read(buf)
		if err != nil {
			return
		}
		b := slices.Clone(buf[:size])
		h.mu.Lock()
		switch {
		case size == agentMessage && b[0] == 1:
			mine[b[1]] = h.register(&agent{node: n, out: out, id: b[1], class: b[2], rmpp: b[3] != 0, qp: le.Uint32(b[4:]), methods: b[8:]})
		case size == agentMessage && mine[b[1]] != nil:
			h.unregister(mine[b[1]])
			delete(mine, b[1])
		case size >= umadHeader+36 && mine[b[0]] != nil:
			h.send(mine[b[0]], b[:umadHeader:umadHeader], b[umadHeader:])
		}
		h.mu.Unlock()
	}
}

func (h *hub) register(a *agent) *agent {
	for a.tag == 0 || h.agents[a.tag] != nil {
		h.lastTag++
		a.tag = h.lastTag
	}
	h.agents[a.tag] = a
	a.node.agents = append(a.node.agents, a)
	return a
}

func (h *hub) unregister(a *agent) {
	delete(h.agents, a.tag)
	a.node.agents = slices.DeleteFunc(a.node.agents, func(b *agent) bool { return a == b })
	for key, r := range h.waiting {
		if r.agent == a {
			delete(h.waiting, key)
		}
	}
}

// send handles one write to a umad file.
func (h *hub) send(a *agent, header []byte, m mad) {
	if !a.rmpp || !m.isRMPP() {
		m = m.padded()
	}
	if !m.isResponse() {
		be.PutUint32(m[8:], uint32(a.tag))
		if a.node.host == hostUnderTest {
			h.hostRequests++
		}
	}
	p := packet{slid: a.node.lid, dlid: be.Uint16(header[28:]), qp: be.Uint32(header[20:]), pkey: a.node.pkeyAt(le.Uint16(header[56:])), mad: m}
	if !m.isSMP() && (p.qp != 1 || be.Uint32(header[24:]) != generalQKey) {
		p.dlid = 0 // The far end would drop it.
	}
	timeout, retries := time.Duration(le.Uint32(header[8:]))*time.Millisecond, le.Uint32(header[12:])
	if timeout > 0 && !m.isResponse() {
		r := &request{agent: a}
		h.waiting[m.key()] = r
		r.timer = time.AfterFunc(timeout, func() {
			h.mu.Lock()
			defer h.mu.Unlock()
			switch {
			case h.waiting[m.key()] != r:
			case retries > 0:
				retries--
				r.timer.Reset(timeout)
				h.route(a.node, p)
			default: // Hand the request's header back, marked as timed out.
				delete(h.waiting, m.key())
				le.PutUint32(header[4:], uint32(syscall.ETIMEDOUT))
				a.out.put(append(header, m[:madHeader]...))
			}
		})
	}
	h.route(a.node, p)
}

func (h *hub) route(from *node, p packet) {
	m := p.mad
	if m.isSMP() {
		h.watchForReregister(m)
		from.sim.send(p.dlid, m)
		return
	}
	if h.noMaskMatch && m.class() == classSA {
		if m.attr() == attrClassPortInfo && m.isResponse() {
			m[saData+2] &^= 0x20
		}
		m[20] &^= 0x80 // The modifier that asks to match single bits.
	}
	if to := h.byLID(p.dlid); to != nil && !to.down && !from.down {
		h.arrive(to, p)
	}
}

// watchForReregister raises the event that an adapter does when a new manager greets it.
func (h *hub) watchForReregister(m mad) {
	if m.method() != methodSet || m.attr() != attrPortInfo || m[smpData+51]&0x80 == 0 {
		return
	}
	if n := h.byLID(be.Uint16(m[smpData+16:])); n != nil {
		for _, q := range n.listeners {
			q.put([]byte{eventClientReregister})
		}
	}
}

// fromSim takes a packet from ibsim, and adds to PortInfo the capabilities that ibsim cannot set.
func (h *hub) fromSim(n *node, p packet) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if m := p.mad; m.method() == methodGetResp && m.attr() == attrPortInfo {
		if t := h.byLID(be.Uint16(m[smpData+16:])); t != nil {
			t.capMask = be.Uint32(m[smpData+20:])
			be.PutUint32(m[smpData+20:], t.capabilities())
		}
	}
	h.arrive(n, p)
}

// arrive finds whoever on node n should get p.
func (h *hub) arrive(n *node, p packet) {
	m := p.mad
	index, admitted := n.admits(p.pkey)
	if !admitted {
		return
	}
	if m.isResponse() {
		if r := h.waiting[m.key()]; r != nil && r.agent.node == n {
			delete(h.waiting, m.key())
			r.timer.Stop()
			r.agent.deliver(p, index)
		}
		return
	}
	for _, a := range n.agents {
		if a.class == m.class() && a.methods[m.method()/8]>>(m.method()%8)&1 != 0 {
			a.deliver(p, index)
			return
		}
	}
	if n.target == nil || n.target.Silent || m.class() != classDM {
		return
	}
	reply := packet{slid: n.lid, dlid: p.slid, qp: 1, pkey: n.pkeyAt(index), mad: n.answer(p)}
	if n.target.Mangle != nil {
		if reply.raw = n.target.Mangle(m.attr(), slices.Clone(reply.mad)); reply.raw == nil {
			return
		}
	}
	time.AfterFunc(n.target.Delay, func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		h.route(n, reply)
	})
}

func (a *agent) deliver(p packet, pkeyIndex uint16) {
	m := p.mad
	if p.raw != nil {
		m = p.raw
	} else if !a.rmpp {
		m = m.padded()
	}
	b := append(make([]byte, umadHeader, umadHeader+len(m)), m...)
	le.PutUint32(b, uint32(a.id))
	le.PutUint32(b[16:], uint32(len(b)))
	be.PutUint32(b[20:], p.qp)
	be.PutUint16(b[28:], p.slid)
	le.PutUint16(b[56:], pkeyIndex)
	if p.mad.isRMPP() { // Show the RMPP header of a first data segment.
		data, segments, flags := len(p.mad)-saData, 1, byte(0x07)
		if data > 200 {
			segments, flags = (data+199)/200, 0x03
		}
		r := b[umadHeader+madHeader:]
		r[0], r[1], r[2] = 1, 1, flags
		be.PutUint32(r[4:], 1)
		be.PutUint32(r[8:], uint32(data+20*segments))
	}
	a.out.put(b)
}

// A queue writes datagrams in order without ever blocking the hub. When full it drops them, as a
// port does.
type queue struct {
	conn net.Conn
	ch   chan []byte
	done chan struct{}
}

func newQueue(c net.Conn) *queue {
	q := &queue{conn: c, ch: make(chan []byte, 1<<13), done: make(chan struct{})}
	go func() {
		for {
			select {
			case b := <-q.ch:
				_, _ = c.Write(b) // The reader finds out if the other end has gone.
			case <-q.done:
				return
			}
		}
	}()
	return q
}

func (q *queue) close() { close(q.done) }

func (q *queue) put(b []byte) {
	select {
	case q.ch <- b:
	default:
	}
}
