package srp

import "srpd/descriptors"

// A Header is the start of an IU from the initiator. No user data is that near the front.
type Header [headerBytes]byte

// Tag is the IU's own.
func (h *Header) Tag() descriptors.Tag { return descriptors.Tag(be.Uint64(h[8:])) }

// LUN is as on the wire.
func (h *Header) LUN() descriptors.LUN { return descriptors.LUN(be.Uint64(h[20:])) }

// Command gives the CDB of an SRP_CMD.
func (h *Header) Command() (cdb [16]byte, ok bool) { return [16]byte(h[32:]), h[0] == opCommand }

// Management gives what an SRP_TSK_MGMT asks for.
func (h *Header) Management() (f Function, victim descriptors.Tag) {
	return Function(h[30]), descriptors.Tag(be.Uint64(h[32:]))
}
