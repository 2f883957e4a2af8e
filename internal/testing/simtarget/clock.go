package simtarget

import "time"

// maxSteps bounds the work done without the clock moving, so that a livelock is a panic.
const maxSteps = 5_000_000

// A Clock is a reactor.Scheduler whose time moves only when it is run. It belongs to one
// goroutine, Post included.
type Clock struct {
	now      time.Duration
	serial   uint64
	timers   []timer // A heap.
	deferred []func()
	steps    int // Since the time last moved.
}

type timer struct {
	due    time.Duration
	serial uint64 // Keeps timers of one instant in order.
	f      func()
}

func (t timer) before(u timer) bool { return t.due < u.due || t.due == u.due && t.serial < u.serial }

// NewClock returns a clock that reads one second.
func NewClock() *Clock { return &Clock{now: time.Second} }

// Now implements reactor.Scheduler.
func (c *Clock) Now() time.Duration { return c.now }

// Defer implements reactor.Scheduler.
func (c *Clock) Defer(f func()) { c.deferred = append(c.deferred, f) }

// Post implements reactor.Scheduler.
func (c *Clock) Post(f func()) { c.After(0, f) }

// Every implements reactor.Scheduler.
func (c *Clock) Every(period time.Duration, f func()) (stop func()) {
	stopped := false
	var tick func()
	tick = func() {
		if !stopped {
			c.After(period, tick)
			f()
		}
	}
	c.After(period-c.now%period, tick)
	return func() { stopped = true }
}

// After runs f in a turn of its own, d from now.
func (c *Clock) After(d time.Duration, f func()) {
	c.serial++
	t := timer{c.now + d, c.serial, f}
	c.timers = append(c.timers, t)
	i := len(c.timers) - 1
	for ; i > 0 && t.before(c.timers[(i-1)/2]); i = (i - 1) / 2 {
		c.timers[i] = c.timers[(i-1)/2]
	}
	c.timers[i] = t
}

func (c *Clock) pop() timer {
	n := len(c.timers) - 1
	first, last := c.timers[0], c.timers[n]
	i := 0
	for child := 1; child < n; i, child = child, 2*child+1 {
		if child+1 < n && c.timers[child+1].before(c.timers[child]) {
			child++
		}
		if last.before(c.timers[child]) {
			break
		}
		c.timers[i] = c.timers[child]
	}
	c.timers[i] = last
	c.timers[n] = timer{}
	c.timers = c.timers[:n]
	return first
}

// Run lets d pass.
func (c *Clock) Run(d time.Duration) { c.RunUntil(d, func() bool { return false }) }

// RunUntil runs turns until done reports true, or limit has passed. It returns done's last answer.
func (c *Clock) RunUntil(limit time.Duration, done func() bool) bool {
	end := c.now + limit
	c.steps = 0
	for {
		for i := 0; i < len(c.deferred); i++ {
			c.step(c.deferred[i])
		}
		clear(c.deferred)
		c.deferred = c.deferred[:0]
		if done() {
			return true
		}
		if len(c.timers) == 0 || c.timers[0].due > end {
			c.now = end
			return false
		}
		t := c.pop()
		if t.due > c.now {
			c.now, c.steps = t.due, 0
		}
		c.step(t.f)
	}
}

// Timers counts what is still scheduled.
func (c *Clock) Timers() int { return len(c.timers) }

func (c *Clock) step(f func()) {
	if c.steps++; c.steps > maxSteps {
		panic("sim: livelock: work goes on for ever while no time passes")
	}
	f()
}
