package simtarget

// A login: the route is resolved, the request crosses the wire, the target decides, and its answer
// crosses back. Either crossing may wait for a silent wire until the dialler's timeout.

import (
	"encoding/binary"
	"fmt"
	"slices"
	"time"

	"srpd/initiator"
	"srpd/transport"
)

// dialTime keeps an initiator that redials at once from stopping a fake clock.
const dialTime = 100 * time.Microsecond

var be = binary.BigEndian

// A LoginReject is the reason in an SRP_LOGIN_REJ.
type LoginReject uint32

// The reasons, named for when LIO gives them.
const (
	RejectNoReason LoginReject = 0x10000 + iota
	RejectNoResources
	RejectIUTooLarge
	RejectWrongTarget
	RejectDescriptorFormat
	RejectMultiChannel
	RejectNoACL
)

// Err is the refusal as the transport reports it.
func (r LoginReject) Err() error {
	rej := make([]byte, 148) // The connection manager delivers private data at full length.
	rej[0] = 0xc2
	be.PutUint32(rej[4:], uint32(r))
	be.PutUint16(rej[24:], 0x0006)
	return &transport.RejectError{Reason: transport.RejectByConsumer, PrivateData: rej}
}

// A Login is a request as the target understood it.
type Login struct {
	Initiator, Target initiator.PortID
	IUBytes           int
	MultiChannel      bool
	ImmediateOffset   int // Zero unless immediate data was asked for.

	tag uint64
}

type login struct {
	request, accept []byte
	refusal         error
	decided, timed  bool
}

func (c *conn) resolve() {
	if c.state != dialling {
		return
	}
	c.fabric.attempts++
	port := c.fabric.route(c.req.Address)
	switch {
	case c.fabric.NoDevice:
		c.fail(transport.ErrNoDevice)
		return
	case port == nil || port.wire == Unplugged:
		c.fail(transport.ErrNoRoute)
		return
	}
	c.port = port
	port.conns = append(port.conns, c)
	c.login.request = c.req.PrivateData(port.endpoint(c.req.Address))
	if l, _ := c.parseLogin(); l.MultiChannel {
		c.fabric.attempts--
	}
	c.kick()
}

func (c *conn) advanceLogin() {
	l, p := &c.login, c.port
	if c.state != dialling {
		return
	}
	if !l.decided && p.wire.reachesTarget() && p.target.power != poweredOff {
		l.decided = true
		l.accept, l.refusal = p.admit(c)
	}
	switch {
	case !l.decided || !p.wire.reachesHost() || c.channel != nil && c.channel.closed:
		if !l.timed {
			l.timed = true
			c.fabric.after(c.req.Timeout, func() {
				if c.state == dialling {
					c.fail(transport.ErrTimeout)
				}
			})
		}
	case l.refusal != nil:
		c.fail(l.refusal)
	default:
		c.state = connected
		c.trace(fmt.Sprint("logged in at port ", p.index))
		c.handler.Connected(p.endpoint(c.req.Address), l.accept)
	}
}

func (c *conn) parseLogin() (l Login, ok bool) {
	iu := c.login.request
	var opcode, flags byte
	var formats uint16
	switch native := c.req.Address.Native(); {
	case native && len(iu) >= 64 && len(iu) <= 92:
		opcode, formats, flags = iu[0], be.Uint16(iu[24:]), iu[26]
		l = Login{Initiator: [16]byte(iu[32:]), Target: [16]byte(iu[48:]), tag: be.Uint64(iu[8:])}
		l.IUBytes, l.ImmediateOffset = int(be.Uint32(iu[16:])), int(be.Uint16(iu[28:]))
	case !native && len(iu) == 56:
		opcode, formats, flags = iu[11], be.Uint16(iu[8:]), iu[10]
		l = Login{Initiator: [16]byte(iu[16:]), Target: [16]byte(iu[32:]), tag: be.Uint64(iu)}
		l.IUBytes, l.ImmediateOffset = int(be.Uint32(iu[12:])), int(be.Uint16(iu[48:]))
	default:
		c.violate("a login request of %d bytes", len(iu))
		return l, false
	}
	if opcode != 0 || formats&0x02 == 0 || flags&3 > 1 {
		c.violate("a login with opcode %#x, buffer formats %#x and flags %#x", opcode, formats, flags)
		return l, false
	}
	l.MultiChannel = flags&3 == 1
	if flags&0x80 == 0 {
		l.ImmediateOffset = 0
	}
	return l, true
}

// admit decides on a login, and returns the SRP_LOGIN_RSP.
func (p *Port) admit(c *conn) ([]byte, error) {
	t, addr := p.target, c.req.Address
	if t.power == stopped || addr.Native() && addr.ServiceID != transport.ServiceID(t.guid) ||
		!addr.Native() && addr.Dest != p.dest {
		return nil, &transport.RejectError{Reason: transport.RejectNoListener}
	}
	l, ok := c.parseLogin()
	if !ok {
		return nil, RejectNoReason.Err()
	}
	p.LastLogin = l
	if t.Admit != nil {
		if err := t.Admit(p, l); err != nil {
			return nil, err
		}
	}
	switch {
	case l.IUBytes < 64 || l.IUBytes > t.config.MaxIUBytes:
		return nil, RejectIUTooLarge.Err()
	case l.Target != initiator.PortID(transport.NewGID(uint64(t.guid), t.guid)):
		return nil, RejectWrongTarget.Err()
	case l.MultiChannel && t.config.Kind == Illumos:
		return nil, RejectMultiChannel.Err()
	}

	ch := &channel{conn: c, port: p, nexus: p.nexus(l.Initiator), credits: t.config.Credits}
	ch.maxIU, ch.maxResponse = t.config.MaxIUBytes, l.IUBytes
	var flags byte
	if l.MultiChannel {
		flags = 2
	}
	// The old channels are told to close; nobody waits for their commands.
	for _, old := range p.channels() {
		if !l.MultiChannel && old.nexus == ch.nexus {
			old.close(true)
			flags = 1
			p.Evictions++
		}
	}
	if t.config.Kind == Illumos {
		ch.maxIU = l.IUBytes
	} else if l.ImmediateOffset >= 48 {
		ch.immediateAt = l.ImmediateOffset
		flags |= 0x80
	}
	c.channel = ch
	p.Logins++

	rsp := make([]byte, 196)
	rsp[0], rsp[26] = 0xc0, flags
	be.PutUint32(rsp[4:], uint32(ch.credits))
	be.PutUint64(rsp[8:], l.tag)
	be.PutUint32(rsp[16:], uint32(ch.maxIU))
	be.PutUint32(rsp[20:], uint32(ch.maxResponse))
	be.PutUint16(rsp[24:], 0x0006)
	if t.MangleLogin != nil {
		ch.lied = true
		rsp = t.MangleLogin(rsp)
	}
	return rsp, nil
}

func without[T comparable](all []T, one T) []T {
	if i := slices.Index(all, one); i >= 0 {
		return slices.Delete(all, i, i+1)
	}
	return all
}
