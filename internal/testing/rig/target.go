package rig

import (
	"cmp"
	"fmt"
	"time"
)

const (
	capDeviceManagement = 1 << 19
	capClientReregister = 1 << 25
)

// A Target is a node that offers SRP services. The zero value is an ordinary one.
type Target struct {
	Controllers int           // Zero means 1.
	Services    int           // For each controller; zero means 1.
	PKeys       []uint16      // Empty means ffff alone.
	Delay       time.Duration // Before each reply.
	Silent      bool          // It never replies.
	Stopped     bool          // It does not offer device management: an ordinary host.
	// Topspin gives it that maker's GUID, and hides its controllers until it has a trap address.
	Topspin bool
	// Mangle may change a whole reply in any way, or lose it by returning nil.
	Mangle func(attribute uint16, reply []byte) []byte
}

func (n *node) capabilities() uint32 {
	if n.host == hostUnderTest {
		return n.capMask | capClientReregister
	} else if n.target != nil && !n.target.Stopped {
		return n.capMask | capDeviceManagement
	}
	return n.capMask
}

// answer is a target's device management agent.
func (n *node) answer(p packet) mad {
	q, t := p.mad, n.target
	if t.Topspin && q.method() == methodSet && q.attr() == attrClassPortInfo {
		n.greeted = be.Uint16(q[dmData+60:]) == p.slid && be.Uint64(q[dmData+48:]) != 0
		return q.response(0)
	}
	if t.Stopped || q.method() != methodGet || q[2] != 1 {
		return q.response(statusUnsupported)
	}
	controllers, services := uint32(cmp.Or(t.Controllers, 1)), uint32(cmp.Or(t.Services, 1))
	if t.Topspin && !n.greeted {
		controllers = 0
	}
	r := q.response(0)
	d := r[dmData:]
	switch q.attr() {
	case AttrUnitInfo:
		be.PutUint16(d, 1)
		d[2] = byte(max(16, controllers))
		for i := range controllers {
			d[4+i/2] |= 0x10 >> (i % 2 * 4)
		}
	case AttrProfile:
		slot := q.modifier()
		if slot < 1 || slot > controllers {
			return q.response(statusBadField)
		}
		be.PutUint64(d, n.controllerGUID(slot))
		be.PutUint32(d[8:], 0x0002c9<<8) // Vendor.
		be.PutUint32(d[12:], 0x1003)     // Device.
		be.PutUint16(d[28:], 0x0100)     // I/O class.
		be.PutUint16(d[30:], 0x609e)     // I/O subclass.
		be.PutUint16(d[32:], 0x0108)     // Protocol: SRP.
		be.PutUint16(d[34:], 1)          // Protocol version.
		be.PutUint16(d[40:], 4095)       // Send queue depth.
		be.PutUint32(d[44:], 8260)       // Largest send.
		be.PutUint32(d[48:], 65536)      // Largest RDMA transfer.
		d[43], d[52], d[54] = 4, 0xa3, byte(services)
		copy(d[64:], "rig target "+n.name)
	case AttrServices:
		slot, last, first := q.modifier()>>16, q.modifier()>>8&0xff, q.modifier()&0xff
		if slot < 1 || slot > controllers || first > last || last-first > 3 || last >= services {
			return q.response(statusBadField)
		}
		for i := first; i <= last; i++ {
			// The three IDs differ, so that one cannot pass for another.
			entry, guid := d[48*(i-first):], n.controllerGUID(slot)
			copy(entry, fmt.Sprintf("SRP.T10:%016x", 0x2<<60|guid+uint64(i)))
			be.PutUint64(entry[40:], 0x5<<60|guid+uint64(i))
		}
	default:
		return q.response(statusUnsupported)
	}
	return r
}

func (n *node) controllerGUID(slot uint32) uint64 { return n.guid + uint64(slot-1)<<8 }

// announceCapabilities sends the manager trap 144, as a port does when its mask changes.
func (h *hub) announceCapabilities(n *node) {
	m := make(mad, madSize)
	m[0], m[1], m[2], m[3] = 1, classSMP, 1, methodTrap
	be.PutUint16(m[16:], attrNotice)
	d := m[smpData:]
	d[0], d[3] = 0x84, 1 // Generic and for information, from an adapter.
	be.PutUint16(d[4:], 144)
	be.PutUint16(d[6:], n.lid)
	be.PutUint16(d[12:], n.lid)
	be.PutUint32(d[16:], n.capabilities())
	h.arrive(h.manager, packet{slid: n.lid, pkey: 0xffff, mad: m})
}
