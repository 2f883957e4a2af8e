package reactor

import (
	"runtime"
	"testing"
	"time"
)

// startWithMailbox leaves the closing of mailboxes until every loop has ended.
func startWithMailbox(t *testing.T, n int) (loops []*Loop, boxes []*Mailbox) {
	t.Cleanup(func() {
		for _, m := range boxes {
			m.Close()
		}
	})
	for range n {
		l := start(t)
		var m *Mailbox
		var err error
		if l.Call(func() { m, err = NewMailbox(l) }); err != nil {
			t.Fatal(err)
		}
		loops, boxes = append(loops, l), append(boxes, m)
	}
	return loops, boxes
}

func TestMessagesKeepEachSendersOrder(t *testing.T) {
	const senders, each = 4, 20_000
	_, boxes := startWithMailbox(t, 1)
	done := make(chan bool, senders)
	for range senders {
		go func() {
			next, inOrder := 0, true
			for i := range each {
				boxes[0].Send(&Message{Deliver: func() {
					inOrder = inOrder && i == next
					if next++; next == each {
						done <- inOrder
					}
				}})
			}
		}()
	}
	for range senders {
		if !<-done {
			t.Error("a message overtook another")
		}
	}
}

// The loops have no ticker, so a lost wake-up is a hang.
func TestMessageWakesASleepingLoopAndAllocatesNothing(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4)) // Each busy loop keeps one.
	_, boxes := startWithMailbox(t, 2)
	var message Message
	crossings, done := 0, make(chan struct{})
	message.Deliver = func() {
		if crossings++; crossings%100 == 0 {
			done <- struct{}{}
		} else {
			boxes[crossings%2].Send(&message)
		}
	}
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for range 20 {
		time.Sleep(2 * warmFor)
		boxes[0].Send(&message)
		<-done
	}
	// The runtime makes a few of its own.
	if runtime.ReadMemStats(&after); after.Mallocs-before.Mallocs > uint64(crossings/10) {
		t.Errorf("%d allocations for %d crossings", after.Mallocs-before.Mallocs, crossings)
	}
}

func TestBusyCountsWorkButNotSleep(t *testing.T) {
	const pause = 20 * time.Millisecond
	began, l := time.Now(), start(t)
	l.Call(func() { time.Sleep(pause) })
	l.Call(func() {})
	l.Call(func() {})
	if busy := l.Busy(); busy < pause {
		t.Errorf("busy for %v after working for %v", busy, pause)
	}
	// The loop cannot be seen to fall asleep, so try until it has done so within a pause.
	for before := l.Busy(); time.Since(began) < time.Minute; before = l.Busy() {
		time.Sleep(pause)
		l.Call(func() {})
		if l.Call(func() {}); l.Busy()-before < pause {
			return
		}
	}
	t.Error("sleep counts as work")
}

func TestCloseDeliversWhatWasSentBeforeIt(t *testing.T) {
	loops, boxes := startWithMailbox(t, 1)
	l, delivered := loops[0], false
	l.Call(func() {
		l.Post(func() { boxes[0].Send(&Message{Deliver: func() { delivered = true }}) })
		go l.Close()
		for closed := false; !closed; runtime.Gosched() { // So that one turn has both.
			closed = !l.post(func() {}, false)
		}
	})
	if <-l.ended; !delivered {
		t.Error("the message was dropped")
	}
}
