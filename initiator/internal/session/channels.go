package session

import "srpd/transport"

const (
	defaultChannels = 4
	// maxChannels bounds what a user may ask for. Each takes over a MiB of pinned memory.
	maxChannels = 16
	// manySessions is the number from which each has one channel by default.
	manySessions = 64
)

// channelsFor says how many a session should have. Only Linux's target gets several: it needs them most, SCST
// binds a reservation to one channel, and illumos allows no second.
func channelsFor(t *Target, vendor string, luns, sessions int) int {
	switch {
	case vendor != "LIO-ORG":
		return 1
	case t.Channels > 0:
		return min(t.Channels, maxChannels, luns)
	case t.QueueSize > 0 || sessions >= manySessions: // The first is a limit for each channel, and was set with one in mind.
		return 1
	}
	return min(defaultChannels, luns)
}

// widen adds channels as the LUNs become known.
func (s *Session) widen() {
	if !s.Up() || !s.luns.Scanned() {
		return
	}
	if n := channelsFor(&s.login.target, s.luns.Vendor(), s.luns.Len(), len(s.set.all)); n > s.ch.Tried() {
		s.ch.Widen(n, s.dialRequest(patientLogin, func(transport.Endpoint) bool { return true }))
	}
}
