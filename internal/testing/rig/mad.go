package rig

// The rig reads and writes MADs by itself, so that it shares no mistake with the code under test.

import "encoding/binary"

var be, le = binary.BigEndian, binary.LittleEndian

const (
	umadHeader = 64
	madHeader  = 24
	madSize    = 256
	saData     = 56
	smpData    = 64
	dmData     = 64

	classSMP, classSA, classDM, classDirectedSMP = 0x01, 0x03, 0x06, 0x81

	methodGet, methodSet, methodTrap, methodTrapRepress, methodGetResp = 0x01, 0x02, 0x05, 0x07, 0x81

	attrClassPortInfo, attrNotice, attrPortInfo = 0x0001, 0x0002, 0x0015

	statusUnsupported, statusBadField = 0x000c, 0x001c

	generalQKey = 0x80010000
)

// The attributes of device management, for a Target's Mangle.
const (
	AttrUnitInfo = 0x0010
	AttrProfile  = 0x0011
	AttrServices = 0x0012
)

type mad []byte

func (m mad) class() byte      { return m[1] }
func (m mad) method() byte     { return m[3] }
func (m mad) attr() uint16     { return be.Uint16(m[16:]) }
func (m mad) modifier() uint32 { return be.Uint32(m[20:]) }
func (m mad) isResponse() bool { return m.method()&0x80 != 0 || m.method() == methodTrapRepress }
func (m mad) isSMP() bool      { return m.class() == classSMP || m.class() == classDirectedSMP }
func (m mad) isRMPP() bool     { return m.class() == classSA && m[26]&1 != 0 }

// key is the transaction ID without its top 16 bits, which ibsim takes over.
func (m mad) key() uint64 { return be.Uint64(m[8:]) & (1<<48 - 1) }

// response starts a GetResp with an empty payload.
func (m mad) response(status uint16) mad {
	r := make(mad, madSize)
	copy(r, m[:madHeader])
	r[3] = methodGetResp
	be.PutUint16(r[4:], status)
	return r
}

// padded gives m the length of one datagram.
func (m mad) padded() mad {
	r := make(mad, madSize)
	copy(r, m)
	return r
}

type packet struct {
	slid, dlid, pkey uint16
	qp               uint32 // At both ends.
	mad              mad
	// raw is a mangled reply, delivered in place of mad without any check.
	raw []byte
}
