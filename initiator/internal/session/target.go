package session

import (
	"cmp"
	"encoding/binary"
	"encoding/hex"
	"fmt"

	"srpd/transport"
)

// A Target is one way to one SRP target: the kernel's add_target string as a value.
type Target struct {
	Address        transport.Address
	IDExt, IOCGUID transport.GUID
	InitiatorExt   transport.GUID
	// OldIOClass selects the port ID layout of targets that report I/O class ff00.
	OldIOClass bool
	// ZeroIDOnIWARP keeps the initiator port ID zero, which earlier versions gave every host there.
	ZeroIDOnIWARP bool

	// Optional limits; zero leaves each to the target.
	MaxIUBytes       int // Largest information unit to ask for.
	Channels         int // Connections, among which the LUNs are shared out.
	QueueSize        int // Commands in flight on each.
	MaxPerLUN        int // Commands in flight on each LUN.
	MaxTransferBytes int // Largest read or write command.
}

// A PortID names an initiator or a target port in an SRP login.
type PortID [16]byte

// String gives 32 hex digits.
func (p PortID) String() string { return hex.EncodeToString(p[:]) }

// TargetID is the name by which the login asks for the target.
func (t Target) TargetID() PortID { return t.portID(t.IDExt, t.IOCGUID) }

// InitiatorID is the name under which the target sees a login from the given port.
func (t Target) InitiatorID(local transport.Endpoint) PortID {
	if oui := t.IOCGUID >> 40; oui == 0x0005ad || oui == 0x001b0d {
		// Topspin and Cisco targets accept only this form.
		return PortID(transport.NewGID(0, local.NodeGUID))
	}
	guid := local.GID.GUID()
	if guid == 0 && t.InitiatorExt == 0 && !t.ZeroIDOnIWARP {
		// An iWARP port's GID is its MAC address, followed by zeroes. A RoCE port in a bond may have no first GID.
		guid = cmp.Or(transport.GUID(binary.BigEndian.Uint64(local.GID[:])), local.NodeGUID)
	}
	return t.portID(t.InitiatorExt, guid)
}

func (t Target) portID(ext, guid transport.GUID) PortID {
	if t.OldIOClass {
		ext, guid = guid, ext
	}
	return PortID(transport.NewGID(uint64(ext), guid))
}

// An ACLName is what one kind of target calls this initiator.
type ACLName struct {
	Target string // The target software, and when this name applies.
	Name   string
}

// ACLNames lists what to enter in a target's access list to admit a login from the given port.
func (t Target) ACLNames(local transport.Endpoint) []ACLName {
	id := t.InitiatorID(local)
	lio := ACLName{"LIO, target named by GID", "0x" + id.String()}
	if t.Address.Native() {
		return []ACLName{
			lio,
			{"LIO, target named by port GUID", local.GID.GUID().Colons()},
			{"SCST", local.GID.Colons()},
			{"illumos", fmt.Sprintf("eui.%016X", binary.BigEndian.Uint64(id[8:]))},
		}
	}
	// Both targets look up the address that was dialled, not the caller's.
	dialled := t.Address.Dest.Addr().WithZone("").StringExpanded()
	return []ACLName{lio, {"LIO, target named by port GUID", dialled}, {"SCST", dialled}}
}
