package session

import (
	"cmp"

	"srpd/initiator/internal/channel"
	"srpd/transport"
)

const (
	// defaultChannels is the most of each kind.
	defaultChannels = 4
	// maxChannels bounds what a user may ask for.
	maxChannels = 16
	// manySessions is the number from which each has one channel by default.
	manySessions = 64
)

// An Inventory is what a session's LUNs have shown, as far as that decides its channels.
type Inventory struct {
	LUNs int
	// Vendor is that of the LUN which was inspected last.
	Vendor string
	// Caching says that some may have a write cache.
	Caching bool
}

// channelsFor says how many a session should have. Only Linux's target gets several: it needs them most, SCST
// binds a reservation to one channel, and illumos allows no second.
func channelsFor(t *Target, s Inventory, sessions int) (w channel.Width) {
	// QueueSize is a limit for each channel, and was set with one in mind.
	if s.Vendor != "LIO-ORG" || t.Channels == 0 && (t.QueueSize > 0 || sessions >= manySessions) {
		return channel.Width{Data: 1}
	}
	asked := min(t.Channels, maxChannels)
	if s.Caching {
		w.Flush = min(cmp.Or(asked, 2*defaultChannels)/2, s.LUNs)
	}
	w.Data = min(cmp.Or(asked, defaultChannels+w.Flush)-w.Flush, s.LUNs)
	return w
}

// widen adds channels as the LUNs become known.
func (s *Session) widen() {
	if !s.Up() || !s.luns.Scanned() {
		return
	}
	if want, tried := channelsFor(&s.login.target, s.luns.Inventory(), len(s.set.all)), s.ch.Tried(); want.Data > tried.Data || want.Flush > tried.Flush {
		s.ch.Widen(want, s.dialRequest(patientLogin, func(transport.Endpoint) bool { return true }))
	}
}
