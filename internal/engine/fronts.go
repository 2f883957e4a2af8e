package engine

// Front loops make the system calls of exports, so that their copying is spread over several
// processors. Every request still begins and ends on the engine's loop.

import (
	"runtime"
	"slices"
	"strconv"
	"sync"
	"time"

	"srpd/reactor"
)

const (
	placeEvery = 250 * time.Millisecond
	// spareProcs are left to the rest of the daemon, since a busy loop keeps its own even while it waits.
	spareProcs = 3
)

// ForceFronts is set by tests, and by the build tag forcefronts. An engine that starts then has at least
// two front loops, and every client keeps moving between all the loops, busy or not.
var ForceFronts bool

// A Client is a connection whose socket calls can be made on any loop.
type Client interface {
	// MoveTo takes nil for the engine's loop.
	MoveTo(*reactor.Front)
	// TakeUsage says how long its socket calls have taken since it was last asked, and whether it
	// mostly waited for one request to end before it sent the next.
	TakeUsage() (socketTime time.Duration, serial bool)
}

type fronts struct {
	loops       []*reactor.Loop  // The engine's is first.
	routes      []*reactor.Front // To each loop; nil for the engine's.
	engineInbox *reactor.Mailbox
	forced      bool

	// Owned by the engine's loop.
	clients     []*placedClient
	placedAt    time.Duration
	busyThen    time.Duration // The engine's loop's.
	stopPlacing func()
	turn        int             // Of forced moves.
	assigned    [maxThreads]int // By loop.
}

// A placedClient is a client, with where it is served.
type placedClient struct {
	client Client
	load
	movedTo int
}

// defaultThreads leaves about half of the processors to the kernel's side of the sockets and to the
// programs that do the I/O.
func defaultThreads(processors int) int {
	if processors < 4 {
		return 1
	}
	return min(processors/2+1, 8)
}

// startLoops starts the engine's loop and its fronts, so many in all.
func startLoops(threads int) (*fronts, error) {
	f := &fronts{forced: ForceFronts}
	if threads == 0 {
		threads = defaultThreads(runtime.NumCPU())
	}
	if f.forced {
		threads = max(threads, 3)
	}
	if threads > 1 && runtime.GOMAXPROCS(0) < threads+spareProcs {
		runtime.GOMAXPROCS(threads + spareProcs)
	}
	for range threads {
		if err := f.addLoop(threads > 1); err != nil {
			f.close()
			return nil, err
		}
	}
	return f, nil
}

func (f *fronts) addLoop(withMailbox bool) error {
	loop, err := reactor.Start()
	if err != nil {
		return err
	}
	var inbox *reactor.Mailbox
	if withMailbox {
		loop.Call(func() { inbox, err = reactor.NewMailbox(loop) })
	}
	switch {
	case err != nil:
		loop.Close()
		return err
	case len(f.loops) == 0:
		f.engineInbox, f.routes = inbox, append(f.routes, nil)
	default:
		f.routes = append(f.routes, &reactor.Front{Loop: loop, Inbox: inbox, Engine: f.engineInbox})
	}
	f.loops = append(f.loops, loop)
	return nil
}

// close ends the engine's loop last, so that it takes back what the fronts return.
func (f *fronts) close() {
	for _, loop := range slices.Backward(f.loops) {
		loop.Close()
	}
	if f.engineInbox != nil {
		f.engineInbox.Close()
		for _, route := range f.routes[1:] {
			route.Inbox.Close()
		}
	}
}

// Assign chooses a loop for an export that can never move: the one that has fewest such. The first gets the
// engine's own, which spares each request two wake-ups. release may be called more than once.
func (d *Disk) Assign() (loop *reactor.Loop, route *reactor.Front, release func()) {
	f, first := d.fronts, 0
	if f.forced {
		first = 1
	}
	counts := f.assigned[first:len(f.loops)]
	i := first + slices.Index(counts, slices.Min(counts))
	f.assigned[i]++
	return f.loops[i], f.routes[i], sync.OnceFunc(func() { f.assigned[i]-- })
}

// Place has the engine choose the loop for a client's socket calls, until remove is called.
func (d *Disk) Place(c Client) (remove func()) {
	f := d.fronts
	if len(f.loops) == 1 {
		return func() {}
	}
	s := &placedClient{client: c}
	if f.clients = append(f.clients, s); len(f.clients) == 1 {
		f.placedAt, f.busyThen, f.stopPlacing = d.loop.Now(), d.loop.Busy(), d.loop.Every(placeEvery, f.place)
	}
	if f.forced {
		f.turn++
		s.loop = 1 + f.turn%(len(f.loops)-1)
		f.move(s)
	}
	return func() {
		if f.clients = slices.DeleteFunc(f.clients, func(o *placedClient) bool { return o == s }); len(f.clients) == 0 {
			f.stopPlacing()
		}
	}
}

func (f *fronts) place() {
	now, busy := f.loops[0].Now(), f.loops[0].Busy()
	period := max(now-f.placedAt, placeEvery)
	engineBusy := float64(busy-f.busyThen) / float64(period)
	f.placedAt, f.busyThen = now, busy
	for _, s := range f.clients {
		socketTime, serial := s.client.TakeUsage()
		s.share, s.serial = float64(socketTime)/float64(period), serial
		if f.forced {
			s.loop = (s.loop + 1) % len(f.loops)
		}
	}
	if !f.forced {
		place(f.clients, len(f.loops), engineBusy)
	}
	for _, s := range f.clients {
		f.move(s)
	}
}

func (f *fronts) move(s *placedClient) {
	if s.loop != s.movedTo {
		s.movedTo = s.loop
		s.client.MoveTo(f.routes[s.loop])
	}
}

// A LoopStatus describes an I/O thread.
type LoopStatus struct {
	Name string // "engine", "front1", "front2"...
	// Busy leaves out sleep, and looking for work in vain.
	Busy time.Duration
}

// Loops describes the engine's loop, and then its fronts. It does not wait for any.
func (e *Engine) Loops() []LoopStatus {
	all := make([]LoopStatus, len(e.fronts.loops))
	for i, loop := range e.fronts.loops {
		all[i] = LoopStatus{"front" + strconv.Itoa(i), loop.Busy()}
	}
	if len(all) > 0 {
		all[0].Name = "engine"
	}
	return all
}
