package simtarget

import (
	"net/netip"
	"slices"
	"time"

	"srpd/initiator"
	"srpd/transport"
)

// A Wire is the state of the link between the host and a port.
type Wire uint8

const (
	// Open carries everything.
	Open Wire = iota
	// Silent carries nothing and reports nothing. What was sent arrives once it is open again.
	Silent
	// OneWay carries packets to the target, but none back: not even the adapter's receipts.
	OneWay
	// Unplugged is silent, and has no route for new connections.
	Unplugged
)

func (w Wire) reachesTarget() bool { return w == Open || w == OneWay }
func (w Wire) reachesHost() bool   { return w == Open }

// An Access is an ALUA state, as on the wire.
type Access uint8

// The ALUA states.
const (
	Optimized     Access = 0x0
	NonOptimized  Access = 0x1
	Standby       Access = 0x2
	Unavailable   Access = 0x3
	Offline       Access = 0xe
	Transitioning Access = 0xf
)

// A Port is a target port and the wire that leads to it.
type Port struct {
	// Local is the host's end of the wire.
	Local transport.Endpoint
	// Latency delays each batch of traffic.
	Latency time.Duration
	// LateAcks reports a send's completion after the response that it caused.
	LateAcks bool

	// LastLogin is the latest request, whether or not it was accepted.
	LastLogin Login
	// Logins counts accepted logins, and Evictions the channels that they closed.
	Logins, Evictions int
	// Transfers counts READ and WRITE commands.
	Transfers int

	target  *Target
	index   int
	gid     transport.GID
	dest    netip.AddrPort
	wire    Wire
	access  Access
	conns   []*conn
	nexuses []*nexus

	backendDead bool
}

// Index is the port's place in its target, from 0.
func (p *Port) Index() int { return p.index }

// Wire returns the state of the link.
func (p *Port) Wire() Wire { return p.wire }

// SetWire changes the state of the link.
func (p *Port) SetWire(w Wire) {
	p.wire = w
	p.kick()
}

// SetAccess changes the port's ALUA state for every LUN, and raises the unit attention.
func (p *Port) SetAccess(a Access) {
	p.access = a
	for _, m := range p.target.mapped {
		p.target.attention(m.lun, SenseAccessChanged)
	}
}

// Cut puts the host's queue pairs into error. The target is not told.
func (p *Port) Cut() {
	for _, c := range p.conns {
		c.cut(ErrCut)
	}
}

// CutChannel does so for one of them, counting from 0 in the order of their logins, and round again.
func (p *Port) CutChannel(i int) {
	if open := p.channels(); len(open) > 0 {
		open[i%len(open)].conn.cut(ErrCut)
	}
}

// Disconnect closes the port's channels from the target's side. Their commands run on.
func (p *Port) Disconnect() {
	for _, ch := range p.channels() {
		ch.close(true)
	}
}

// Logout sends SRP_T_LOGOUT on each channel and serves it no more, but leaves disconnecting to the host.
func (p *Port) Logout(reason uint32) {
	for _, ch := range p.channels() {
		m := message{length: 16}
		m.iu[0] = 0x80
		be.PutUint32(m.iu[4:], reason)
		ch.send(m)
		ch.loggedOut = true
	}
}

// Notify sends an SRP_AER_REQ on each channel that has no request of the target's open.
func (p *Port) Notify(lun initiator.LUN, s Sense) {
	for _, ch := range p.channels() {
		if !ch.asking {
			ch.ask(InAERReq, lun, s)
		}
	}
}

// Inject sends any bytes on each channel. The credit rules are not checked on it afterwards.
func (p *Port) Inject(iu []byte) {
	for _, ch := range p.channels() {
		ch.lied = true
		ch.send(message{raw: append([]byte{}, iu...)})
	}
}

// Channels counts the logins that the target takes to be alive.
func (p *Port) Channels() int { return len(p.channels()) }

func (p *Port) channels() (open []*channel) {
	for _, c := range p.conns {
		if c.channel != nil && !c.channel.closed {
			open = append(open, c.channel)
		}
	}
	return open
}

func (p *Port) kick() {
	for _, c := range p.conns {
		c.kick()
	}
}

func (p *Port) endpoint(a transport.Address) transport.Endpoint {
	local := p.Local
	if a.Native() {
		local.IP = netip.Addr{}
	}
	return local
}

// A nexus is what a port remembers of an initiator from one login to the next.
type nexus struct {
	initiator  initiator.PortID
	attentions []attention
	// lingersUntil is when SCST has freed the session before the latest, if that is idle.
	lingersUntil time.Duration
}

type attention struct {
	lun   *LUN
	sense Sense
}

func (p *Port) nexus(id initiator.PortID) *nexus {
	i := slices.IndexFunc(p.nexuses, func(n *nexus) bool { return n.initiator == id })
	isNew := i < 0
	if isNew {
		i, p.nexuses = len(p.nexuses), append(p.nexuses, &nexus{initiator: id})
	} else {
		p.nexuses[i].lingersUntil = p.target.fabric.sched.Now() + scstLingers
	}
	for _, lun := range p.target.luns {
		if p.target.config.Kind == SCST || isNew && lun.cycled {
			p.nexuses[i].raise(lun, SensePowerOn)
		}
	}
	return p.nexuses[i]
}

func (n *nexus) raise(lun *LUN, s Sense) {
	a := attention{lun, s}
	switch {
	case slices.Contains(n.attentions, a):
	case s == SensePowerOn: // It outranks all others.
		n.attentions = slices.Insert(n.attentions, 0, a)
	default:
		n.attentions = append(n.attentions, a)
	}
}

// take lets a dead channel use up any attention but a power-on. Only Linux's target reads on from one, and it raises none.
func (n *nexus) take(lun *LUN, dead bool) Sense {
	for i, a := range n.attentions {
		if a.lun == lun {
			if !dead || a.sense != SensePowerOn {
				n.attentions = slices.Delete(n.attentions, i, i+1)
			}
			return a.sense
		}
	}
	return Sense{}
}
