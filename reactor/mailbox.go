package reactor

import (
	"errors"
	"fmt"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A Message is a function to run on another loop. It is its own place in the queue, so sending it
// never allocates and never finds a mailbox full. It may be sent again once Deliver has begun.
type Message struct {
	Deliver func()

	next   *Message
	queued bool
}

// A Mailbox delivers messages on one loop, each sender's in the order sent. What a sender wrote before
// Send is visible to Deliver. Sending takes no lock, and makes a system call only if the loop sleeps.
type Mailbox struct {
	wake   int
	newest atomic.Pointer[Message]
	asleep atomic.Bool

	justArmed bool // Owned by the loop.
}

// NewMailbox must be called on the loop that is to receive.
func NewMailbox(loop Dispatcher) (*Mailbox, error) {
	wake, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, fmt.Errorf("create mailbox: %w", err)
	}
	// Every write is a change, and the counter has 64 bits, so nobody need read it.
	if err := loop.Watch(wake, Readable|OnChange, nil); err != nil {
		return nil, errors.Join(err, unix.Close(wake))
	}
	m := &Mailbox{wake: wake}
	loop.AddPoller(m)
	return m, nil
}

// Close must come after the end of the mailbox's loop, and of every sender.
func (m *Mailbox) Close() { _ = unix.Close(m.wake) }

// Send may be called from any goroutine.
func (m *Mailbox) Send(msg *Message) {
	if msg.queued {
		panic("reactor: a message was sent twice")
	}
	msg.queued = true
	for msg.next = m.newest.Load(); !m.newest.CompareAndSwap(msg.next, msg); {
		msg.next = m.newest.Load()
	}
	if m.asleep.Load() && m.asleep.Swap(false) {
		one := uint64(1)
		_, _, _ = unix.RawSyscall(unix.SYS_WRITE, uintptr(m.wake), uintptr(unsafe.Pointer(&one)), 8)
	}
}

// Arm implements Poller.
func (m *Mailbox) Arm() {
	m.justArmed = true
	m.asleep.Store(true)
}

// Poll implements Poller.
func (m *Mailbox) Poll() bool {
	// The poll after Arm is the last before the sleep. Any other shows that the loop is awake.
	if !m.justArmed && m.asleep.Load() {
		m.asleep.Store(false)
	}
	m.justArmed = false
	if m.newest.Load() == nil {
		return false
	}
	var oldest *Message
	for msg := m.newest.Swap(nil); msg != nil; {
		older := msg.next
		msg.next, oldest = oldest, msg
		msg = older
	}
	for oldest != nil {
		msg := oldest
		oldest, msg.next, msg.queued = msg.next, nil, false
		msg.Deliver()
	}
	return true
}

// A Front is a loop that makes system calls for another, the engine's.
type Front struct {
	Loop   Dispatcher
	Inbox  *Mailbox // Delivers on Loop.
	Engine *Mailbox // Delivers on the engine's loop.
}
