package queue

// A read that the dummy at LUN 0 may have answered counts only once the LUN has shown a disk again.

import "srpd/initiator/internal/env"

func (c *Command) mayBeDummy() bool {
	return c.Op == env.Read && c.Path.DummyAnswers(c.Offset+c.done+c.round)
}

// verifyRead reports whether the command has moved on. It sends the round again if the path has not stayed up.
func (c *Command) verifyRead() bool {
	p, moved := c.Path, c.unverified
	switch {
	case p.Group() != c.q.g || !p.Usable() || !p.UpBefore(c.Tag()):
		c.unverified = 0
		c.Again()
	case p.PresentAfter(c.Tag()):
		c.unverified = 0
		c.Advance(moved)
	default:
		return false
	}
	return true
}
