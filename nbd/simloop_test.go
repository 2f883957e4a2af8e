package nbd

import (
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"srpd/reactor"
)

// A simLoop is a loop that moves only when it is stepped. Its sockets, epoll and mailbox are real, and
// act at once, so one goroutine can interleave several loops in an order that a seed repeats.
type simLoop struct {
	testing.TB
	now      *time.Duration
	epoll    int
	handlers map[int]func(reactor.Events)
	pollers  []reactor.Poller
	deferred []func()
	inbox    *reactor.Mailbox
	phase    simPhase
}

type simPhase int

const (
	awake simPhase = iota
	arming
	asleep // Until epoll says otherwise, so a lost wake-up is a hang.
)

func newSimLoop(t testing.TB, now *time.Duration) *simLoop {
	l := &simLoop{TB: t, now: now, handlers: map[int]func(reactor.Events){}}
	var err error
	if l.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err == nil {
		l.inbox, err = reactor.NewMailbox(l)
	}
	if err != nil {
		t.Fatal(err)
	}
	return l
}

func (l *simLoop) close() {
	l.inbox.Close()
	_ = unix.Close(l.epoll)
}

func (l *simLoop) Now() time.Duration { return *l.now }
func (l *simLoop) Defer(f func())     { l.deferred = append(l.deferred, f) }

func (l *simLoop) AddPoller(p reactor.Poller) func() {
	l.pollers = append(l.pollers, p)
	return nil
}

func (l *simLoop) Watch(fd int, want reactor.Events, handler func(reactor.Events)) error {
	l.handlers[fd] = handler
	return l.control(unix.EPOLL_CTL_ADD, fd, want)
}

func (l *simLoop) Rewatch(fd int, want reactor.Events) error {
	return l.control(unix.EPOLL_CTL_MOD, fd, want)
}

func (l *simLoop) Forget(fd int) {
	delete(l.handlers, fd)
	_ = l.control(unix.EPOLL_CTL_DEL, fd, 0)
}

func (l *simLoop) control(op, fd int, want reactor.Events) error {
	if err := unix.EpollCtl(l.epoll, op, fd, &unix.EpollEvent{Events: uint32(want), Fd: int32(fd)}); err != nil {
		l.Fatalf("epoll operation %d: %v", op, err)
	}
	return nil
}

// step runs a part of a turn, and reports whether the loop was awake for it.
func (l *simLoop) step() bool {
	if l.phase == arming {
		for _, p := range l.pollers {
			p.Arm()
		}
		if l.phase = asleep; l.poll() {
			l.phase = awake
		}
		return true
	}
	var events [4]unix.EpollEvent
	n, err := unix.EpollWait(l.epoll, events[:], 0)
	if err != nil {
		l.Fatal(err)
	}
	if n == 0 && l.phase == asleep {
		return false
	}
	for _, e := range events[:n] {
		if handler := l.handlers[int(e.Fd)]; handler != nil {
			handler(reactor.Events(e.Events))
		}
	}
	if l.phase = arming; l.poll() || n > 0 {
		l.phase = awake
	}
	return true
}

// call stands for anything else that wakes the loop.
func (l *simLoop) call(f func()) {
	f()
	l.poll()
	l.phase = awake
}

func (l *simLoop) poll() (found bool) {
	for _, p := range l.pollers {
		found = p.Poll() || found
	}
	for len(l.deferred) > 0 {
		f := l.deferred[0]
		l.deferred = slices.Delete(l.deferred, 0, 1)
		f()
	}
	return found
}
