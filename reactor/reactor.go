// Package reactor is the event loop that carries srpd's I/O, and the mailboxes between such loops.
//
// A turn of the loop polls completion queues, waits for file descriptors and runs their handlers. Each of
// those steps is followed by what it has deferred. Deferring is how work is batched: however many requests a
// turn brings, they leave in one post, and their replies in one write.
package reactor

import (
	"cmp"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A Scheduler is the part of a loop that logic needs. A simulation supplies its own, with a fake
// clock. Only Post may be called from other goroutines.
type Scheduler interface {
	// Now is the monotonic time at which this turn began. It is never zero.
	Now() time.Duration
	// Defer runs f later in this turn.
	Defer(f func())
	// Post runs f in a later turn.
	Post(f func())
	// Every runs f once a period, after that turn's events, until stop is called.
	Every(period time.Duration, f func()) (stop func())
}

// A Poller is a source of work that can be asked without a system call.
type Poller interface {
	// Poll handles what is ready, and reports whether anything was.
	Poll() bool
	// Arm makes new work wake the loop through a watched descriptor.
	Arm()
}

// A Dispatcher is the part of a loop that serves descriptors. A simulation supplies its own.
type Dispatcher interface {
	Now() time.Duration
	Defer(f func())
	Watch(fd int, want Events, handler func(Events)) error
	Rewatch(fd int, want Events) error
	Forget(fd int)
	AddPoller(p Poller) (remove func())
}

// Events is a set of conditions on a file descriptor.
type Events uint32

// A handler hears Closed whether or not it asked.
const (
	Readable Events = unix.EPOLLIN
	Writable Events = unix.EPOLLOUT
	Closed   Events = unix.EPOLLHUP | unix.EPOLLERR
)

// InputEnded says that the peer will send no more, even while bytes remain to be read.
const InputEnded Events = unix.EPOLLRDHUP

// OnChange, added to the conditions of a watch, reports them only when they arise anew.
const OnChange Events = unix.EPOLLET

const (
	// warmFor is how long after its last work the loop waits without telling Go's scheduler.
	warmFor = 5 * time.Millisecond
	// A loop whose work all comes from pollers asks for events only in one of so many turns.
	askEvery = 16
)

type watch struct {
	serial  int32 // Tells an event of a forgotten descriptor from one of its successor.
	handler func(Events)
}

type ticker struct {
	period, due time.Duration
	f           func()
}

// A Loop runs handlers one at a time. Post, Call, Busy and Close may be called from any other
// goroutine; every other method belongs to the loop's own.
type Loop struct {
	epoll, wake int
	began       time.Time
	ended       chan struct{}
	busy        atomic.Int64

	inbox struct {
		sync.Mutex
		funcs  []func()
		closed bool
	}

	now      time.Duration
	watches  []watch // By descriptor.
	serial   int32
	pollers  []Poller
	tickers  []*ticker
	deferred []func()
	stopping bool
	// Events are asked for in every turn until eventsUntil. unasked counts the turns since they last were.
	eventsUntil time.Duration
	unasked     int
	events      [64]unix.EpollEvent
}

// Start runs a new loop on a goroutine of its own.
func Start() (*Loop, error) {
	l := &Loop{began: time.Now().Add(-time.Second), now: time.Second, ended: make(chan struct{})}
	var err error
	if l.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return nil, fmt.Errorf("create event loop: %w", err)
	}
	if l.wake, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK); err != nil {
		return nil, errors.Join(fmt.Errorf("create event loop: %w", err), unix.Close(l.epoll))
	}
	if err := l.Watch(l.wake, Readable, l.readInbox); err != nil {
		return nil, errors.Join(err, unix.Close(l.epoll), unix.Close(l.wake))
	}
	go l.run()
	return l, nil
}

// Close stops the loop once it has run everything posted so far.
func (l *Loop) Close() {
	l.post(func() { l.stopping = true }, true)
	<-l.ended
}

// Now implements Scheduler.
func (l *Loop) Now() time.Duration { return l.now }

// Busy is how long the loop has worked: neither slept, nor looked for work in vain.
func (l *Loop) Busy() time.Duration { return time.Duration(l.busy.Load()) }

// Defer implements Scheduler.
func (l *Loop) Defer(f func()) { l.deferred = append(l.deferred, f) }

// Post implements Scheduler. After Close it does nothing.
func (l *Loop) Post(f func()) { l.post(f, false) }

// Call runs f on the loop and waits for it. After Close it does nothing.
func (l *Loop) Call(f func()) {
	done := make(chan struct{})
	if l.post(func() { f(); close(done) }, false) {
		<-done
	}
}

func (l *Loop) post(f func(), last bool) bool {
	l.inbox.Lock()
	defer l.inbox.Unlock()
	if l.inbox.closed {
		return false
	}
	l.inbox.closed = last
	if l.inbox.funcs = append(l.inbox.funcs, f); len(l.inbox.funcs) == 1 {
		one := [8]byte{1}
		_, _ = unix.Write(l.wake, one[:]) // Fails only if the counter is full, which also wakes.
	}
	return true
}

func (l *Loop) readInbox(Events) {
	var count [8]byte
	l.inbox.Lock()
	_, _ = unix.Read(l.wake, count[:])
	funcs := l.inbox.funcs
	l.inbox.funcs = nil
	l.inbox.Unlock()
	for _, f := range funcs {
		f()
	}
}

// Every implements Scheduler.
func (l *Loop) Every(period time.Duration, f func()) (stop func()) {
	// Tickers of one period fall due together, and so share a wake-up.
	t := &ticker{period: period, due: l.now.Truncate(period) + period, f: f}
	l.tickers = append(l.tickers, t)
	return func() {
		t.f = func() {}
		l.tickers = without(l.tickers, t)
	}
}

// Watch calls handler while fd has one of the conditions. With a nil handler, fd only wakes the loop for a poller.
func (l *Loop) Watch(fd int, want Events, handler func(Events)) error {
	if grow := fd + 1 - len(l.watches); grow > 0 {
		l.watches = append(l.watches, make([]watch, grow)...)
	}
	l.serial++
	l.watches[fd] = watch{l.serial, handler}
	return l.control(unix.EPOLL_CTL_ADD, fd, want)
}

// Rewatch changes the conditions of a watched descriptor.
func (l *Loop) Rewatch(fd int, want Events) error { return l.control(unix.EPOLL_CTL_MOD, fd, want) }

// Forget ends a watch. Call it before closing fd.
func (l *Loop) Forget(fd int) {
	_ = l.control(unix.EPOLL_CTL_DEL, fd, 0) // Fails only if Watch did.
	l.watches[fd] = watch{}
}

func (l *Loop) control(op, fd int, want Events) error {
	event := unix.EpollEvent{Events: uint32(want), Fd: int32(fd), Pad: l.watches[fd].serial}
	if err := unix.EpollCtl(l.epoll, op, fd, &event); err != nil {
		return fmt.Errorf("watch descriptor %d: %w", fd, err)
	}
	return nil
}

// AddPoller asks p for work in every turn, until remove is called. A removed poller may be asked
// once more in the same turn.
func (l *Loop) AddPoller(p Poller) (remove func()) {
	l.pollers = append(l.pollers, p)
	return func() { l.pollers = without(l.pollers, p) }
}

// without copies, because the loop may be ranging over the original.
func without[T comparable](all []T, one T) []T {
	return slices.DeleteFunc(slices.Clone(all), func(t T) bool { return t == one })
}

func (l *Loop) run() {
	defer close(l.ended)
	// Otherwise the runtime moves the loop to another thread every time that it preempts it.
	runtime.LockOSThread()
	canHoldP := runtime.GOMAXPROCS(0) > 1
	var warmUntil time.Duration
	var spin spinner
	worked := false // Since l.now.
	for !l.stopping {
		var timeout, before, after time.Duration
		began := l.now
		spinning := false
		if l.poll() {
			spin.found(l.now)
			warmUntil, worked = l.now+warmFor, true
		} else if spinning = l.now < warmUntil && spin.next(l.now); spinning {
			before = time.Since(l.began)
			yield()
			after = time.Since(l.began)
		} else if l.armAndPoll() {
			worked = true
		} else {
			timeout, before = l.untilNextTick(), time.Since(l.began)
		}
		n := 0
		l.unasked++
		if timeout > 0 || l.now < l.eventsUntil || l.unasked >= askEvery {
			n, l.unasked = l.wait(timeout, canHoldP && l.now < warmUntil), 0
		}
		if l.now = time.Since(l.began); spinning {
			if l.unasked == 0 {
				spin.calibrate(l.now - after)
			}
			spin.yielded(l.now, after-before)
		}
		if worked {
			l.busy.Add(int64(cmp.Or(before, l.now) - began))
		}
		l.handle(l.events[:n])
		if worked = n > 0; worked {
			spin.found(l.now)
			warmUntil = l.now + warmFor
		}
		if l.untilNextTick() == 0 {
			l.tick()
			worked = true
		}
	}
	l.poll() // For messages that were sent before Close.
	_ = unix.Close(l.wake)
	_ = unix.Close(l.epoll)
}

func (l *Loop) handle(events []unix.EpollEvent) {
	for _, e := range events {
		if w := l.watches[e.Fd]; w.serial == e.Pad && w.handler != nil {
			l.eventsUntil = l.now + warmFor
			w.handler(Events(e.Events))
		}
	}
	l.runDeferred()
}

func (l *Loop) poll() (found bool) {
	for _, p := range l.pollers {
		found = p.Poll() || found
	}
	l.runDeferred()
	return found
}

// armAndPoll looks once more after arming, for work that came just before it.
func (l *Loop) armAndPoll() bool {
	for _, p := range l.pollers {
		p.Arm()
	}
	return l.poll()
}

func (l *Loop) runDeferred() {
	for i := 0; i < len(l.deferred); i++ {
		l.deferred[i]()
	}
	clear(l.deferred)
	l.deferred = l.deferred[:0]
}

// tick first takes in all that has come, since the process may have been stopped for longer than any deadline.
func (l *Loop) tick() {
	// The turn's own wait will not do: a stop ends it with no events, and it takes only so many.
	for range len(l.watches)/len(l.events) + 1 {
		n := l.wait(0, true)
		if l.handle(l.events[:n]); n < len(l.events) {
			break
		}
	}
	l.poll()
	for _, t := range l.tickers {
		if l.now >= t.due {
			t.due = l.now.Truncate(t.period) + t.period
			t.f()
		}
	}
}

func (l *Loop) untilNextTick() time.Duration {
	wait := time.Hour
	for _, t := range l.tickers {
		wait = min(wait, t.due-l.now)
	}
	return max(wait, 0)
}

// wait fills l.events. While I/O is flowing it blocks in a raw system call: an ordinary one lets
// the runtime take the goroutine's processor away, and getting it back costs more than a request.
// The runtime's preemption signal still interrupts the call, so the collector is not held up.
func (l *Loop) wait(timeout time.Duration, warm bool) int {
	call := unix.Syscall6
	if warm {
		call, timeout = unix.RawSyscall6, min(timeout, warmFor)
	}
	ms := (timeout + time.Millisecond - 1) / time.Millisecond
	n, _, errno := call(unix.SYS_EPOLL_PWAIT, uintptr(l.epoll),
		uintptr(unsafe.Pointer(&l.events[0])), uintptr(len(l.events)), uintptr(ms), 0, 0)
	switch errno {
	case 0:
		return int(n)
	case unix.EINTR:
		return 0
	}
	panic("reactor: epoll_pwait: " + errno.Error())
}
