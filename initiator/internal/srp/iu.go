package srp

import (
	"fmt"

	"srpd/descriptors"
	"srpd/transport"
)

const (
	opTaskManagement = 0x01
	opCommand        = 0x02

	headerBytes   = 48
	responseBytes = 36
)

func header(iu []byte, op byte, tag descriptors.Tag, lun descriptors.LUN) {
	clear(iu[:headerBytes])
	iu[0] = op
	be.PutUint64(iu[8:], uint64(tag))
	be.PutUint64(iu[20:], uint64(lun))
}

// PutCommand encodes an SRP_CMD with no data. PutDirect may follow.
func PutCommand(iu []byte, tag descriptors.Tag, lun descriptors.LUN, cdb *[16]byte) {
	header(iu, opCommand, tag, lun)
	copy(iu[32:], cdb[:])
}

// PutDirect points a command at memory that the target reads, if out is set, or else writes.
func PutDirect(iu []byte, out bool, addr uint64, key transport.RKey, length int) {
	iu[5] = 0x01
	if out {
		iu[5] = 0x10
	}
	be.PutUint64(iu[48:], addr)
	be.PutUint32(iu[56:], uint32(key))
	be.PutUint32(iu[60:], uint32(length))
}

// A Function is a task-management function.
type Function byte

// The functions that every target has.
const (
	AbortTask Function = 0x01
	LUNReset  Function = 0x08
)

// PutTaskManagement encodes an SRP_TSK_MGMT.
func PutTaskManagement(iu []byte, tag descriptors.Tag, lun descriptors.LUN, f Function, victim descriptors.Tag) {
	header(iu, opTaskManagement, tag, lun)
	iu[30] = byte(f)
	be.PutUint64(iu[32:], uint64(victim))
}

// A Kind is the opcode of an IU from the target.
type Kind byte

// What a target may send after the login.
const (
	Response      Kind = 0xc1
	Logout        Kind = 0x80
	CreditRequest Kind = 0x81
	AsyncEvent    Kind = 0x82
)

// PutReply encodes the answer to a CreditRequest or an AsyncEvent.
func PutReply(iu []byte, to Kind, tag descriptors.Tag) {
	clear(iu[:16])
	iu[0] = byte(to) - 0x40
	be.PutUint64(iu[8:], uint64(tag))
}

// A Message is an IU from the target. Sense points into the IU.
type Message struct {
	Kind    Kind
	Tag     descriptors.Tag
	Credits int32
	Sense   []byte

	// Of a Response. Code is the outcome of task management, or a complaint about a command's IU.
	Status        byte
	HasCode       bool
	Code          byte
	Overflow      bool
	ResidualBytes uint32 // Data that was not transferred.

	LUN    descriptors.LUN // Of an AsyncEvent.
	Reason uint32          // Of a Logout.
}

// Parse decodes iu into m.
func (m *Message) Parse(iu []byte) error {
	if len(iu) < 16 {
		return fmt.Errorf("%w: only %d bytes", ErrMalformed, len(iu))
	}
	*m = Message{Kind: Kind(iu[0]), Tag: descriptors.Tag(be.Uint64(iu[8:])), Credits: int32(be.Uint32(iu[4:]))}
	switch m.Kind {
	case CreditRequest:
		return nil
	case Logout:
		m.Reason, m.Credits = uint32(m.Credits), 0
		return nil
	case Response, AsyncEvent:
	default:
		return fmt.Errorf("%w: unknown opcode %#02x", ErrMalformed, iu[0])
	}
	if len(iu) < responseBytes {
		return fmt.Errorf("%w: opcode %#02x in only %d bytes", ErrMalformed, iu[0], len(iu))
	}
	rest := iu[responseBytes:]
	if m.Kind == AsyncEvent {
		m.LUN = descriptors.LUN(be.Uint64(iu[20:]))
		return m.takeSense(rest, be.Uint32(iu[28:]))
	}

	flags := iu[18]
	m.Status, m.Overflow = iu[19], flags&0x14 != 0
	if flags&0x08 != 0 {
		m.ResidualBytes = be.Uint32(iu[20:])
	}
	if flags&0x20 != 0 {
		m.ResidualBytes = max(m.ResidualBytes, be.Uint32(iu[24:]))
	}
	if flags&0x01 != 0 {
		n := be.Uint32(iu[32:])
		if n < 4 || uint64(n) > uint64(len(rest)) {
			return fmt.Errorf("%w: claims %d bytes of response data, carries %d", ErrMalformed, n, len(rest))
		}
		m.HasCode, m.Code, rest = true, rest[3], rest[n:]
	}
	if flags&0x02 != 0 {
		return m.takeSense(rest, be.Uint32(iu[28:]))
	}
	return nil
}

func (m *Message) takeSense(rest []byte, n uint32) error {
	if uint64(n) > uint64(len(rest)) {
		return fmt.Errorf("%w: claims %d sense bytes, carries %d", ErrMalformed, n, len(rest))
	}
	m.Sense = rest[:n]
	return nil
}

// LogoutReason puts a Logout's reason into words.
func LogoutReason(reason uint32) string {
	switch reason {
	case 0:
		return "no reason given"
	case 1:
		return "the channel was inactive"
	case 4:
		return "another login with the same port IDs replaced this one"
	case 2, 3, 6, 7, 8:
		return fmt.Sprintf("it did not understand a request (reason %d)", reason)
	}
	return fmt.Sprintf("reason %d", reason)
}
