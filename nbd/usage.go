package nbd

import "time"

// Usage says how much a Conn has worked, for whoever chooses where its socket calls are made.
type Usage struct {
	// SocketTime was spent in socket calls, on whichever loop.
	SocketTime time.Duration
	// Overlapped counts those of the Requests that came while another was in hand.
	Requests, Overlapped int
}

// TakeUsage gives the usage since the last call. Socket calls are not timed before the first.
func (c *Conn) TakeUsage() Usage {
	u := c.usage
	c.usage, c.timed = Usage{}, true
	return u
}
