package transport

import (
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"net/netip"
)

// A GUID names an adapter, a port or an I/O controller.
type GUID uint64

// String gives 16 hex digits, as the kernel's add_target file wants them.
func (g GUID) String() string { return fmt.Sprintf("%016x", uint64(g)) }

// Colons gives the form that sysfs and ibv_devinfo print.
func (g GUID) Colons() string {
	s := g.String()
	return s[:4] + ":" + s[4:8] + ":" + s[8:12] + ":" + s[12:]
}

// A GID is a port's address: a subnet prefix followed by the port's GUID.
type GID [16]byte

// NewGID joins a subnet prefix and a port GUID.
func NewGID(prefix uint64, port GUID) GID {
	var g GID
	binary.BigEndian.PutUint64(g[:], prefix)
	binary.BigEndian.PutUint64(g[8:], uint64(port))
	return g
}

// GUID returns the low half.
func (g GID) GUID() GUID { return GUID(binary.BigEndian.Uint64(g[8:])) }

// String gives 32 hex digits.
func (g GID) String() string { return hex.EncodeToString(g[:]) }

// Colons gives the form that sysfs prints.
func (g GID) Colons() string { return netip.AddrFrom16(g).StringExpanded() }

// A PKey names a partition. Its top bit marks full membership.
type PKey uint16

// String gives 4 hex digits.
func (k PKey) String() string { return fmt.Sprintf("%04x", uint16(k)) }

// Partition drops the membership bit.
func (k PKey) Partition() PKey { return k & 0x7fff }

// A ServiceID selects a listener on an InfiniBand port.
type ServiceID uint64

// String gives 16 hex digits.
func (s ServiceID) String() string { return GUID(s).String() }

// A PortName is a local port as the kernel names it. The zero value means any port.
type PortName struct {
	Device string
	Number int
}

// String gives the form "mlx5_0:1".
func (p PortName) String() string { return fmt.Sprintf("%s:%d", p.Device, p.Number) }

// An Address says how to reach a target: by IP if Dest is valid, else natively over InfiniBand.
type Address struct {
	Dest netip.AddrPort
	Src  netip.AddrPort // Optional.

	DGID      GID
	PKey      PKey
	ServiceID ServiceID
	// The local port. PortGUID decides if it is set, since adapters get renamed. With neither, every
	// active port is tried.
	Port     PortName
	PortGUID GUID

	// RetryCount is how often each end resends a packet: 2 to 7, or 0 to suit DialRequest.AckWait.
	RetryCount uint8
}

// Native reports whether the login goes by InfiniBand service ID rather than by IP.
func (a Address) Native() bool { return !a.Dest.IsValid() }

// AnyPort reports whether the address leaves the local port open.
func (a Address) AnyPort() bool { return a.PortGUID == 0 && a.Port == PortName{} }

// LocalPort gives the form "mlx5_0:1@0200c0ffee000011", or the half of it that is set.
func (a Address) LocalPort() string {
	switch {
	case a.PortGUID == 0:
		return a.Port.String()
	case a.Port == PortName{}:
		return a.PortGUID.String()
	}
	return a.Port.String() + "@" + a.PortGUID.String()
}

// From reports whether the address names this local port.
func (a Address) From(local Endpoint) bool {
	if a.PortGUID != 0 {
		return a.PortGUID == local.GID.GUID()
	}
	return a.Port == local.Port
}

// String names the far end.
func (a Address) String() string {
	if a.Native() {
		return netip.AddrFrom16(a.DGID).String()
	}
	return a.Dest.String()
}

// An Endpoint is the local end of a connection.
type Endpoint struct {
	Port     PortName
	GID      GID // The port's first GID, whichever one the route uses.
	NodeGUID GUID
	IP       netip.Addr // Invalid on a native connection.
}
