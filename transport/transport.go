// Package transport is the narrow interface between an SRP initiator and a reliable RDMA
// connection.
//
// Everything here runs on one event loop: methods are called on it and never block for the
// network, and callbacks arrive on it, never from inside the call that caused them.
package transport

import (
	"errors"
	"fmt"
	"time"
)

// A Dialer opens connections.
type Dialer interface {
	// Dial starts to connect. The caller must Close the result, however the attempt ends.
	Dial(req DialRequest, h Handler) Conn
}

// A DialRequest describes one attempt to connect.
type DialRequest struct {
	Address Address

	// SendDepth and RecvDepth size the two work queues.
	SendDepth, RecvDepth int

	// Timeout bounds the wait for the peer's answer, once a route is known.
	Timeout time.Duration

	// AckWait is how long the caller waits for a send to complete before it gives the connection
	// up. The adapter resends a lost packet well within it, and the peer's gives up soon after it.
	// Zero means one second.
	AckWait time.Duration

	// PrivateData builds the login request, which depends on the port that the route leaves by.
	// It may be called from any goroutine, and once for each port that is tried.
	PrivateData func(local Endpoint) []byte

	// CloseDelayed, if set, is called on the loop, at most once, if the adapter refuses to give up
	// the queue pair or a region. Close keeps trying, and the memory is the peer's until it is done.
	CloseDelayed func(err error)
}

// A Handler hears what happens on a connection. It hears nothing after Failed or Close.
type Handler interface {
	// Connected delivers the peer's private data.
	Connected(local Endpoint, privateData []byte)
	// Completed delivers successful work, in order for each queue. The slice is only lent.
	Completed(done []Completion)
	// Failed ends an attempt or a connection. The peer may still reach registered memory.
	// local is zero if no route was found.
	Failed(local Endpoint, err error)
}

// A Conn is one queue pair with a protection domain of its own. Only Close may be called before
// the handler hears Connected, or after it hears Failed.
type Conn interface {
	// Register pins mem, which must lie outside the Go heap.
	Register(mem []byte, access Access) (Region, error)
	// Deregister unpins a region. If it fails, the memory may be unmapped but not reused.
	Deregister(r Region) error

	// PostSend and PostRecv return how many requests were posted; the rest were not. A send holds
	// its place in the queue until it, or a later one, is reported complete.
	PostSend(work []Work) (int, error)
	PostRecv(work []Work) (int, error)

	// Close destroys the queue pair, then deregisters every region, then calls done. Only from
	// then on is the peer sure to leave memory alone. done waits for nothing else.
	Close(done func())
}

// Access says who may touch a region.
type Access uint8

const (
	// LocalWrite lets the adapter receive into the region and send from it.
	LocalWrite Access = iota
	// RemoteReadWrite also lets the peer read and write it.
	RemoteReadWrite
)

type (
	// An LKey lets the local adapter use a region.
	LKey uint32
	// An RKey lets the peer use a region.
	RKey uint32
	// A WorkID comes back in the completion of the work that carried it.
	WorkID uint64
)

// A Region is registered memory. Addr is the address of its first byte in work requests and on
// the wire.
type Region struct {
	Addr uint64
	LKey LKey
	RKey RKey
}

// An Opcode says what a work request does.
type Opcode uint8

// The two kinds of work that an initiator posts.
const (
	OpSend Opcode = iota + 1
	OpRecv
)

// Work is a work request with one scatter entry.
type Work struct {
	ID     WorkID
	Addr   uint64
	Length uint32
	LKey   LKey
	Opcode Opcode
	// Signalled asks for a completion of a send, which proves that the peer's adapter took it.
	// Receives always complete.
	Signalled bool
}

// A Completion reports work that succeeded.
type Completion struct {
	ID     WorkID
	Length uint32 // Bytes received.
	Opcode Opcode
}

// Causes that callers tell apart.
var (
	ErrNoDevice     = errors.New("no RDMA device")
	ErrNoRoute      = errors.New("no RDMA route to the target")
	ErrTimeout      = errors.New("the target did not answer")
	ErrDisconnected = errors.New("the target closed the connection")
	ErrMemlock      = errors.New("cannot pin memory")
)

// A RejectReason is the connection manager's reason for a refusal.
type RejectReason int

// Reasons from the InfiniBand specification, section 12.6.7.2.
const (
	RejectNoListener   RejectReason = 8
	RejectStale        RejectReason = 10
	RejectRedirectCM   RejectReason = 24
	RejectRedirectPort RejectReason = 25
	RejectByConsumer   RejectReason = 28 // PrivateData holds the peer's own reason.
)

// A RejectError is a refused connection.
type RejectError struct {
	Reason      RejectReason
	PrivateData []byte
}

func (e *RejectError) Error() string {
	return fmt.Sprintf("connection refused with CM reason %d", e.Reason)
}
