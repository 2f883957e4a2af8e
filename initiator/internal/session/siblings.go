package session

// A plain login closes every channel that the target's port has between the same two port IDs. That is
// how a session gets rid of its old channel, which a target keeps for good after a silent wire. But it
// must spare a sibling: a session with the same IDs that may lead to the same port.

import (
	"errors"
	"time"

	"srpd/initiator/internal/channel"
	"srpd/transport"
)

// evictionLag is how long after a login its victim may hear of it.
const evictionLag = time.Second

type siblingState struct {
	// stranded says that the target may still hold the last channel.
	stranded bool
	// evictedAt is when the target ended the last channel, if it did.
	evictedAt time.Duration
	// sharesPort says that a login of this session, or of a sibling, has been seen to evict the other.
	sharesPort bool
}

func endedByTarget(err error) bool {
	return errors.Is(err, transport.ErrDisconnected) || errors.Is(err, channel.ErrLoggedOut)
}

// channelLost takes a nil err if we ended the channel.
func (st *siblingState) channelLost(now time.Duration, err error) {
	st.stranded, st.evictedAt = err != nil && !endedByTarget(err), 0
	if endedByTarget(err) {
		st.evictedAt = now
	}
}

// siblingsToSpare gives the initiator port IDs under which a login must only add a channel.
func (s *Session) siblingsToSpare() (ids []PortID) {
	for _, o := range s.set.byTarget[s.target.TargetID()] {
		if o == s || !o.Up() {
			continue
		}
		id := o.target.InitiatorID(o.local)
		if at := s.login.siblings.evictedAt; at != 0 && at >= o.upAt-o.login.took && at <= o.upAt+evictionLag && id == s.target.InitiatorID(s.local) {
			s.login.siblings.sharesPort, o.login.siblings.sharesPort = true, true
		}
		if s.mustSpare(o) {
			ids = append(ids, id)
		}
	}
	return ids
}

func (s *Session) mustSpare(o *Session) bool {
	a, b := s.target.Address, o.target.Address
	switch {
	case s.login.siblings.sharesPort && o.login.siblings.sharesPort:
		return true
	case a.Native() && b.Native():
		return a.DGID == b.DGID
	case a.Dest.Addr() == b.Dest.Addr():
		return true
	}
	// IP addresses do not show the port. Had it been the same, the sibling would have lost its wire too.
	return !s.login.siblings.stranded
}
