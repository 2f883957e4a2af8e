// Package srp encodes and decodes SRP information units (IUs). It is pure: bytes in, values out.
// Every length from a target is checked here, once.
package srp

import (
	"encoding/binary"
	"errors"
	"fmt"
)

var be = binary.BigEndian

// ErrMalformed marks an IU that breaks the protocol.
var ErrMalformed = errors.New("malformed SRP message")

const (
	opLoginResponse = 0xc0
	opLoginReject   = 0xc2

	formatsDirectAndIndirect = 0x0006 // We only send direct ones, but every target expects both.
	formatDirect             = 0x0002
	flagMultiChannel         = 0x01

	// MinIUBytes holds a command with one direct descriptor.
	MinIUBytes = 64
)

// A LoginRequest is SRP_LOGIN_REQ. It never asks for immediate data. Linux's target leaves a command unread
// behind a slow one, where no LUN RESET sees it, and runs it even after the connection has died. A write
// that brought its data along would then land on a newer one; one whose data must be fetched fails.
type LoginRequest struct {
	IUBytes           int
	Initiator, Target [16]byte
	// MultiChannel leaves other channels between the same two ports open.
	MultiChannel bool
}

func (r LoginRequest) flags() byte {
	if r.MultiChannel {
		return flagMultiChannel
	}
	return 0
}

// Native gives the 64 bytes that travel in an InfiniBand CM request.
func (r LoginRequest) Native() []byte {
	b := make([]byte, 64)
	be.PutUint32(b[16:], uint32(r.IUBytes))
	be.PutUint16(b[24:], formatsDirectAndIndirect)
	b[26] = r.flags()
	copy(b[32:], r.Initiator[:])
	copy(b[48:], r.Target[:])
	return b
}

// OverIP gives the 56 bytes that fit beside the RDMA CM's own header.
func (r LoginRequest) OverIP() []byte {
	b := make([]byte, 56)
	be.PutUint16(b[8:], formatsDirectAndIndirect)
	b[10] = r.flags()
	be.PutUint32(b[12:], uint32(r.IUBytes))
	copy(b[16:], r.Initiator[:])
	copy(b[32:], r.Target[:])
	return b
}

// A LoginResponse is SRP_LOGIN_RSP.
type LoginResponse struct {
	Credits int32
	IUBytes int // The most the target takes.
}

// ParseLoginResponse decodes the private data of an accepted connection.
func ParseLoginResponse(b []byte) (LoginResponse, error) {
	if len(b) < 52 || b[0] != opLoginResponse {
		return LoginResponse{}, fmt.Errorf("%w: the peer accepted the connection without an SRP login response", ErrMalformed)
	}
	r := LoginResponse{
		Credits: int32(be.Uint32(b[4:])),
		IUBytes: int(min(be.Uint32(b[16:]), 1<<20)),
	}
	switch {
	case r.Credits < 0:
		return r, fmt.Errorf("%w: the login grants %d credits", ErrMalformed, r.Credits)
	case r.IUBytes < MinIUBytes:
		return r, fmt.Errorf("%w: the login allows commands of only %d bytes", ErrMalformed, r.IUBytes)
	case be.Uint16(b[24:])&formatDirect == 0:
		return r, fmt.Errorf("%w: the target takes no direct data descriptors", ErrMalformed)
	}
	return r, nil
}

// A RejectReason is the reason in SRP_LOGIN_REJ.
type RejectReason uint32

// The reasons that the standard defines.
const (
	RejectUnspecified  RejectReason = 0x10000
	RejectNoResources  RejectReason = 0x10001
	RejectIUTooLarge   RejectReason = 0x10002
	RejectWrongTarget  RejectReason = 0x10003
	RejectFormat       RejectReason = 0x10004
	RejectMultiChannel RejectReason = 0x10005
	RejectChannelLimit RejectReason = 0x10006
)

// ParseLoginReject decodes the private data of a refused connection, if it is SRP's.
func ParseLoginReject(b []byte) (RejectReason, bool) {
	if len(b) < 8 || b[0] != opLoginReject {
		return 0, false
	}
	return RejectReason(be.Uint32(b[4:])), true
}
