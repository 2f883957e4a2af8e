// Package subnet asks an InfiniBand subnet about its I/O units, with management datagrams (MADs)
// through libibumad. Clause numbers are those of the InfiniBand specification, volume 1.
package subnet

import (
	"encoding/binary"
	"errors"
	"fmt"
)

var be = binary.BigEndian

// A LID is a port's address within its subnet.
type LID uint16

// unicast reports whether l can belong to a port.
func (l LID) unicast() bool { return l != 0 && l < 0xc000 }

// Causes that callers tell apart.
var (
	ErrNoUMAD     = errors.New("the ib_umad module is not loaded (modprobe ib_umad)")
	ErrLinkDown   = errors.New("the link is down")
	ErrNoManager  = errors.New("no subnet manager")
	ErrTimeout    = errors.New("no answer")
	ErrMalformed  = errors.New("malformed MAD")
	ErrTrapsTaken = errors.New("another program receives this port's traps")
	ErrNoRecord   = errors.New("the subnet administrator has no such record")
)

const (
	madBytes    = 256
	headerBytes = 24
)

type (
	class     uint8
	method    uint8
	attribute uint16
)

const (
	classSA class = 0x03
	classDM class = 0x06

	methodGet      method = 0x01
	methodSet      method = 0x02
	methodReport   method = 0x06
	methodGetTable method = 0x12
	methodResponse method = 0x80

	attrClassPortInfo attribute = 0x0001
)

func (c class) version() uint8 {
	if c == classSA {
		return 2
	}
	return 1
}

func (m method) response() method {
	if m == methodSet {
		m = methodGet
	}
	return m | methodResponse
}

// A mad is a datagram, or a whole RMPP transfer, of at least headerBytes (13.4.3).
type mad []byte

func newMAD(c class, m method, a attribute, modifier uint32) mad {
	b := make(mad, madBytes)
	b[0], b[1], b[2], b[3] = 1, byte(c), c.version(), byte(m)
	be.PutUint16(b[16:], uint16(a))
	be.PutUint32(b[20:], modifier)
	return b
}

func (m mad) class() class         { return class(m[1]) }
func (m mad) method() method       { return method(m[3]) }
func (m mad) status() status       { return status(be.Uint16(m[4:])) }
func (m mad) attribute() attribute { return attribute(be.Uint16(m[16:])) }

// tid is our half of the transaction ID; the kernel overwrites the other.
func (m mad) tid() uint32 { return be.Uint32(m[12:]) }

// A status is a refusal in a MAD's header (13.4.7).
type status uint16

const (
	statusBusy        status = 0x0001
	statusRedirect    status = 0x0002
	statusUnsupported status = 0x000c
	statusNoResources status = 0x0100 // From the SA only, as is the next.
	statusNoRecords   status = 0x0300
)

func (s status) Error() string {
	words := "refused"
	switch code := s >> 2 & 7; {
	case s&statusBusy != 0:
		words = "busy"
	case s&statusRedirect != 0:
		words = "redirected elsewhere, which srpd does not follow"
	case code == 1:
		words = "version not supported"
	case code == 2 || code == 3:
		words = "request not supported"
	case code == 7:
		words = "invalid field"
	}
	return fmt.Sprintf("%s (MAD status %#04x)", words, uint16(s))
}

// checkReply says whether reply is a successful answer to request.
func checkReply(request, reply mad) error {
	switch {
	case len(reply) < headerBytes:
		return malformed("%d bytes are too few for a header", len(reply))
	case reply[0] != 1 || reply.class() != request.class() || reply.method() != request.method().response():
		return malformed("version %d, class %#x and method %#x do not fit the request", reply[0], reply[1], reply[3])
	case reply.class() == classSA && reply.status() == statusNoRecords:
		return ErrNoRecord
	case reply.status() != 0:
		return reply.status()
	case reply.attribute() != request.attribute():
		return malformed("asked for attribute %#x and got %#x", request.attribute(), reply.attribute())
	case len(reply) > madBytes && request.method() != methodGetTable:
		return malformed("%d bytes are more than one datagram", len(reply))
	}
	return nil
}

// payload returns the size bytes at offset, if m has them.
func (m mad) payload(offset, size int) ([]byte, error) {
	if len(m) < offset+size {
		return nil, malformed("%d bytes where %d are needed", len(m), offset+size)
	}
	return m[offset : offset+size], nil
}

func malformed(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrMalformed, fmt.Sprintf(format, args...))
}
