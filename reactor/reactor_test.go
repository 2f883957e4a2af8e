package reactor

import (
	"os"
	"os/exec"
	"slices"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func start(t *testing.T) *Loop {
	l, err := Start()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(l.Close)
	return l
}

func readable(t *testing.T) int {
	fd, err := unix.Eventfd(1, unix.EFD_CLOEXEC)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Close(fd) })
	return fd
}

func TestCloseRunsWhatWasPostedAndDeferred(t *testing.T) {
	l := start(t)
	var order []int
	l.Post(func() {
		l.Defer(func() { l.Defer(func() { order = append(order, 3) }); order = append(order, 2) })
		order = append(order, 1)
	})
	l.Close()
	l.Call(func() { order = append(order, 4) })
	if !slices.Equal(order, []int{1, 2, 3}) {
		t.Fatal(order)
	}
}

func TestEventOfAForgottenWatchDoesNotReachItsSuccessor(t *testing.T) {
	l, fds := start(t), []int{readable(t), readable(t)}
	calls := 0
	done := make(chan struct{})
	l.Call(func() {
		for _, fd := range fds {
			_ = l.Watch(fd, Readable, func(Events) {
				for _, fd := range fds {
					l.Forget(fd)
					_ = l.Watch(fd, 0, func(Events) { calls++ })
				}
				l.Post(func() { close(done) })
			})
		}
	})
	if <-done; calls > 0 {
		t.Fatal("a stale event was delivered")
	}
}

// A latePoller gets its work between the last poll and the arming, when no wake-up is sent for it.
type latePoller struct {
	work bool
	seen chan struct{}
}

func (p *latePoller) Arm() { p.work = p.seen != nil }

func (p *latePoller) Poll() bool {
	if p.work {
		close(p.seen)
		p.work, p.seen = false, nil
		return true
	}
	return false
}

func TestPollerIsAskedAgainAfterArming(t *testing.T) {
	l, seen := start(t), make(chan struct{})
	l.Post(func() { l.AddPoller(&latePoller{seen: seen}) })
	<-seen
}

func TestTickerRunsUntilItIsStopped(t *testing.T) {
	l, done := start(t), make(chan struct{})
	ticks := 0
	l.Post(func() {
		var stop func()
		stop = l.Every(time.Millisecond, func() {
			if ticks++; ticks == 3 {
				stop()
				var stopLater func()
				stopLater = l.Every(20*time.Millisecond, func() { stopLater(); close(done) })
			}
		})
	})
	if <-done; ticks != 3 {
		t.Fatalf("%d ticks", ticks)
	}
}

// A stop makes epoll_pwait return no events, whatever has come by the time that the process goes on.
func TestATickAfterAStopFollowsWhatCameMeanwhile(t *testing.T) {
	r, w, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = r.Close(), w.Close() })
	l, fd, heard := start(t), int(r.Fd()), make(chan struct{})
	l.Call(func() {
		stop := l.Every(20*time.Millisecond, func() {
			n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			if beganSinceStop := time.Since(l.began)-l.Now() < 100*time.Millisecond; n > 0 && beganSinceStop {
				t.Error("the tick came first")
			}
		})
		_ = l.Watch(fd, Readable, func(Events) { stop(); l.Forget(fd); close(heard) })
	})
	stopper := exec.Command("sh", "-c", "sleep 0.05; kill -STOP $PPID; sleep 0.3; echo; kill -CONT $PPID")
	stopper.Stdout = w
	if err := stopper.Run(); err != nil {
		t.Fatal(err)
	}
	<-heard
}

func TestATickFollowsMoreEventsThanATurnTakes(t *testing.T) {
	l, unheard := start(t), make(chan int)
	var fds []int
	for range 4 * len(l.events) {
		fds = append(fds, readable(t))
	}
	l.Post(func() {
		heard := map[int]bool{}
		for _, fd := range fds {
			_ = l.Watch(fd, Readable, func(Events) { heard[fd] = true })
		}
		var stop func()
		stop = l.Every(time.Nanosecond, func() {
			stop()
			for _, fd := range fds {
				l.Forget(fd)
			}
			unheard <- len(fds) - len(heard)
		})
	})
	if n := <-unheard; n > 0 {
		t.Errorf("the tick came before %d events", n)
	}
}
